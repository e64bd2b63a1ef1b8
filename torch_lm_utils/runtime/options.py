"""The options of `generate` and `chat`, checked and completed from the model's `generation_config.json`."""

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
    """Stands for `Model`, which cannot be imported here because its file imports this one."""

    _base: BaseModel


class Options(TypedDict, total=False):
    """The keyword options of `generate` and `chat`. None means the default.

    The model's `generation_config.json` can change the first six defaults. A bad value there raises
    `FormatError`, unless the call overrides it. A bad option raises TypeError or ValueError.

    Attributes:
        max_new_tokens: The most tokens to add. 512 by default.
        temperature: 0 is greedy. By default 0, or 1 if the file sets `do_sample`.
        top_k: Sample from this many of the likeliest tokens. 50 by default, and 0 keeps all.
        top_p: Sample from the likeliest tokens whose probabilities add up to this. 1 by default.
        min_p: Drop the tokens that are less than this many times as likely as the best. 0 by default.
        repetition_penalty: Above 1 discourages the tokens of the prompt and the new text. 1 by default.
        seed: Makes sampling repeatable, even across an interrupt. No global random state is used.
        stop: A string or several. The text and the session end just before the first that appears.
        logits_processor: Maps the ids so far `[n]` and the float32 logits `[vocab]`, both on the CPU, to new
            logits. It runs once for each token, before penalties and sampling, and must not change the ids.
        draft: Speculative decoding, which changes only the speed: `"lookup"` (the default), a smaller `Model`
            with the same vocabulary, or False.
        presence_penalty: From -2 to 2. It is subtracted from the logit of each token in the new text.
        frequency_penalty: From -2 to 2. It is subtracted once for each time that the token is there.
        ignore_eos: Go on past end-of-text tokens.
        logprobs: Fill `Generation.logprobs`, with this many alternatives for each token. It may be 0.
        json_schema: A JSON schema that the text must fit, as a dict. It needs the `json` extra.
        regex: Likewise, a regular expression. Only one of this, `json_schema` and `ignore_eos` may be given.
    """

    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    logits_processor: LogitsProcessor | None
    draft: Literal["lookup", False] | _Model | None
    presence_penalty: float | None
    frequency_penalty: float | None
    ignore_eos: bool | None
    logprobs: int | None
    json_schema: Mapping[str, Any] | None
    regex: str | None


# Used where neither the caller nor the file gives a value. All but max_new_tokens are transformers' defaults.
_DEFAULTS = {"max_new_tokens": 512, "repetition_penalty": 1.0}
_SAMPLING_DEFAULTS = {"top_k": 50, "top_p": 1.0, "min_p": 0.0}

# A schema or a regex ends the text with an end-of-text token, which ignore_eos would go past.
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
    """The checked options: those `given`, and the file's values or the defaults for the rest.

    If the file does not set `do_sample`, the default temperature is 0. Its `top_k`, `top_p` and `min_p` still
    apply when the caller gives a higher one.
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
    if given.get("temperature") != 0:  # A caller who asks for greedy needs none of them, good or bad.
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
