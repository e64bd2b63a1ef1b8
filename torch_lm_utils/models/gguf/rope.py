"""A GGUF file's rope, as transformers' `rope_parameters`.

Linear and yarn scaling have keys. The other kinds are stored as a divisor for each frequency, so their
settings are worked out again and checked against that tensor. A saved model then has an ordinary config.
"""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_lm_utils.errors import FormatError, UnsupportedError
from torch_lm_utils.models.blocks import Rope
from torch_lm_utils.models.family import FULL, SLIDING, Family
from torch_lm_utils.models.gguf.metadata import ADVICE, Metadata
from torch_lm_utils.models.rope_scaling import PARTIAL, TRAINED_LENGTH, frequencies

_DIVISORS, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
ROPE_TENSORS = (_DIVISORS, _SHORT, _LONG)
_KIND, _GAIN, _YARN_GAIN = "rope.scaling.type", "rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"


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
    found = []
    if kind == "yarn":
        found.append(_yarn(metadata, factor))
    elif kind != "none" and factor != 1:
        found.append({"rope_type": "linear", "factor": factor})
    if kind == "longrope" or metadata.has_tensor(_SHORT, _LONG):
        found.append(_longrope(metadata, plain.dim))
    if _DIVISORS in metadata.file.tensors or metadata.architecture.needs_divisors:
        found += _from_divisors(metadata, plain)
    if len(found) > 1:
        kinds = " and ".join(scaling["rope_type"] for scaling in found)
        raise UnsupportedError(
            f"{metadata.file.origin} has {kinds} rope scaling at once, which is not supported."
        )
    return found[0] if found else {"rope_type": "default"}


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
    # The converter copies either attention_factor, or an attn_factor below 1 that transformers does not read.
    if (gain := metadata.optional(_YARN_GAIN)) and gain < 1:
        warnings.warn(
            f"{metadata.file.origin}: {_YARN_GAIN} is ignored, as it is by llama.cpp.", stacklevel=2
        )
    else:
        settings["attention_factor"] = gain
    return {name: value for name, value in settings.items() if value is not None}


def _longrope(metadata: Metadata, dim: int) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        TRAINED_LENGTH: _trained_length(metadata),
        "factor": metadata.integer("context_length") / _trained_length(metadata),
        "attention_factor": metadata.number(_GAIN, 1.0),
        "short_factor": _divisors(metadata, _SHORT, dim).tolist(),
        "long_factor": _divisors(metadata, _LONG, dim).tolist(),
    }


def _divisors(metadata: Metadata, name: str, dim: int) -> Tensor:
    stored = metadata.file.tensors.get(name)
    if stored and stored.shape == (dim // 2,):
        values = stored.floats().double()
        if ((values > 0) & values.isfinite()).all():
            return values
    raise FormatError(f"{metadata.file.origin}: {name} should be a tensor of {dim // 2} positive numbers.")


def _from_divisors(metadata: Metadata, plain: Rope) -> list[dict[str, Any]]:
    """The rope scaling, if any, that gives `plain`'s frequencies divided by the file's divisors."""
    divisors, unscaled = _divisors(metadata, _DIVISORS, plain.dim), frequencies(plain).double()
    if (divisors == 1).all():
        return []
    for scaling in _candidates(divisors, unscaled / (2 * math.pi)):
        scaled = frequencies(Rope(plain.dim, plain.base, scaling)).double()
        if torch.allclose(scaled, unscaled / divisors, rtol=1e-5, atol=1e-20):
            return [scaling]
    raise UnsupportedError(
        f"{metadata.file.origin}: {_DIVISORS} is neither Llama 3's rope scaling nor proportional rope. "
        f"{ADVICE}"
    )


def _candidates(divisors: Tensor, turns: Tensor) -> Iterator[dict[str, Any]]:
    """Settings that might give these divisors, where each pair makes `turns` per position without them."""
    turning = int((divisors == 1).sum())  # The converter stops the other pairs with a divisor of 1e30.
    yield {"rope_type": "proportional", "factor": 1.0, PARTIAL: _fraction(2 * turning, 2 * len(divisors))}

    factor = float(divisors[-1])
    llama3 = {"rope_type": "llama3", "factor": factor, "low_freq_factor": 1.0}
    yield llama3 | {"high_freq_factor": 4.0, TRAINED_LENGTH: 8192}
    # Between the slowed pairs and the untouched ones, the share that is kept grows in a straight line.
    blended = ((divisors > 1) & (divisors < factor)).nonzero().flatten()
    if len(blended) > 1:
        ends = blended[[0, -1]]
        kept = (factor / divisors[ends] - 1) / (factor - 1)
        span = turns[ends].diff() / kept.diff()
        start = turns[ends[1]] - kept[1] * span
        if 1e-8 < start < 0.5 and 0 < span < 1:
            length = round(1 / float(start))
            limits = {"low_freq_factor": start * length, "high_freq_factor": (start + span) * length}
            yield (
                llama3
                | {name: round(float(limit), 6) for name, limit in limits.items()}
                | {TRAINED_LENGTH: length}
            )


def _fraction(part: int, whole: int) -> float:
    """`part / whole`, such that multiplying by `whole` and rounding down gives `part` again."""
    fraction = part / whole
    return fraction if int(fraction * whole) == part else math.nextafter(fraction, 1)
