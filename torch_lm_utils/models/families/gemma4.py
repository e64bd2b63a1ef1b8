"""Gemma 4, whose full layers have larger heads than its sliding ones.

In E2B and E4B, the last layers borrow earlier layers' keys and values, and every layer has an input from a
second embedding. 26B-A4B has experts beside each MLP.
"""

from dataclasses import replace
from typing import Any

from torch_lm_utils.models.blocks import Branch, Dense, Experts, Layer, Parallel, PerLayerGate
from torch_lm_utils.models.config.decoder import PerLayerInputs
from torch_lm_utils.models.config.fields import MAX_HEAD_DIM, Fields
from torch_lm_utils.models.families.family import (
    FULL,
    SLIDING,
    Family,
    Wrapper,
    layer_type,
    read_activation,
    read_experts,
    with_attention,
    with_gemma_norms,
)
from torch_lm_utils.models.families.gemma import SIZES

_SHARED = {
    **SIZES,
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "global_head_dim": 512,
    "num_kv_shared_layers": 0,
    "num_global_key_value_heads": None,
    "per_layer_config": None,
    "final_logit_softcapping": None,
    "attention_k_eq_v": False,
    "use_double_wide_mlp": False,
}
_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_NO_IMAGES = (
    "With use_bidirectional_attention, Gemma 4's image tokens attend to each other in both directions; "
    "this decoder is causal"
)


def _derived(fields: Fields) -> dict[str, Any]:
    count = fields.integer("num_hidden_layers")
    types = [SLIDING if (index + 1) % 6 else FULL for index in range(count)]
    if fields.has("layer_types"):
        types = [listed.values[name] for listed, name in fields.entries("layer_types", count, "layer")]
    ropes = fields.values["rope_parameters"] if fields.has("rope_parameters") else _ROPES
    # transformers makes the last layer full, whatever the file says.
    return {"layer_types": [*types[:-1], FULL], "rope_parameters": ropes}


def _traits(fields: Fields) -> dict[str, Any]:
    traits = {
        "embedding_scale": fields.integer("hidden_size") ** 0.5,
        "logit_softcap": fields.optional_number("final_logit_softcapping"),
        "why_no_images": _NO_IMAGES if fields.values["use_bidirectional_attention"] else None,
    }
    if not fields.values.get("hidden_size_per_layer_input"):
        return traits
    size = fields.integer("hidden_size_per_layer_input", high=2**12)
    rows = fields.integer("vocab_size_per_layer_input", low=fields.integer("vocab_size"))
    padding = fields.integer("pad_token_id", low=0, high=rows - 1) if fields.has("pad_token_id") else 0
    return traits | {"per_layer_inputs": PerLayerInputs(size, rows, padding)}


def _layer_fields(fields: Fields, index: int) -> dict[str, Any]:
    """transformers writes `per_layer_config`, where the published files have two fields for full layers."""
    if fields.has("per_layer_config"):
        layers = fields.section("per_layer_config")
        # Its keys are the layers' numbers, perhaps padded with zeros.
        keys = (key for key in layers.values if str(key).lstrip("0") == str(index).lstrip("0"))
        layer = layers.section(next(keys, ""))
        for name in layer.values.keys() - {"head_dim", "num_key_value_heads"}:
            raise layer.unsupported(name, "Layers may differ only in head_dim and num_key_value_heads.")
        return {name: layer.integer(name, high=MAX_HEAD_DIM) for name in layer.values}
    if layer_type(fields, index) != FULL:
        return {}
    heads = {"head_dim": fields.integer("global_head_dim", high=MAX_HEAD_DIM)}
    if fields.flag("attention_k_eq_v") and fields.has("num_global_key_value_heads"):
        heads["num_key_value_heads"] = fields.integer("num_global_key_value_heads")
    return heads


def _kv_source(fields: Fields, index: int) -> int | None:
    """A borrowing layer takes the keys and values of the last layer of its type that has its own."""
    count = fields.integer("num_hidden_layers")
    owners = range(count - fields.integer("num_kv_shared_layers", low=0, high=count - 1))
    if index in owners:
        return None
    alike = [owner for owner in owners if layer_type(fields, owner) == layer_type(fields, index)]
    if not alike or _layer_fields(fields, alike[-1]) != _layer_fields(fields, index):
        raise fields.invalid(
            "num_kv_shared_layers", f"one that leaves a layer like layer {index} to borrow from"
        )
    return alike[-1]


def _layer(usual: Layer, fields: Fields, index: int) -> Layer:
    kv_source, activation = _kv_source(fields, index), read_activation(fields)
    keys_as_values = fields.flag("attention_k_eq_v") and layer_type(fields, index) == FULL
    layer = with_attention(with_gemma_norms(usual), scale=1.0, qk_norm="head", value_norm=True)
    layer = with_attention(layer, keys_as_values=keys_as_values, kv_source=kv_source)
    is_wide = fields.flag("use_double_wide_mlp") and kv_source is not None
    dense = Dense("mlp", fields.integer("intermediate_size") * (2 if is_wide else 1), activation)
    layer = replace(layer.with_feed_forward(dense), output_scale="layer_scalar")
    if fields.flag("enable_moe_block"):
        branches = (
            Branch(dense, "pre_feedforward_layernorm", "post_feedforward_layernorm_1"),
            Branch(_experts(fields), None, "post_feedforward_layernorm_2"),
        )
        both = Branch(Parallel("", branches), None, "post_feedforward_layernorm")
        layer = replace(layer, feed_forward=both)
    if fields.values.get("hidden_size_per_layer_input"):
        gate = PerLayerGate("", fields.integer("hidden_size_per_layer_input"), activation)
        layer = replace(layer, per_layer_gate=Branch(gate, None, "post_per_layer_input_norm"))
    return layer


def _experts(fields: Fields) -> Experts:
    return replace(
        read_experts(fields, "", "router.proj", chosen="top_k_experts"),
        expert_scales="router.per_expert_scale",
        router_gain="router.scale",
        input_norm="pre_feedforward_layernorm_2",
    )


GEMMA4_TEXT = Family(
    "gemma4_text",
    "Gemma4ForCausalLM",
    {
        **_SHARED,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "use_bidirectional_attention": None,
        "pad_token_id": 0,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "enable_moe_block": False,
        **dict.fromkeys(("num_experts", "top_k_experts", "moe_intermediate_size")),
    },
    traits=_traits,
    layer=_layer,
    derived=_derived,
    layer_fields=_layer_fields,
    sliding_theta=lambda fields: 1e4,
    fused=("experts.gate_up_proj", "experts.down_proj"),
)
GEMMA4_UNIFIED_TEXT = replace(
    GEMMA4_TEXT,
    model_type="gemma4_unified_text",
    architecture="Gemma4UnifiedForCausalLM",
    defaults={
        **_SHARED,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "use_bidirectional_attention": "vision",
    },
)
GEMMA4 = Wrapper("gemma4", "gemma4_text", 258880, audio_placeholder_id=258881, caps_logits=True)
GEMMA4_UNIFIED = replace(GEMMA4, model_type="gemma4_unified", text_type="gemma4_unified_text")
