"""What sets each model type apart from llama. Supporting another one starts with a row here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch_lm_utils.models.fields import MAX_LENGTH, Fields

SIZES = {
    "vocab_size": 2**22,
    "hidden_size": 2**16,
    "intermediate_size": 2**18,
    "num_hidden_layers": 2**10,
    "num_attention_heads": 2**10,
    "max_position_embeddings": MAX_LENGTH,
}
"""The sizes that every family has, with their limits."""

QKV = frozenset({"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"})


@dataclass(frozen=True)
class Family:
    """One `model_type` of transformers."""

    architecture: str
    sizes: tuple[int, ...]
    """The defaults of `SIZES`, in order."""
    options: Mapping[str, Any]
    """The other fields that this family reads, with their defaults. It ignores another family's."""
    slides: Callable[[Fields, int], bool] = lambda fields, layer: True
    """Whether a layer takes the window, if there is one and `layer_types` does not say."""
    traits: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `DecoderConfig` that the family fixes."""
    scaled_embedding: bool = False
    rope_aliases: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Wrapper:
    """A multimodal `model_type`, whose decoder is described by its `text_config`."""

    text_type: str
    tied: bool
    placeholder_field: str
    placeholder_id: int


def rotates(fields: Fields, layer: int) -> bool:
    """Whether a layer has rope. Despite the field's name, a 1 in `no_rope_layers` says that it has."""
    if fields.has("no_rope_layers"):
        count = fields.integer("num_hidden_layers")
        listed, name = fields.entries("no_rope_layers", count, "layer")[layer]
        return listed.integer(name, low=0, high=1) == 1
    return (layer + 1) % fields.integer("no_rope_layer_interval") != 0


def _upper_layers(fields: Fields, layer: int) -> bool:
    return layer >= fields.integer("max_window_layers", low=0)


_QWEN = {
    "hidden_act": "silu",
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}
_GEMMA = {
    "hidden_activation": "gelu_pytorch_tanh",
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "layer_types": None,
}

FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        (32000, 4096, 11008, 32, 32, 2048),
        {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False},
    ),
    "mistral": Family(
        "MistralForCausalLM",
        (32000, 4096, 14336, 32, 32, 131072),
        {"hidden_act": "silu", "num_key_value_heads": 8, "sliding_window": 4096, "layer_types": None},
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        (151936, 4096, 22016, 32, 32, 32768),
        _QWEN,
        slides=_upper_layers,
        traits={"biased": QKV},
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        (151936, 4096, 22016, 32, 32, 32768),
        {**_QWEN, "head_dim": 128, "attention_bias": False},
        slides=_upper_layers,
        traits={"qk_norm": True},
    ),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        (256000, 2304, 9216, 26, 8, 8192),
        {**_GEMMA, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        slides=lambda fields, layer: layer % 2 == 0,
        traits={"sandwich_norms": True, "norm_offset": 1.0},
        scaled_embedding=True,
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        (262208, 2304, 9216, 26, 8, 131072),
        {
            **_GEMMA,
            "final_logit_softcapping": None,
            "sliding_window_pattern": 6,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        slides=lambda fields, layer: (layer + 1) % fields.integer("sliding_window_pattern") != 0,
        traits={"sandwich_norms": True, "norm_offset": 1.0, "qk_norm": True},
        scaled_embedding=True,
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        (32064, 3072, 8192, 32, 32, 4096),
        {
            "hidden_act": "silu",
            "rms_norm_eps": 1e-5,
            "sliding_window": None,
            "partial_rotary_factor": 1.0,
            "original_max_position_embeddings": 4096,
        },
        traits={"fused": True},
        rope_aliases={"su": "longrope", "yarn": "longrope"},
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        (128256, 2048, 11008, 36, 16, 32768),
        {
            "hidden_act": "silu",
            "num_key_value_heads": 4,
            "tie_word_embeddings": True,
            "attention_bias": False,
            "mlp_bias": False,
            "rope_theta": 2e6,
            "no_rope_layers": None,
            "no_rope_layer_interval": 4,
            "use_sliding_window": False,
            "sliding_window": None,
            "layer_types": None,
        },
        slides=lambda fields, layer: not rotates(fields, layer),
    ),
}

WRAPPERS = {
    "idefics3": Wrapper("llama", tied=False, placeholder_field="image_token_id", placeholder_id=128257),
    "gemma3": Wrapper("gemma3_text", tied=True, placeholder_field="image_token_index", placeholder_id=262144),
}
