"""Qwen2 has biases on q, k and v. Qwen3 has a norm on each query and key head instead."""

from typing import Any

from torch_lm_utils.models.blocks import Layer
from torch_lm_utils.models.config.fields import MAX_EXPERTS, Fields
from torch_lm_utils.models.config.rope_scaling import rope_settings
from torch_lm_utils.models.families.family import Family, Wrapper, read_experts, with_attention
from torch_lm_utils.models.families.llama import SIZES

_SHARED = {
    **SIZES,
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
}
_WINDOW = {"use_sliding_window": False, "sliding_window": 4096}
_UPPER_WINDOW = {**_WINDOW, "max_window_layers": 28, "layer_types": None}
_QWEN3 = {**_SHARED, "head_dim": 128, "attention_bias": False}


def _is_upper_layer(fields: Fields, index: int) -> bool:
    return index >= fields.integer("max_window_layers", low=0)


def _layer_3(usual: Layer, fields: Fields, index: int) -> Layer:
    return with_attention(usual, qk_norm="head")


def _sparse_layer(usual: Layer, fields: Fields, index: int) -> Layer:
    layer = _layer_3(usual, fields, index)
    name = "num_local_experts" if fields.has("num_local_experts") else "num_experts"
    count = fields.integer(name, low=0, high=MAX_EXPERTS)
    is_skipped = (index + 1) % fields.integer("decoder_sparse_step") != 0
    if is_skipped or index in fields.integers("mlp_only_layers") or not count:
        return layer
    return layer.with_feed_forward(read_experts(fields, "mlp", "gate", count=name))


def _as_qwen3(fields: Fields) -> dict[str, Any]:
    """Text has the same position on all three axes of this family's rope, which makes it plain rope."""
    rope = {name: value for name, value in rope_settings(fields).values.items() if "mrope" not in name}
    implied = {"rope_type": rope.get("type", "default"), "rope_theta": fields.values["rope_theta"]}
    return {
        "model_type": QWEN3.model_type,
        "architectures": [QWEN3.architecture],
        **{name: fields.values[name] for name in _QWEN3},
        "rope_parameters": implied | rope,
        "rope_scaling": None,
        "use_sliding_window": False,
        "layer_types": None,
        "image_token_id": None,
    }


QWEN2 = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    {**_SHARED, **_UPPER_WINDOW},
    traits=lambda fields: {"biased": frozenset(f"self_attn.{name}_proj" for name in "qkv")},
    slides=_is_upper_layer,
)
QWEN3 = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    {**_QWEN3, **_UPPER_WINDOW},
    layer=_layer_3,
    slides=_is_upper_layer,
)
QWEN3_MOE = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    {
        **_SHARED,
        **_WINDOW,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "attention_bias": False,
        "num_experts": 128,
        "num_local_experts": None,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    },
    layer=_sparse_layer,
)
QWEN3_VL_TEXT = Family(
    "qwen3_vl_text",
    QWEN3.architecture,
    {**_QWEN3, "max_position_embeddings": 128000, "rope_theta": 5e5},
    traits=lambda fields: {
        "why_no_images": "Qwen3-VL's image tokens have positions on three axes, and feed several layers",
    },
    layer=_layer_3,
    standalone=_as_qwen3,
)
QWEN3_VL = Wrapper("qwen3_vl", "qwen3_vl_text", 151655, tied=False)
