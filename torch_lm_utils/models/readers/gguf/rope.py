"""A GGUF file's rope, as transformers' `rope_parameters`.

Linear and yarn scaling have keys. The other kinds are stored as a divisor for each frequency.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torch_lm_utils.errors import FormatError, UnsupportedError
from torch_lm_utils.models.blocks import Rope
from torch_lm_utils.models.config.fields import MAX_NUMBER
from torch_lm_utils.models.config.rope_scaling import PARTIAL, TRAINED_LENGTH, frequencies
from torch_lm_utils.models.families.family import FULL, SLIDING, Family
from torch_lm_utils.models.readers.gguf.metadata import Metadata

_DIVISORS, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
ROPE_TENSORS = (_DIVISORS, _SHORT, _LONG)
_KIND, _GAIN, _YARN_GAIN = "rope.scaling.type", "rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, TRAINED_LENGTH: 8192}


def rope_fields(metadata: Metadata, family: Family, full_size: int, sliding_size: int) -> dict[str, Any]:
    """The config's fields about rope, for heads of these sizes in layers without and with a window."""
    dim = metadata.integer("rope.dimension_count", full_size, high=full_size)
    if dim % 2 or (dim != full_size and PARTIAL not in family.defaults):
        raise metadata.unsupported("rope.dimension_count", f"Rope turns all {full_size} channels of a head.")
    if metadata.integer("rope.dimension_count_swa", sliding_size) != sliding_size:
        raise metadata.unsupported(
            "rope.dimension_count_swa", f"Rope turns all {sliding_size} channels of a head."
        )
    plain = Rope(dim, metadata.number("rope.freq_base", 1e4))
    settings = {"rope_theta": plain.base, **_scaling(metadata, plain)}
    if PARTIAL in family.defaults:
        settings[PARTIAL] = _fraction(dim, full_size)
    if family.model_type == "ministral3":
        growth = metadata.optional("attention.temperature_scale") or 0.0
        settings |= {"llama_4_scaling_beta": growth, TRAINED_LENGTH: _trained_length(metadata)}
    if family.sliding_theta:
        sliding = {"rope_type": "default", "rope_theta": metadata.number("rope.freq_base_swa", plain.base)}
        settings = {FULL: settings, SLIDING: sliding}
    trained = {TRAINED_LENGTH: _trained_length(metadata)} if TRAINED_LENGTH in family.defaults else {}
    return {"rope_parameters": settings, **trained}


def _scaling(metadata: Metadata, plain: Rope) -> dict[str, Any]:
    kind = metadata.value(_KIND, "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise metadata.unsupported(_KIND, "The supported values are none, linear, yarn and longrope.")
    factor = metadata.optional("rope.scaling.factor") or metadata.optional("rope.scale_linear") or 1.0
    scalings = []
    if kind == "yarn":
        scalings.append(_yarn(metadata, factor))
    elif kind != "none" and factor != 1:
        scalings.append({"rope_type": "linear", "factor": factor})
    if kind == "longrope" or metadata.has_tensor(_SHORT, _LONG):
        short, long = (_divisors(metadata, name, plain.dim) for name in (_SHORT, _LONG))
        scalings.append(_longrope(metadata, short, long, gain=metadata.number(_GAIN, 1.0)))
    if _DIVISORS in metadata.file.tensors or metadata.architecture.needs_divisors:
        divisors = _divisors(metadata, _DIVISORS, plain.dim)
        if (divisors != 1).any():
            scalings.append(_from_divisors(metadata, plain, divisors))
    if len(scalings) > 1:
        raise UnsupportedError(f"{metadata.file.origin} scales its rope in two ways, which is not supported.")
    return scalings[0] if scalings else {"rope_type": "default"}


def _trained_length(metadata: Metadata) -> int:
    return metadata.integer("rope.scaling.original_context_length", metadata.integer("context_length"), low=2)


def _yarn(metadata: Metadata, factor: float) -> dict[str, Any]:
    settings = {
        "rope_type": "yarn",
        "factor": factor,
        TRAINED_LENGTH: _trained_length(metadata),
        "beta_fast": metadata.optional("rope.scaling.yarn_beta_fast"),
        "beta_slow": metadata.optional("rope.scaling.yarn_beta_slow"),
        "truncate": metadata.value("rope.scaling.yarn_truncate"),
    }
    if divisor := metadata.optional("rope.scaling.yarn_log_multiplier"):
        settings |= {"mscale": 1.0, "mscale_all_dim": divisor}
    # Older converters put Olmo 3's attention_factor, which is yarn's usual one, under longrope's key.
    usual_gain = 1 + 0.1 * math.log(max(factor, 1))
    if not any(math.isclose(metadata.number(_GAIN, 1.0), gain, rel_tol=1e-6) for gain in (1, usual_gain)):
        raise metadata.unsupported(_GAIN, "With yarn, llama.cpp and its converter disagree on what it means.")
    # The converter copies either attention_factor, or an attn_factor below 1. Neither llama.cpp nor
    # transformers applies the second.
    gain = metadata.optional(_YARN_GAIN)
    if gain and gain >= 1:
        settings["attention_factor"] = gain
    return {name: value for name, value in settings.items() if value is not None}


def _longrope(metadata: Metadata, short: Tensor, long: Tensor, gain: float) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        TRAINED_LENGTH: _trained_length(metadata),
        "factor": metadata.integer("context_length") / _trained_length(metadata),
        "attention_factor": gain,
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
    }


def _divisors(metadata: Metadata, name: str, dim: int) -> Tensor:
    stored = metadata.file.tensors.get(name)
    if stored and stored.shape == (dim // 2,):
        values = stored.floats().double()
        if ((values > 0) & values.isfinite()).all():
            return values.clamp(max=MAX_NUMBER)  # The converter stops a pair with a divisor of 1e30.
    raise FormatError(f"{metadata.file.origin}: {name} should be a tensor of {dim // 2} positive numbers.")


def _from_divisors(metadata: Metadata, plain: Rope, divisors: Tensor) -> dict[str, Any]:
    """The rope scaling that divides `plain`'s frequencies by these.

    Llama 3's and Gemma 4's keep their own names, which other tools look for in a saved config. Any other is
    longrope with the same divisors at every length.
    """
    turning = _fraction(2 * int((divisors == 1).sum()), plain.dim)
    proportional = {"rope_type": "proportional", "factor": 1.0, PARTIAL: turning}
    llama3 = _LLAMA3 | {"factor": float(divisors[-1])}
    wanted = frequencies(plain).double() / divisors
    for scaling in (proportional, llama3, llama3 | _llama3_limits(plain, divisors)):
        scaled = frequencies(Rope(plain.dim, plain.base, scaling)).double()
        if torch.allclose(scaled, wanted, rtol=1e-5, atol=1e-20):
            return scaling
    return _longrope(metadata, divisors, divisors, gain=1.0)


def _llama3_limits(plain: Rope, divisors: Tensor) -> dict[str, float]:
    """The limits of the Llama 3 scaling that may have given these divisors. Saved sessions depend on them.

    Between the slowed pairs and the untouched ones, the share that is kept is linear in the frequency.
    """
    factor = float(divisors[-1])
    blended = ((divisors > 1) & (divisors < factor)).nonzero().flatten()
    if len(blended) < 2:
        return {}
    ends = blended[[0, -1]]
    cycles = frequencies(plain).double()[ends] / (2 * math.pi)
    kept = (factor / divisors[ends] - 1) / (factor - 1)
    span = float(cycles.diff() / kept.diff())
    start = float(cycles[1] - kept[1] * span)
    if not (1e-8 < start < 0.5 and 0 < span < 1):
        return {}
    length = round(1 / start)
    low, high = round(start * length, 6), round((start + span) * length, 6)
    return {"low_freq_factor": low, "high_freq_factor": high, TRAINED_LENGTH: length}


def _fraction(part: int, whole: int) -> float:
    """`part / whole`, such that multiplying by `whole` and rounding down gives `part` again."""
    fraction = part / whole
    return fraction if int(fraction * whole) == part else math.nextafter(fraction, 1)
