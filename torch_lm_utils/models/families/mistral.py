"""Mistral and Ministral: llama with a sliding window."""

from torch_lm_utils.models.blocks import Layer, QueryGrowth
from torch_lm_utils.models.config.fields import Fields
from torch_lm_utils.models.config.rope_scaling import TRAINED_LENGTH, rope_settings
from torch_lm_utils.models.families.family import Family, Wrapper, with_attention
from torch_lm_utils.models.families.llama import SIZES

_SHARED = {**SIZES, "intermediate_size": 14336, "num_key_value_heads": 8}
_WINDOWED = {**_SHARED, "max_position_embeddings": 131072, "sliding_window": 4096, "layer_types": None}


def _growing_queries(usual: Layer, fields: Fields, index: int) -> Layer:
    rope = rope_settings(fields).over({TRAINED_LENGTH: fields.integer("max_position_embeddings")})
    if not rope.values.get("llama_4_scaling_beta"):
        return usual
    growth = QueryGrowth(rope.number("llama_4_scaling_beta"), rope.integer(TRAINED_LENGTH))
    return with_attention(usual, query_growth=growth)


MISTRAL = Family("mistral", "MistralForCausalLM", _WINDOWED)
MINISTRAL = Family("ministral", "MinistralForCausalLM", _WINDOWED)
MINISTRAL3 = Family(
    "ministral3",
    "Ministral3ForCausalLM",
    {
        **_SHARED,
        "vocab_size": 131072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            TRAINED_LENGTH: 16384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
    layer=_growing_queries,
)
MISTRAL3 = Wrapper("mistral3", "mistral", 10, placeholder_field="image_token_index")
