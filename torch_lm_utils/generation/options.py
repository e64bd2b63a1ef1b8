"""The options of `generate` and `chat`, checked and completed from the model's `generation_config.json`."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal, TypedDict

from torch_lm_utils.arguments import count_of
from torch_lm_utils.generation.generation_config import GenerationConfig
from torch_lm_utils.generation.output import StopReason
from torch_lm_utils.sampling.grammar import Grammar
from torch_lm_utils.sampling.processors import Floats, Ids, LogitsProcessor, Penalties, call_with_tensors
from torch_lm_utils.sampling.sampler import Sampler
from torch_lm_utils.sequence.engine import Engine
from torch_lm_utils.sequence.log import TokenLog
from torch_lm_utils.sequence.sequence import TokenSequence
from torch_lm_utils.text.replies.parsing import ReplyForm
from torch_lm_utils.text.replies.stop_strings import StopStrings

# A base model may never end its text.
_GENERATE_TOKENS = 512
# As in transformers.
_CUTOFFS = {"top_k": 50, "top_p": 1.0, "min_p": 0.0}
# A schema or a regex ends the text with an end-of-text token, which ignore_eos would go past.
_EXCLUSIVE = ("json_schema", "regex", "ignore_eos")


class Options(TypedDict, total=False):
    """The keyword options of `generate` and `chat`. None means the default.

    The model's `generation_config.json` can change the defaults of length, sampling, penalties and `stop`. A
    bad value there raises `FormatError`, unless the call overrides it. A bad option raises TypeError or
    ValueError.

    Attributes:
        max_new_tokens: The most tokens to add. By default a chat or a constrained text runs to its end, and
            any other takes 512.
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
        regex: Likewise, a regular expression. It cannot be combined with `json_schema` or `ignore_eos`.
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
    draft: object
    presence_penalty: float | None
    frequency_penalty: float | None
    ignore_eos: bool | None
    logprobs: int | None
    json_schema: Mapping[str, Any] | None
    regex: str | None


@dataclass(frozen=True)
class ResolvedOptions:
    """What a request needs of its `Options`."""

    sampler: Sampler
    end: int
    """The length of the sequence at which it stops, for `reason_at_end`."""
    reason_at_end: StopReason
    eos_token_ids: frozenset[int]
    stop: StopStrings
    logprobs: int | None
    draft: Engine | Literal["lookup", False]
    is_new_text: bool
    """A reply is a text of its own, with no leading space, unless a grammar says otherwise."""


def resolve_options(
    options: Mapping[str, Any], sequence: TokenSequence, prompt_end: int, reply_form: ReplyForm | None
) -> ResolvedOptions:
    """Check the caller's `options`, and take the others from the model's file, or else the defaults."""
    given = _checked_options(options)
    assets, settings, vocab_size = sequence.log.binding.assets, sequence.settings, sequence.weights.vocab_size
    config = GenerationConfig(assets.generation_config)

    def option(name: str, default: Any) -> Any:
        return given[name] if name in given else config.get(name, _checked, default)

    temperature = option("temperature", 1.0) if "temperature" in given or config.samples() else 0.0
    config.refuse_unsupported(samples=temperature > 0, searches="temperature" not in given)
    cutoffs = {name: option(name, default) for name, default in _CUTOFFS.items() if temperature}
    penalties = Penalties(
        repetition=option("repetition_penalty", 1.0),
        presence=option("presence_penalty", 0.0),
        frequency=option("frequency_penalty", 0.0),
        window=config.penalty_window(settings.max_length),
        prompt_length=prompt_end,
    )

    constraint = given.get("json_schema", given.get("regex"))
    is_constrained = constraint is not None
    eos_token_ids = frozenset() if given.get("ignore_eos") else assets.eos_token_ids
    processors = config.processors(prompt_end, vocab_size, () if is_constrained else eos_token_ids)
    if "logits_processor" in given:
        processors.append(partial(_call_processor, given["logits_processor"], sequence.log))
    if constraint is not None:
        processors.append(Grammar(constraint, assets.tokenizer, vocab_size, prompt_end))

    stop = given["stop"] if "stop" in given else config.get("stop_strings", _checked, StopStrings(None))
    if stop:
        _ = assets.tokenizer
    default_length = settings.limit + 1 if reply_form or is_constrained else _GENERATE_TOKENS
    new_tokens = given.get("max_new_tokens")
    if new_tokens is None:
        new_tokens = config.max_new_tokens(prompt_end) or default_length
    end = prompt_end + new_tokens
    seed = given.get("seed")
    return ResolvedOptions(
        Sampler(temperature=temperature, **cutoffs, seed=seed, processors=processors, penalties=penalties),
        min(end, settings.limit),
        "length" if end <= settings.limit else "context",
        eos_token_ids,
        stop,
        given.get("logprobs"),
        given.get("draft", "lookup"),
        reply_form is not None and not (reply_form.continues or is_constrained),
    )


def _call_processor(processor: LogitsProcessor, log: TokenLog, ids: Ids, logits: Floats) -> Floats:
    length, adapter = len(log.tokens), log.adapter
    logits = call_with_tensors(processor, ids, logits)
    if len(log.tokens) != length or log.adapter is not adapter:
        raise RuntimeError("The logits_processor changed the session that it chooses for. Use a fork().")
    return logits


def _checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not None."""
    if unknown := sorted(options.keys() - Options.__optional_keys__):
        raise TypeError(
            f"Unknown option {unknown[0]!r}. The options are {', '.join(Options.__annotations__)}."
        )
    given = {name: _checked(name, value) for name, value in options.items() if value is not None}
    exclusive = [name for name in _EXCLUSIVE if given.get(name, False) is not False]
    if len(exclusive) > 1:
        raise ValueError(f"{exclusive[0]} and {exclusive[1]} cannot be used together.")
    return given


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
        case "stop" | "stop_strings":
            return StopStrings(value)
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


def _draft(value: Any) -> Engine | str | bool:
    engine = getattr(value, "_engine", None)
    if isinstance(engine, Engine):
        return engine
    if value is False or (isinstance(value, str) and value == "lookup"):
        return value
    shown = repr(value) if isinstance(value, str | bool) else type(value).__name__
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f'draft must be "lookup", False or a Model from load_model, not {shown}.')


def _number(name: str, value: Any, kind: type, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(f"{name} must be a {'whole ' if kind is Integral else ''}number, got {value!r}")
    number: Any = value
    if not low <= number <= min(high, 1e30):
        expected = f"a finite number from {low} up" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {expected}, got {value!r}")
    return float(number)
