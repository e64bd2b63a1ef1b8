"""What a request's body asks for."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torch_lm_utils.arguments import token_ids
from torch_lm_utils.generation.generation import Generation
from torch_lm_utils.runtime.session import Session
from torch_lm_utils.server.body import Body
from torch_lm_utils.server.chat_fields import read_messages, read_structure
from torch_lm_utils.server.choices import ChatChoice, Choice, TextChoice

MAX_ALTERNATIVES, MAX_STOP_STRINGS = 20, 64

# Fields that go to the library's options of the same name, where their values are checked.
_OPTIONS = {
    "temperature": float,
    "top_p": float,
    "presence_penalty": float,
    "frequency_penalty": float,
    "top_k": int,
    "min_p": float,
    "repetition_penalty": float,
    "ignore_eos": bool,
    "regex": str,
}
# Requests share cached prompts only if they agree on all of these.
_CACHE_SCOPE = ("user", "safety_identifier", "prompt_cache_key")
# These would not change a reply.
_IGNORED = ("metadata", "prediction", "prompt_cache_retention", "service_tier", "store")


@dataclass
class Order:
    """`n` choices for each of `prompts`, which are conversations, texts or lists of ids."""

    model: str
    kind: type[Choice]
    prompts: list[Any]
    n: int
    stream: bool
    include_usage: bool
    cache_scope: bytes
    seed: int | None
    logit_bias: dict[int, float]
    options: dict[str, Any]
    """For `Session.chat` or `Session.generate`."""
    shaping: dict[str, bool]
    """For `kind`."""

    @property
    def size(self) -> int:
        return len(self.prompts) * self.n

    def choice(self, index: int, session: Session, defaults: Mapping[str, Any]) -> Choice:
        """Make one choice, in an empty session. This checks its prompt, but generates nothing yet."""
        prompt = self.prompts[index // self.n]
        options = {**defaults, **self.options}
        if biases := self.logit_bias:
            ids, values = torch.tensor([*biases]), torch.tensor([*biases.values()], dtype=torch.float32)
            options["logits_processor"] = lambda _, logits: logits.index_add_(0, ids, values)
        options["seed"] = None if self.seed is None else self.seed + index % self.n
        start: Callable[..., Generation] = session.chat if self.kind is ChatChoice else session.generate
        generation = start(prompt, **options)
        token_ids(biases, generation.request.sequence.weights.vocab_size)
        return self.kind(index, generation, prompt, **self.shaping)


def read_chat(body: Body) -> Order:
    """The body of /v1/chat/completions."""
    wants_logprobs = body.take("logprobs", bool)
    alternatives = body.count("top_logprobs", 0, MAX_ALTERNATIVES)
    if alternatives and not wants_logprobs:
        raise body.error("top_logprobs", "needs logprobs to be true")
    limits = [body.count(name, 0) for name in ("max_tokens", "max_completion_tokens") if name in body]
    options = {
        **({"max_new_tokens": limits[-1]} if limits else {}),
        "logprobs": (alternatives or 0) if wants_logprobs else None,
        "continue_final_message": body.take("continue_final_message", bool, default=False),
        "template_kwargs": body.take("chat_template_kwargs", dict),
        **read_structure(body),
    }
    shaping = {"one_call": not body.take("parallel_tool_calls", bool, default=True)}
    order = _order(body, ChatChoice, [read_messages(body)], options, shaping)
    body.finish(*_IGNORED, modalities=["text"])
    return order


def read_completion(body: Body) -> Order:
    """The body of /v1/completions."""
    given = body.need("prompt", str, list)
    prompts = [given] if isinstance(given, str) or _is_ids(given) else given
    if not all(isinstance(prompt, str) or _is_ids(prompt) for prompt in prompts):
        raise body.error("prompt", "must be a string or an array of token ids, or an array of those")
    limit = body.count("max_tokens", 0)
    options = {
        "max_new_tokens": 16 if limit is None else limit,
        "logprobs": body.count("logprobs", 0, MAX_ALTERNATIVES),
    }
    order = _order(body, TextChoice, prompts, options, {"echo": body.take("echo", bool, default=False)})
    body.finish(*_IGNORED, best_of=order.n, suffix="")
    return order


def _order(
    body: Body, kind: type[Choice], prompts: list[Any], options: dict[str, Any], shaping: dict[str, bool]
) -> Order:
    """With the fields that both routes have."""
    stop = body.take("stop", str, list)
    if isinstance(stop, list) and len(stop) > MAX_STOP_STRINGS:
        raise body.error("stop", f"must have at most {MAX_STOP_STRINGS} strings")
    streaming = body.inner("stream_options") if "stream_options" in body else Body({})
    include_usage = streaming.take("include_usage", bool, default=False)
    streaming.finish("include_obfuscation")
    scope = json.dumps([body.take(name, str) for name in _CACHE_SCOPE])
    return Order(
        model=body.need("model", str),
        kind=kind,
        prompts=prompts,
        n=body.count("n", 1) or 1,
        stream=body.take("stream", bool, default=False),
        include_usage=include_usage,
        cache_scope=hashlib.sha256(scope.encode()).digest(),
        seed=body.take("seed", int),
        logit_bias=_logit_bias(body),
        options=options | {"stop": stop} | {name: body.take(name, own) for name, own in _OPTIONS.items()},
        shaping=shaping,
    )


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _logit_bias(body: Body) -> dict[int, float]:
    given = body.take("logit_bias", dict, default={})
    for token, bias in given.items():
        if not token.isdecimal() or len(token) > 18 or type(bias) not in (int, float) or not abs(bias) <= 100:
            raise body.error("logit_bias", "must map token ids to numbers from -100 to 100")
    return {int(token): bias for token, bias in given.items()}
