"""Gemma 2 and 3: a scaled embedding, a norm on both sides of each block, and 1 added to norm weights."""

from typing import Any

from torch_lm_utils.models.blocks import Layer
from torch_lm_utils.models.config.fields import Fields
from torch_lm_utils.models.config.rope_scaling import read_base
from torch_lm_utils.models.families.family import Family, Wrapper, with_attention, with_gemma_norms

SIZES = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "attention_bias": False,
    "layer_types": None,
}
_SHARED = {**SIZES, "query_pre_attn_scalar": 256, "sliding_window": 4096}
_NO_IMAGES = "Gemma 3's image tokens attend to each other in both directions; this decoder is causal"


def _traits(fields: Fields) -> dict[str, Any]:
    return {
        "norm_offset": 1.0,
        "embedding_scale": fields.integer("hidden_size") ** 0.5,
        "logit_softcap": fields.optional_number("final_logit_softcapping"),
    }


def _layer(usual: Layer, fields: Fields, index: int) -> Layer:
    scale = fields.number("query_pre_attn_scalar") ** -0.5
    cap = fields.optional_number("attn_logit_softcapping")
    return with_gemma_norms(with_attention(usual, scale=scale, softcap=cap))


GEMMA2 = Family(
    "gemma2",
    "Gemma2ForCausalLM",
    {
        **_SHARED,
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    traits=_traits,
    layer=_layer,
    slides=lambda fields, index: index % 2 == 0,
)
GEMMA3_TEXT = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    {
        **_SHARED,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "final_logit_softcapping": None,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    traits=lambda fields: _traits(fields) | {"why_no_images": _NO_IMAGES},
    layer=lambda usual, fields, index: with_attention(_layer(usual, fields, index), qk_norm="head"),
    slides=lambda fields, index: (index + 1) % fields.integer("sliding_window_pattern") != 0,
    sliding_theta=lambda fields: read_base(fields, "rope_local_base_freq"),
)
GEMMA3 = Wrapper("gemma3", "gemma3_text", 262144, placeholder_field="image_token_index")
