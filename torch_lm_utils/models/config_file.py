"""Reads a `config.json` of any supported family, in either spelling, as transformers does."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from torch_lm_utils.errors import FormatError
from torch_lm_utils.models.blocks import Activation, Attention, Dense, Layer, Residual, Rope
from torch_lm_utils.models.config import DecoderConfig
from torch_lm_utils.models.families import FAMILIES, WRAPPERS
from torch_lm_utils.models.family import Family, Wrapper
from torch_lm_utils.models.fields import MAX_HEAD_DIM, MAX_LAYERS, MAX_LENGTH, MAX_WIDTH, Fields
from torch_lm_utils.models.rope_scaling import (
    TRAINED_LENGTH,
    kind_field,
    read_base,
    read_rope,
    rope_settings,
    static_length,
)

_SIZE_LIMITS = {
    "vocab_size": 2**22,
    "hidden_size": 2**16,
    "intermediate_size": MAX_WIDTH,
    "num_hidden_layers": MAX_LAYERS,
    "num_attention_heads": 2**10,
    "max_position_embeddings": MAX_LENGTH,
}
_FULL, _SLIDING = "full_attention", "sliding_attention"
_PARTIAL = "partial_rotary_factor"
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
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
    _PARTIAL: None,
    TRAINED_LENGTH: None,
    "image_token_id": None,
}


def parse_config(fields: Mapping[str, Any], origin: str = "config.json") -> DecoderConfig:
    """The decoder that `fields` describe. `origin` is the file's name, for errors."""
    if not isinstance(fields, Mapping):
        raise FormatError(f"{origin} should hold a JSON object, not {type(fields).__name__}.")
    config = Fields(fields, origin)
    if config.has("peft_type") and not config.has("model_type"):
        raise FormatError(f"{origin} has peft_type, so it describes an adapter. Give it to load_adapter.")
    model_type = config.choice("model_type", [*FAMILIES, *WRAPPERS])
    if model_type in WRAPPERS:
        _refuse_unsupported(config)
        config = _unwrap(config, WRAPPERS[model_type])
    _refuse_unsupported(config)
    return _read_decoder(config)


def _refuse_unsupported(config: Fields) -> None:
    advice = "Load the unquantised checkpoint, with quantize='int8' or 'int4' to make it small."
    quantization = config.section("quantization_config")
    if quantization.has("quant_method"):
        raise quantization.unsupported("quant_method", advice)
    for name in ("quantization_config", "quantization"):  # mlx-lm writes the second.
        if config.values.get(name):
            raise config.unsupported(name, advice)
    if config.flag("use_bidirectional_attention"):
        raise config.unsupported("use_bidirectional_attention", "Only causal models can be decoded.")
    if not config.over({"is_causal": True}).flag("is_causal"):
        raise config.unsupported("is_causal", "Only causal models can be decoded.")
    if config.values.get("per_layer_config"):
        raise config.unsupported("per_layer_config", "All layers must have the same shape.")


def _unwrap(config: Fields, wrapper: Wrapper) -> Fields:
    """The config of a text-only model that behaves as the wrapper does on text."""
    config = config.over(
        {"tie_word_embeddings": wrapper.tied, wrapper.placeholder_field: wrapper.placeholder_id}
    )
    text = config.section("text_config").over({"model_type": wrapper.text_type})
    if not text.values.keys() - {"model_type"}:
        raise config.invalid("text_config", "an object that describes the text decoder")
    family = FAMILIES[text.choice("model_type", FAMILIES)]
    outer = ("bos_token_id", "eos_token_id", "dtype", "torch_dtype")
    values = {**text.values, **{name: config.values[name] for name in outer if config.has(name)}}
    values["architectures"] = [family.architecture]
    # The head belongs to the wrapper, which ties it by its own field and never caps it.
    values["tie_word_embeddings"] = config.flag("tie_word_embeddings")
    if "final_logit_softcapping" in family.defaults:
        values["final_logit_softcapping"] = None
    placeholder = "image_token_id" if config.has("image_token_id") else wrapper.placeholder_field
    values["image_token_id"] = config.integer(placeholder, low=0)
    return Fields(values, text.origin, text.path)


def _read_decoder(given: Fields) -> DecoderConfig:
    family = FAMILIES[given.values["model_type"]]
    defaults = {**_COMMON_DEFAULTS, **family.defaults}
    known = {name: given.values.get(name, default) for name, default in defaults.items()}
    config = Fields(known, given.origin, given.path)

    sizes = {name: config.integer(name, high=limit) for name, limit in _SIZE_LIMITS.items()}
    kv_heads, head_dim = _heads(config, family)
    windows = _windows(config, family)
    ropes = _ropes(config, family, head_dim, windows)
    limits = [static_length(rope) for rope in ropes if rope]
    activation = "hidden_activation" if "hidden_activation" in known else "hidden_act"
    usual: dict[str, Any] = {
        **sizes,
        "attention_scale": head_dim**-0.5,
        "biased": frozenset().union(*(names for flag, names in _BIASES.items() if config.flag(flag))),
    }
    decoder = DecoderConfig(
        model_type=family.model_type,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        rms_norm_eps=config.number("rms_norm_eps"),
        tie_word_embeddings=config.flag("tie_word_embeddings"),
        max_length=min([sizes["max_position_embeddings"], *filter(None, limits)]),
        ropes=ropes,
        windows=windows,
        activation=_ACTIVATIONS[config.choice(activation, _ACTIVATIONS)],
        fused="qkv_proj.weight" in family.fused,
        placeholder_id=config.integer("image_token_id", low=0) if config.has("image_token_id") else None,
        fields=deepcopy({**given.values, **(family.standalone(config) if family.standalone else {})}),
        **{**usual, **family.traits(config)},
    )
    layers = (family.layer(_usual_layer(decoder, i), config, i) for i in range(decoder.num_hidden_layers))
    return replace(decoder, layers=tuple(layers))


def _usual_layer(config: DecoderConfig, index: int) -> Layer:
    attention = Attention(
        "self_attn",
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        scale=config.attention_scale,
        rope=config.ropes[index],
        window=config.windows[index],
        softcap=config.attention_softcap,
        qk_norm="head" if config.qk_norm else None,
    )
    dense = Dense("mlp", config.intermediate_size, config.activation)
    if config.sandwich_norms:
        return Layer(
            Residual(attention, "input_layernorm", "post_attention_layernorm"),
            Residual(dense, "pre_feedforward_layernorm", "post_feedforward_layernorm"),
        )
    return Layer(Residual(attention, "input_layernorm"), Residual(dense, "post_attention_layernorm"))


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
        sliding = [listed.choice(name, (_FULL, _SLIDING)) == _SLIDING for listed, name in entries]
        if any(sliding) and not enabled:
            raise config.invalid("use_sliding_window", f"true, as layer_types has {_SLIDING} layers")
    else:
        # With a second rope table, the kind of a layer matters even without a window.
        windowed = enabled and (config.has("sliding_window") or family.sliding_theta is not None)
        sliding = [windowed and family.slides(config, layer) for layer in range(count)]
    return tuple(config.integer("sliding_window") if slides else None for slides in sliding)


def _ropes(
    config: Fields, family: Family, head_dim: int, windows: tuple[int | None, ...]
) -> tuple[Rope | None, ...]:
    if family.sliding_theta:
        scaling, parameters = config.section("rope_scaling"), config.section("rope_parameters")
        full = parameters.section(_FULL) if parameters.values else parameters.over({"rope_type": "default"})
        full = scaling.over(full.values) if scaling.values else full
        sliding = parameters.section(_SLIDING)
        if "rope_theta" not in sliding.values:
            sliding = sliding.over({"rope_theta": family.sliding_theta(config)})
        wide, local = (_rope(config, family, head_dim, settings) for settings in (full, sliding))
        return tuple(local if window else wide for window in windows)

    settings = rope_settings(config)
    for name in (_FULL, _SLIDING):
        if name in settings.values:
            raise settings.unsupported(name, "This model_type has one rope table for all its layers.")
    if config.has(TRAINED_LENGTH):
        trained = {TRAINED_LENGTH: config.integer(TRAINED_LENGTH, low=2)}
        settings = Fields({**settings.values, **trained}, settings.origin, settings.path)
    rope = _rope(config, family, head_dim, settings)
    return tuple(rope if family.rotates(config, layer) else None for layer in range(len(windows)))


def _rope(config: Fields, family: Family, head_dim: int, settings: Fields) -> Rope:
    """One table, from its `settings` and from what the older spelling keeps beside them in `config`."""
    values = dict(settings.values)
    if "rope_theta" not in values:
        values["rope_theta"] = read_base(config, "rope_theta")
    kind = values.get(kind_field(settings), "default")
    if isinstance(kind, str) and kind in family.rope_aliases:
        values["rope_type"] = family.rope_aliases[kind]
    if kind == "dynamic":  # It starts to stretch at max_position_embeddings, whatever else is given.
        values.pop(TRAINED_LENGTH, None)
    if family.sliding_theta:  # transformers does not look for it in a per-layer table.
        values.pop("truncate", None)

    settings = Fields(values, settings.origin, settings.path)
    dim = head_dim
    owner = settings if _PARTIAL in values else config
    if _PARTIAL in family.defaults:
        dim = int(head_dim * owner.number(_PARTIAL))
        if not 0 < dim <= head_dim:
            raise owner.invalid(_PARTIAL, f"from {2 / head_dim:.3g} to 1")
        if dim % 2:
            raise owner.unsupported(_PARTIAL, f"It gives an odd number of channels, {dim}.")
    elif kind != "default" and owner.has(_PARTIAL) and owner.number(_PARTIAL) != 1:
        # transformers ignores the field in these families, and fails on it once rope is scaled.
        raise owner.unsupported(_PARTIAL, "This model_type turns every channel of a head.")
    return read_rope(settings, dim, config.integer("max_position_embeddings"))
