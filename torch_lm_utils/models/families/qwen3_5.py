"""Qwen3.5, 3.6 and 3.8: a gated delta rule in three layers of four, and gated attention in the rest."""

from typing import Any

from torch_lm_utils.models.blocks import Branch, DeltaRule, Dense, Layer, Parallel
from torch_lm_utils.models.config.fields import MAX_HEAD_DIM, MAX_HEADS, MAX_TAPS, MAX_WIDTH, Fields
from torch_lm_utils.models.families.family import (
    FULL,
    Family,
    Wrapper,
    layer_type,
    read_activation,
    read_experts,
    with_attention,
)

_LINEAR = "linear_attention"
_SHARED = {
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "attention_bias": False,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "full_attention_interval": 4,
    "layer_types": None,
}
# Text has the same position on all three axes, which makes its rope plain rope.
_TRAITS = {"norm_offset": 1.0, "why_no_images": "Qwen3.5's image tokens have positions on three axes"}


def _layer_types(fields: Fields) -> dict[str, Any]:
    if fields.has("layer_types"):
        return {}
    interval, count = fields.integer("full_attention_interval"), fields.integer("num_hidden_layers")
    return {"layer_types": [_LINEAR if (index + 1) % interval else FULL for index in range(count)]}


def _layer(usual: Layer, fields: Fields, index: int) -> Layer:
    if layer_type(fields, index) == FULL:
        return with_attention(usual, qk_norm="head", gate="channel")
    if read_activation(fields) != "silu":
        raise fields.unsupported("hidden_act", "The delta rule's convolution has silu.")
    rule = DeltaRule(
        "linear_attn",
        key_heads=fields.integer("linear_num_key_heads", high=MAX_HEADS),
        key_dim=fields.integer("linear_key_head_dim", high=MAX_HEAD_DIM),
        value_heads=fields.integer("linear_num_value_heads", high=MAX_HEADS),
        value_dim=fields.integer("linear_value_head_dim", high=MAX_HEAD_DIM),
        kernel_size=fields.integer("linear_conv_kernel_dim", low=2, high=MAX_TAPS),
    )
    if rule.value_heads % rule.key_heads:
        raise fields.invalid(
            "linear_num_value_heads", f"a multiple of linear_num_key_heads ({rule.key_heads})"
        )
    return usual.with_mixer(rule)


def _sparse_layer(usual: Layer, fields: Fields, index: int) -> Layer:
    experts = read_experts(fields, "mlp", "gate")
    shared = Dense(
        "mlp",
        fields.integer("shared_expert_intermediate_size", high=MAX_WIDTH),
        experts.activation,
        names=("shared_expert.gate_proj", "shared_expert.up_proj", "shared_expert.down_proj"),
        output_gate="shared_expert_gate",
    )
    return _layer(usual, fields, index).with_feed_forward(Parallel("", (Branch(experts), Branch(shared))))


QWEN3_5_TEXT = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    {
        **_SHARED,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_key_value_heads": 4,
    },
    traits=lambda fields: _TRAITS,
    layer=_layer,
    derived=_layer_types,
    layer_types=(FULL, _LINEAR),
)
QWEN3_5_MOE_TEXT = Family(
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    {
        **_SHARED,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    traits=lambda fields: _TRAITS,
    layer=_sparse_layer,
    derived=lambda fields: (
        _layer_types(fields) | {"intermediate_size": fields.integer("moe_intermediate_size", high=MAX_WIDTH)}
    ),
    layer_types=(FULL, _LINEAR),
)
QWEN3_5 = Wrapper("qwen3_5", "qwen3_5_text", 248056, tied=False)
QWEN3_5_MOE = Wrapper("qwen3_5_moe", "qwen3_5_moe_text", 248056, tied=False)
