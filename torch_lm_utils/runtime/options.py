"""A generation's options: what the caller gave, over what `generation_config.json` says."""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Literal, Protocol, TypedDict

from torch_lm_utils.arguments import count_of
from torch_lm_utils.errors import FormatError
from torch_lm_utils.runtime.base_model import BaseModel
from torch_lm_utils.runtime.sampling import LogitsProcessor
from torch_lm_utils.storage.text_file import TextFile


class _Model(Protocol):
    """A `Model`, whose file imports this one."""

    _base: BaseModel


class Options(TypedDict, total=False):
    """How to generate. What is absent or None comes from the model's `generation_config.json`."""

    max_new_tokens: int | None
    temperature: float | None
    """0 is greedy."""
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    logits_processor: LogitsProcessor | None
    """Maps the ids so far `[n]` and the logits `[vocab]` to the logits to sample from."""
    draft: Literal["lookup", False] | _Model | None
    """What guesses tokens for a step to check, which changes the speed and never the text."""
    presence_penalty: float | None
    """Taken from the logit of each token that the new text has."""
    frequency_penalty: float | None
    """Taken from it again for each time that the text has it."""
    ignore_eos: bool | None
    logprobs: int | None
    """How many alternatives to keep for each token."""
    json_schema: Mapping[str, Any] | None
    regex: str | None


# For what the file leaves out too. All but the first are transformers'.
_DEFAULTS = {"max_new_tokens": 512, "repetition_penalty": 1.0}
_SAMPLING_DEFAULTS = {"top_k": 50, "top_p": 1.0, "min_p": 0.0}

# A form is complete at an end-of-text token.
_EXCLUSIVE = ("json_schema", "regex", "ignore_eos")

# Fields of generation_config.json that are not implemented, each with the value that turns it off.
_IGNORED_ALWAYS: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "token_healing": False,
    "watermarking_config": None,
}
_IGNORED_IN_SAMPLING = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "typical_p": 1}
# These are llama.cpp's, and come from a GGUF file.
_IGNORED_ALWAYS |= {"penalty_last_n": -1}
_IGNORED_IN_SAMPLING |= {"mirostat": 0, "xtc_probability": 0}


def resolve_options(given: Mapping[str, Any], generation_config: TextFile) -> dict[str, Any]:
    """Checked values for the options that apply. The file is read only for those that the caller left open.

    Without `do_sample` its temperature is 0, and its other values apply once a caller raises that.
    """
    if unknown := sorted(given.keys() - Options.__optional_keys__):
        raise TypeError(
            f"Unknown option {unknown[0]!r}. The options are {', '.join(Options.__annotations__)}."
        )
    options = {name: _checked(name, value) for name, value in given.items() if value is not None}
    if len(exclusive := [name for name in _EXCLUSIVE if options.get(name, False) is not False]) > 1:
        raise ValueError(f"{exclusive[0]} and {exclusive[1]} cannot be used together.")
    stored = {name: value for name, value in generation_config.json().items() if value is not None}

    def fill(defaults: Mapping[str, Any]) -> None:
        for name in defaults.keys() - options.keys():
            try:
                options[name] = _checked(name, stored.get(name, defaults[name]))
            except (TypeError, ValueError) as error:
                advice = f"Correct the file, or pass {name}=."
                raise FormatError(f"{generation_config.origin}: {str(error).rstrip('.')}. {advice}") from None

    if "temperature" not in options and not _samples(stored, generation_config.origin):
        options["temperature"] = 0.0
    if stored.get("max_new_tokens") == 0:
        del stored["max_new_tokens"]
    fill({**_DEFAULTS, "temperature": 1.0})
    if given.get("temperature") != 0:  # Asking for greedy overrides them all.
        fill(_SAMPLING_DEFAULTS)

    ignored = _IGNORED_ALWAYS | (_IGNORED_IN_SAMPLING if options["temperature"] else {})
    if names := [name for name, off in ignored.items() if stored.get(name, off) != off]:
        warnings.warn(
            f"{generation_config.origin} sets {', '.join(names)}, which generation here does not apply, so "
            "its text can differ from transformers'; pass logits_processor= or stop= for the same effect",
            stacklevel=2,
        )
    return options


def _samples(stored: Mapping[str, Any], origin: str) -> bool:
    if not isinstance(value := stored.get("do_sample", False), bool):
        raise FormatError(f"{origin}: do_sample must be true or false, got {value!r}. Or pass temperature=.")
    return value


def _checked(name: str, value: Any) -> Any:
    match name:
        case "max_new_tokens":
            return count_of(name, value)
        case "presence_penalty" | "frequency_penalty":
            return _number(name, value, Real, -2, 2)
        case "ignore_eos" if not isinstance(value, bool):
            raise TypeError(f"ignore_eos must be True or False, got {value!r}")
        case "regex" if not isinstance(value, str):
            raise TypeError(f"regex must be a string, got {value!r}")
        case "json_schema":
            return _schema(value)
        case "top_k" | "logprobs":
            return int(_number(name, value, Integral, 0, math.inf))
        case "top_p" | "min_p":
            return _number(name, value, Real, 0, 1)
        case "temperature":
            return _number(name, value, Real, 0, math.inf)
        case "repetition_penalty":
            if not (penalty := _number(name, value, Real, 0, math.inf)):
                raise ValueError("repetition_penalty must be above 0, and is 1 for no penalty")
            return penalty
        case "seed":
            if not isinstance(value, Integral):
                raise TypeError(f"seed must be a whole number or None, got {value!r}")
            return int(value)
        case "logits_processor" if not callable(value):
            raise TypeError("logits_processor must be a function of (ids, logits).")
        case "draft":
            return _draft(value)
    return value


def _schema(value: Any) -> Any:
    if not isinstance(value, Mapping):
        raise TypeError(
            f"json_schema must be a dict, such as pydantic's model_json_schema(), not {value!r:.60}"
        )
    try:
        return json.loads(json.dumps(dict(value), allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"json_schema must hold only what JSON can: {error}") from None


def _draft(value: Any) -> BaseModel | str | bool:
    if isinstance(base := getattr(value, "_base", None), BaseModel):
        return base
    if value is False or (isinstance(value, str) and value == "lookup"):
        return value
    found = repr(value) if isinstance(value, str | bool) else type(value).__name__
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f'draft must be "lookup", False or a Model from load_model, not {found}.')


def _number(name: str, value: Any, kind: type, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(f"{name} must be a {'whole ' if kind is Integral else ''}number, got {value!r}")
    number: Any = value
    if not low <= number <= min(high, 1e30):
        expected = f"a finite number from {low} up" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {expected}, got {value!r}")
    return float(number)
