"""LFM2 and LFM3: a gated short convolution in most layers, and module names of their own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch_lm_utils.models.blocks import Branch, Dense, Layer, Mixer, ShortConvolution
from torch_lm_utils.models.config.fields import MAX_TAPS, Fields
from torch_lm_utils.models.families.family import (
    FULL,
    SLIDING,
    Family,
    Wrapper,
    layer_type,
    read_experts,
    with_attention,
)

_CONV = "conv"
_MLP = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_SHARED = {
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_bias": False,
    "layer_types": None,
}
_LFM2 = {
    **_SHARED,
    "vocab_size": 65536,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "conv_L_cache": 3,
}
_LFM3_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
}


def _derived(fields: Fields) -> dict[str, Any]:
    fields.entries("layer_types", fields.integer("num_hidden_layers"), "layer")
    return {"rms_norm_eps": fields.number("norm_eps"), "layer_types": fields.values["layer_types"]}


def _derived_2(fields: Fields) -> dict[str, Any]:
    if not fields.has("layer_types"):
        layers = range(fields.integer("num_hidden_layers"))
        attending = fields.integers("full_attn_idxs") if fields.has("full_attn_idxs") else layers
        fields = fields.updated({"layer_types": [FULL if index in attending else _CONV for index in layers]})
    width = fields.integer("block_ff_dim" if fields.has("block_ff_dim") else "intermediate_size")
    if fields.flag("block_auto_adjust_ff_dim"):
        width = 2 * width // 3
        if fields.has("block_ffn_dim_multiplier"):
            step = fields.integer("block_multiple_of")
            width = -(-int(fields.number("block_ffn_dim_multiplier") * width) // step) * step
    return _derived(fields) | {"intermediate_size": width}


def _derived_3(fields: Fields) -> dict[str, Any]:
    if not fields.has("layer_types"):
        period = (SLIDING, _CONV, FULL, _CONV)
        later = [period[index % 4] for index in range(1, fields.integer("num_hidden_layers"))]
        fields = fields.updated({"layer_types": [_CONV, *later]})
    return _derived(fields) | {"rope_parameters": _ropes_3(fields)}


def _ropes_3(fields: Fields) -> Mapping[str, Any]:
    ropes = fields.section("rope_parameters")
    full = ropes.section(FULL)
    if full.values.get("rope_type") != "default" or full.values.get("partial_rotary_factor") in (None, 1):
        return ropes.values or _LFM3_ROPES
    # LFM3's own code and llama.cpp apply that factor. transformers does so only under this rope_type.
    return {**ropes.values, FULL: {**full.values, "rope_type": "proportional"}}


def _traits(fields: Fields) -> dict[str, Any]:
    biased = {"conv.in_proj", "conv.out_proj"} if fields.flag("conv_bias") else set()
    biased |= {f"self_attn.{name}_proj" for name in "qkvo" if fields.flag("attention_bias")}
    return {"final_norm": "model.embedding_norm", "biased": frozenset(biased)}


def _layer(usual: Layer, fields: Fields, index: int) -> Layer:
    mixer: Mixer = with_attention(usual, qk_norm="head").mixer.block
    if layer_type(fields, index) == _CONV:
        kernel_size = fields.integer("conv_L_cache", low=2, high=MAX_TAPS)
        mixer = ShortConvolution("conv", kernel_size, fields.flag("conv_bias"))
    dense = Dense("feed_forward", fields.integer("intermediate_size"), "silu", names=("w1", "w3", "w2"))
    after = ("post_operator_norm", "post_ffn_norm") if fields.flag("use_sandwich_norm") else (None, None)
    return Layer(Branch(mixer, "operator_norm", after[0]), Branch(dense, "ffn_norm", after[1]))


def _layer_2(usual: Layer, fields: Fields, index: int) -> Layer:
    renamed = with_attention(usual, output_name="out_proj", norm_names=("q_layernorm", "k_layernorm"))
    return _layer(renamed, fields, index)


def _sparse_layer(usual: Layer, fields: Fields, index: int) -> Layer:
    layer = _layer_2(usual, fields, index)
    experts = replace(
        read_experts(fields, "feed_forward", "gate"),
        scoring="sigmoid",
        scale=fields.number("routed_scaling_factor"),
        choice_bias="expert_bias" if fields.flag("use_expert_bias") else None,
    )
    return layer if index < fields.integer("num_dense_layers", low=0) else layer.with_feed_forward(experts)


def _layer_3(usual: Layer, fields: Fields, index: int) -> Layer:
    gate = "head" if fields.flag("use_attention_gate") else None
    return _layer(with_attention(usual, gate=gate), fields, index)


LFM2 = Family(
    "lfm2",
    "Lfm2ForCausalLM",
    {
        **_LFM2,
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "block_ff_dim": None,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
        "full_attn_idxs": None,
    },
    traits=_traits,
    layer=_layer_2,
    derived=_derived_2,
    layer_types=(FULL, _CONV),
)
LFM2_MOE = replace(
    LFM2,
    model_type="lfm2_moe",
    architecture="Lfm2MoeForCausalLM",
    defaults={
        **_LFM2,
        "hidden_size": 2048,
        "intermediate_size": 7168,
        "moe_intermediate_size": 1792,
        "num_dense_layers": 2,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "use_expert_bias": True,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    },
    layer=_sparse_layer,
    derived=_derived,
    stored_names={
        f"feed_forward.experts.*.{name}.weight": f"feed_forward.experts.*.{short}.weight"
        for name, short in _MLP.items()
    },
)
LFM3 = Family(
    "lfm3",
    "Lfm3ForCausalLM",
    {
        **_SHARED,
        "vocab_size": 128000,
        "hidden_size": 2048,
        "intermediate_size": 7680,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "conv_L_cache": 7,
        "sliding_window": 256,
        "use_sandwich_norm": True,
        "use_attention_gate": True,
        "attention_bias": False,
    },
    traits=_traits,
    layer=_layer_3,
    derived=_derived_3,
    layer_types=(FULL, SLIDING, _CONV),
    sliding_theta=lambda fields: fields.number("rope_theta"),
    stored_names={"self_attn.g_proj.weight": "self_attn.gate_proj.weight"},
    standalone=lambda fields: {"rope_parameters": fields.values["rope_parameters"]},
)
LFM2_VL = Wrapper("lfm2_vl", "lfm2", 396)
LFM3_VL = Wrapper("lfm3_vl", "lfm3", 125030)
