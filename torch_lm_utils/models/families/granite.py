"""Granite: llama with a scalar on the embedding, attention's scores, each block's output and the logits."""

from dataclasses import replace
from typing import Any

from torch_lm_utils.models.blocks import Layer
from torch_lm_utils.models.config.fields import Fields
from torch_lm_utils.models.families.family import Family, read_experts, with_attention
from torch_lm_utils.models.families.llama import SIZES

_SCALARS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
_SHARED = {**SIZES, **dict.fromkeys(_SCALARS, 1.0), "attention_bias": False}


def _traits(fields: Fields) -> dict[str, Any]:
    return {
        "embedding_scale": fields.number("embedding_multiplier"),
        "logit_scale": 1 / fields.number("logits_scaling"),
    }


def _scaled_layer(usual: Layer, fields: Fields, index: int) -> Layer:
    scale = fields.number("residual_multiplier")
    usual = with_attention(usual, scale=fields.number("attention_multiplier"))
    return Layer(replace(usual.mixer, scale=scale), replace(usual.feed_forward, scale=scale))


def _sparse_layer(usual: Layer, fields: Fields, index: int) -> Layer:
    experts = read_experts(
        fields, "block_sparse_moe", "router", count="num_local_experts", width="intermediate_size"
    )
    return _scaled_layer(usual, fields, index).with_feed_forward(experts)


GRANITE = Family("granite", "GraniteForCausalLM", {**_SHARED, "mlp_bias": False}, _traits, _scaled_layer)
GRANITE_MOE = Family(
    "granitemoe",
    "GraniteMoeForCausalLM",
    {**_SHARED, "num_local_experts": 8, "num_experts_per_tok": 2},
    _traits,
    _sparse_layer,
    fused=("experts.gate_up_proj", "experts.down_proj"),
    stored_names={
        "block_sparse_moe.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
        "block_sparse_moe.experts.down_proj": "block_sparse_moe.output_linear.weight",
        "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
    },
)
