"""Reads a `config.json` of any supported family, in either spelling, as transformers does."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from torch_lm_utils.errors import FormatError
from torch_lm_utils.models.blocks import Attention, Branch, Dense, Layer
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.config.fields import (
    MAX_HEAD_DIM,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_LENGTH,
    MAX_WIDTH,
    Fields,
)
from torch_lm_utils.models.config.rope_scaling import PARTIAL, TRAINED_LENGTH, max_length
from torch_lm_utils.models.families import FAMILIES, WRAPPERS
from torch_lm_utils.models.families.family import SLIDING, Family, Wrapper, read_activation
from torch_lm_utils.models.readers.mlx import QUANTIZATION_FIELDS, mlx_quantization
from torch_lm_utils.models.readers.rope_fields import layer_rope, with_nested_rope

_SIZE_LIMITS = {
    "vocab_size": 2**22,
    "hidden_size": 2**16,
    "intermediate_size": MAX_WIDTH,
    "num_hidden_layers": MAX_LAYERS,
    "num_attention_heads": MAX_HEADS,
    "max_position_embeddings": MAX_LENGTH,
}
_BIASES = {
    "attention_bias": frozenset(f"self_attn.{name}_proj" for name in "qkvo"),
    "mlp_bias": frozenset({"mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}),
}
_COMMON_DEFAULTS = {
    "hidden_act": "silu",
    "num_key_value_heads": None,
    "head_dim": None,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "rope_theta": 1e4,
    "rope_parameters": None,
    "rope_scaling": None,
    PARTIAL: None,
    TRAINED_LENGTH: None,
    "image_token_id": None,
    "audio_token_id": None,
}


def parse_config(fields: Mapping[str, Any], origin: str = "config.json") -> DecoderConfig:
    """The decoder that `fields` describe. `origin` is the file's name, for errors."""
    if not isinstance(fields, Mapping):
        raise FormatError(f"{origin} should hold a JSON object, not {type(fields).__name__}.")
    config = _with_usual_tie(Fields(fields, origin))
    if config.has("peft_type") and not config.has("model_type"):
        raise FormatError(f"{origin} has peft_type, so it describes an adapter. Give it to load_adapter.")
    model_type = config.choice("model_type", [*FAMILIES, *WRAPPERS])
    by_mlx = mlx_quantization(config) is not None
    config = _checked(config, by_mlx)
    if model_type in WRAPPERS:
        config = _checked(_unwrap(config, WRAPPERS[model_type]), by_mlx)
    return replace(_read_decoder(config), stored_fields=fields)


def decoder_fields(fields: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """The decoder's fields with its family's defaults, for any config of a known `model_type`. Unchecked."""
    config = _with_usual_tie(Fields(fields, origin))
    model_type = config.choice("model_type", [*FAMILIES, *WRAPPERS])
    if model_type in WRAPPERS:
        config = _unwrap(config, WRAPPERS[model_type])
    return {**_COMMON_DEFAULTS, **FAMILIES[config.values["model_type"]].defaults, **config.values}


def _checked(config: Fields, by_mlx: bool) -> Fields:
    """`config` without mlx's quantisation, which describes only a file. Any other kind is refused."""
    if by_mlx:
        values = {name: value for name, value in config.values.items() if name not in QUANTIZATION_FIELDS}
        config = replace(config, values=values)
    advice = "Load the unquantised checkpoint, with quantize='int8' or 'int4' to make it small."
    quantization = config.section("quantization_config")
    if quantization.has("quant_method"):
        raise quantization.unsupported("quant_method", advice)
    for name in QUANTIZATION_FIELDS:
        if config.values.get(name):
            raise config.unsupported(name, advice)
    # "vision" leaves text causal.
    if config.values.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise config.unsupported("use_bidirectional_attention", "Only causal models can be decoded.")
    if not config.over({"is_causal": True}).flag("is_causal"):
        raise config.unsupported("is_causal", "Only causal models can be decoded.")
    return config


def _with_usual_tie(config: Fields) -> Fields:
    """LFM's `tie_embedding` overrules the usual field. It is renamed, so that saving has one to rewrite."""
    values = dict(config.values)
    if "tie_embedding" in values:
        values["tie_word_embeddings"] = config.flag("tie_embedding")
        del values["tie_embedding"]
    return replace(config, values=values)


def _unwrap(config: Fields, wrapper: Wrapper) -> Fields:
    """The config of a text-only model that behaves as the wrapper does on text."""
    config = config.over(
        {"tie_word_embeddings": wrapper.tied, wrapper.placeholder_field: wrapper.placeholder_id}
    )
    text = _with_usual_tie(config.section("text_config")).over({"model_type": wrapper.text_type})
    if not text.values.keys() - {"model_type"}:
        raise config.invalid("text_config", "an object that describes the text decoder")
    family = FAMILIES[text.choice("model_type", FAMILIES)]
    outer = ("bos_token_id", "eos_token_id", "dtype", "torch_dtype")
    values = {**text.values, **{name: config.values[name] for name in outer if config.has(name)}}
    values["architectures"] = [family.architecture]
    # The head belongs to the wrapper, which ties it by its own field.
    values["tie_word_embeddings"] = config.flag("tie_word_embeddings")
    if "final_logit_softcapping" in family.defaults and not wrapper.caps_logits:
        values["final_logit_softcapping"] = None
    placeholder = "image_token_id" if config.has("image_token_id") else wrapper.placeholder_field
    values["image_token_id"] = config.integer(placeholder, low=0)
    if wrapper.audio_placeholder_id:
        values["audio_token_id"] = config.values.get("audio_token_id", wrapper.audio_placeholder_id)
    return replace(text, values=values)


def _read_decoder(given: Fields) -> DecoderConfig:
    family = FAMILIES[given.values["model_type"]]
    if given.values.get("per_layer_config") and "per_layer_config" not in family.defaults:
        raise given.unsupported("per_layer_config", "All layers must have the same shape.")
    given = with_nested_rope(given, family)
    defaults = {**_COMMON_DEFAULTS, **family.defaults}
    known = {name: given.values.get(name, default) for name, default in defaults.items()}
    config = replace(given, values=known)
    config.integer("num_hidden_layers", high=MAX_LAYERS)  # Before anything is made for each.
    config = config.updated(family.derived(config))

    sizes = {name: config.integer(name, high=limit) for name, limit in _SIZE_LIMITS.items()}
    kv_heads, head_dim = _heads(config, family)
    placeholders = {"placeholder_id": "image_token_id", "audio_placeholder_id": "audio_token_id"}
    usual: dict[str, Any] = {
        **sizes,
        **{trait: config.integer(name, low=0) for trait, name in placeholders.items() if config.has(name)},
        "biased": frozenset().union(*(names for flag, names in _BIASES.items() if config.flag(flag))),
    }
    windows = enumerate(_windows(config, family))
    layers = tuple(
        family.layer(_usual_layer(config, family, index, size), config, index) for index, size in windows
    )
    decoder = DecoderConfig(
        model_type=family.model_type,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        rms_norm_eps=config.number("rms_norm_eps"),
        tie_word_embeddings=config.flag("tie_word_embeddings"),
        max_length=sizes["max_position_embeddings"],
        layers=layers,
        fields=deepcopy({**given.values, **family.standalone(config)}),
        **{**usual, **family.traits(config)},
    )
    return replace(decoder, max_length=max_length(decoder))


def _usual_layer(config: Fields, family: Family, index: int, window: int | None) -> Layer:
    """The layer as llama has it."""
    kv_heads, head_dim = _heads(config.updated(family.layer_fields(config, index)), family)
    attention = Attention(
        "self_attn",
        heads=config.integer("num_attention_heads"),
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rope=layer_rope(config, family, head_dim, slides=window is not None),
        window=window,
    )
    dense = Dense("mlp", config.integer("intermediate_size"), read_activation(config))
    return Layer(Branch(attention, "input_layernorm"), Branch(dense, "post_attention_layernorm"))


def _heads(config: Fields, family: Family) -> tuple[int, int]:
    """The number of key-value heads, and the size of any head."""
    heads = config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads") if config.has("num_key_value_heads") else heads
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    if config.has("head_dim") or "head_dim" in family.defaults:
        head_dim = config.integer("head_dim", high=MAX_HEAD_DIM)
        if head_dim % 2:
            raise config.invalid("head_dim", "even, as rope turns pairs of channels")
        return kv_heads, head_dim
    head_dim = config.integer("hidden_size") // heads
    if head_dim % 2 or not 0 < head_dim <= MAX_HEAD_DIM:
        size = f"an even head size from 2 to the limit of {MAX_HEAD_DIM:,}"
        raise config.invalid("hidden_size", f"num_attention_heads ({heads}) times {size}, or set head_dim")
    return kv_heads, head_dim


def _windows(config: Fields, family: Family) -> tuple[int | None, ...]:
    count = config.integer("num_hidden_layers")
    enabled = config.over({"use_sliding_window": True}).flag("use_sliding_window")
    if config.has("layer_types"):
        entries = config.entries("layer_types", count, "layer")
        sliding = [listed.choice(name, family.layer_types) == SLIDING for listed, name in entries]
        if any(sliding) and not enabled:
            raise config.invalid("use_sliding_window", f"true, as layer_types has {SLIDING} layers")
    else:
        # With a second rope table, the kind of a layer matters even without a window.
        windowed = enabled and (config.has("sliding_window") or family.sliding_theta is not None)
        sliding = [windowed and family.slides(config, layer) for layer in range(count)]
    return tuple(config.integer("sliding_window") if slides else None for slides in sliding)
