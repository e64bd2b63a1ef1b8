"""The kinds of rope scaling: the settings of each, and the frequencies that they give.

The float32 operations are in transformers' order. A frequency that is off by its last bit turns an
angle by 0.01 at position 100,000.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_lm_utils.models.blocks import Rope
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.config.fields import MAX_LENGTH, Fields

TRAINED_LENGTH = "original_max_position_embeddings"
PARTIAL = "partial_rotary_factor"
LONG_FACTOR = "long_factor"
"""longrope's divisors past the trained length. A `Rope` has them only if they are the short ones again."""
_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "dynamic", "proportional")


def rope_settings(config: Fields) -> Fields:
    """A config's `rope_parameters`, or the older `rope_scaling`, which replaces it whole."""
    scaling, parameters = config.section("rope_scaling"), config.section("rope_parameters")
    return scaling if scaling.values else parameters


def kind_field(settings: Fields) -> str:
    """The field that names the kind of scaling, which older files call `type`."""
    return "type" if "type" in settings.values and "rope_type" not in settings.values else "rope_type"


def read_base(settings: Fields, name: str) -> float:
    base = settings.number(name)
    if base <= 1:
        raise settings.invalid(name, "greater than 1")
    return base


def read_rope(settings: Fields, dim: int, length: int) -> Rope:
    """Checks `rope_parameters` for `dim` channels and `length` positions, and fills in what it omits.

    The result's scaling stands alone: reading it again, for whatever length, changes nothing.
    """
    base = read_base(settings, "rope_theta")
    kind = settings.over({"rope_type": "default"}).choice(kind_field(settings), _KINDS)
    if kind == "default":
        return Rope(dim, base)
    if kind == "linear":
        return Rope(dim, base, {"rope_type": kind, "factor": settings.number("factor")})
    if kind == "proportional":
        numbers = {name: settings.over({name: 1.0}).number(name) for name in ("factor", PARTIAL)}
        if numbers[PARTIAL] > 1:
            raise settings.invalid(PARTIAL, "at most 1")
        return Rope(dim, base, {"rope_type": kind, **numbers})

    trained = settings.over({TRAINED_LENGTH: length}).integer(TRAINED_LENGTH, low=2)
    implied = kind in ("yarn", "longrope") and not settings.has("factor")
    factor = length / trained if implied else settings.number("factor")
    scaling: dict[str, Any] = {"rope_type": kind, "factor": factor, TRAINED_LENGTH: trained}
    if kind == "llama3":
        scaling |= _llama3_settings(settings)
    elif kind == "yarn":
        scaling |= _yarn_settings(settings, factor)
    elif kind == "longrope":
        scaling |= _longrope_settings(settings, dim, factor, trained)
    if "attention_factor" in scaling and settings.has("attention_factor"):
        scaling["attention_factor"] = settings.number("attention_factor")
    return Rope(dim, base, scaling)


def static_length(rope: Rope) -> int | None:
    """The length past which the frequencies depend on the whole sequence's length, if there is one."""
    scaling = rope.scaling or {}
    if scaling.get("rope_type") in ("longrope", "dynamic") and LONG_FACTOR not in scaling:
        return int(scaling[TRAINED_LENGTH])
    return None


def max_length(config: DecoderConfig) -> int:
    """The most positions that the model's ropes are made for."""
    ropes, declared = [rope for rope in config.ropes if rope], config.max_position_embeddings
    # Model cards say to add yarn to a config, and leave max_position_embeddings as it is.
    yarns = [rope.scaling for rope in ropes if rope.scaling and rope.scaling["rope_type"] == "yarn"]
    extended = max([declared, *(int(yarn["factor"] * yarn[TRAINED_LENGTH]) for yarn in yarns)])
    return min(extended, MAX_LENGTH, *filter(None, map(static_length, ropes)))


def frequencies(rope: Rope) -> Tensor:
    """Radians per position for each pair of channels, up to `static_length`: float32 `[dim / 2]`."""
    channels = torch.arange(0, rope.dim, 2, dtype=torch.float32, device="cpu")
    periods: Tensor = rope.base ** (channels / rope.dim)
    scaling = rope.scaling or {}
    match scaling.get("rope_type"):
        case "linear":
            return periods.reciprocal() / float(scaling["factor"])
        case "proportional":  # The slowest pairs do not turn at all.
            periods[int(scaling[PARTIAL] * rope.dim // 2) :] = math.inf
            return periods.reciprocal() / float(scaling["factor"])
        case "llama3":
            return _llama3(periods.reciprocal(), scaling)
        case "yarn":
            return _yarn(periods, rope.base, scaling)
        case "longrope":
            return (periods.new_tensor(scaling["short_factor"]) * periods).reciprocal()
    return periods.reciprocal()


def _llama3_settings(settings: Fields) -> dict[str, Any]:
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    if high < low:
        raise settings.invalid("high_freq_factor", f"at least low_freq_factor ({low})")
    return {"low_freq_factor": low, "high_freq_factor": high}


def _yarn_settings(settings: Fields, factor: float) -> dict[str, Any]:
    def setting(name: str, default: float) -> float:
        return default if settings.values.get(name) in (None, 0) else settings.number(name)

    def gain(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1)) + 1

    above, below = setting("mscale", 0), setting("mscale_all_dim", 0)
    return {
        "attention_factor": gain(above) / gain(below) if above and below else gain(1),
        "beta_fast": setting("beta_fast", 32),
        "beta_slow": setting("beta_slow", 1),
        "truncate": settings.over({"truncate": True}).flag("truncate"),
    }


def _longrope_settings(settings: Fields, dim: int, factor: float, trained: int) -> dict[str, Any]:
    entries = settings.entries("short_factor", dim // 2, "pair of rotated channels")
    short = tuple(listed.number(name) for listed, name in entries)
    gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
    scaling = {"attention_factor": gain, "short_factor": short}
    if settings.values.get(LONG_FACTOR) in (short, list(short)):
        scaling[LONG_FACTOR] = short
    return scaling


def _llama3(plain: Tensor, scaling: Mapping[str, Any]) -> Tensor:
    """Slows the long waves by `factor`, keeps the short ones, and blends those between."""
    factor, trained = scaling["factor"], scaling[TRAINED_LENGTH]
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    wavelengths = 2 * math.pi / plain
    kept = (trained / wavelengths - low) / (high - low)
    blended = (1 - kept) * plain / factor + kept * plain
    slowed = torch.where(wavelengths >= trained / low, plain / factor, blended)
    return torch.where(wavelengths < trained / high, plain, slowed)


def _yarn(periods: Tensor, base: float, scaling: Mapping[str, Any]) -> Tensor:
    """As llama3, but the blend is linear in the channel, between `beta_fast` and `beta_slow` turns."""
    dim = 2 * len(periods)
    first, last = (
        dim * math.log(scaling[TRAINED_LENGTH] / (scaling[turns] * 2 * math.pi)) / (2 * math.log(base))
        for turns in ("beta_fast", "beta_slow")
    )
    if scaling["truncate"]:
        first, last = float(math.floor(first)), float(math.ceil(last))
    first, last = max(first, 0), min(last, dim - 1)
    pairs = torch.arange(len(periods), dtype=torch.float32, device="cpu")
    kept = 1 - ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
    blended: Tensor = (scaling["factor"] * periods).reciprocal() * (1 - kept) + periods.reciprocal() * kept
    return blended


def length_limit(config: DecoderConfig) -> str | None:
    """Why no position past `config.max_length` can be computed, if that is so."""
    if config.why_no_longer:
        return config.why_no_longer
    for rope in set(config.ropes):
        if rope and rope.scaling and static_length(rope):
            return f"past it, {rope.scaling['rope_type']} rope changes with the length of the sequence"
    return None


def describe_max_length(config: DecoderConfig) -> str:
    reason = length_limit(config)
    return f"the model's maximum length of {config.max_length:,}" + (f" ({reason})" if reason else "")
