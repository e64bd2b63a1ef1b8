"""lm-eval's requests for text, as generations in one batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from torch import Tensor

from torch_lm_utils.arguments import count_of
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.evaluation.scoring import sessions_for
from torch_lm_utils.generation.batch import Batch
from torch_lm_utils.generation.generation import Generation
from torch_lm_utils.prefixes import common_prefix_length
from torch_lm_utils.runtime.session import Session
from torch_lm_utils.sampling.processors import LogitsProcessor
from torch_lm_utils.text.replies.parsing import ReplyForm, open_reasoning
from torch_lm_utils.text.tokenizer.tokenizer import Tokenizer

_SAME_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Prompt:
    """Token `ids`, the strings that end their continuation, and the `options` of `Session.generate`."""

    ids: list[int]
    until: list[str]
    options: dict[str, Any]
    reply_form: ReplyForm

    @classmethod
    def of(cls, text: str, ids: list[int], gen_kwargs: Mapping[str, Any]) -> Self:
        """Read a request's `gen_kwargs`. `ids` are those of its `text`."""
        given = normalize_gen_kwargs(gen_kwargs)
        until = [stop for stop in given.pop("until") if stop is not None]
        count = count_of("max_gen_toks", given.pop("max_gen_toks"), 1)
        options = {"temperature": 0} | {name: given.pop(name) for name in _SAME_OPTIONS if name in given}
        if given.pop("do_sample"):
            if not options["temperature"]:
                raise ValueError("do_sample=True needs a temperature above 0.")
            options["seed"] = int(torch.randint(2**62, ()))  # lm-eval seeds torch.
        if given.get("num_beams") == 1:
            del given["num_beams"]
        if given:
            raise UnsupportedError(
                f"TorchLM cannot generate with {', '.join(f'{k}={v!r}' for k, v in given.items())}. It takes "
                f"until, max_gen_toks, do_sample, {', '.join(_SAME_OPTIONS)}."
            )
        reply_form = ReplyForm(None, open_reasoning(text, at_end=True), 0)
        return cls(ids, until, options | {"max_new_tokens": count}, reply_form)


def continue_prompts(batch: Batch, session: Session, prompts: Sequence[Prompt]) -> Iterator[tuple[int, str]]:
    """Yield each prompt's index and text, in any order, starting from an empty `session` and `batch`.

    When a generation ends, the next prompt takes over its session, and keeps the prefix that they share.
    """
    if not prompts:
        return
    waiting = sorted(range(len(prompts)), key=lambda index: prompts[index].ids, reverse=True)
    first, last = prompts[waiting[0]].ids, prompts[waiting[-1]].ids
    if shared := common_prefix_length(first, last):
        session.feed(first[:shared])
    longest = max(len(prompt.ids) + prompt.options["max_new_tokens"] for prompt in prompts)
    idle = [session.fork() for _ in range(min(sessions_for(longest), len(prompts)))]
    running: dict[int, tuple[Session, Generation]] = {}
    while waiting or running:
        while waiting and idle:
            index, fork = waiting.pop(), idle.pop()
            running[index] = fork, batch.add(_start(fork, prompts[index]))
        for index, (fork, generation) in running.copy().items():
            if next(generation, None) is None:
                del running[index]
                idle.append(fork)
                answer = _answer(fork.tokenizer, prompts[index], generation.token_ids)
                yield index, postprocess_generated_text(answer, prompts[index].until, None)


def _answer(tokenizer: Tokenizer, prompt: Prompt, ids: list[int]) -> str:
    """The text of the new `ids` after any reasoning, without special tokens."""
    text = tokenizer.decode(ids)  # The markers of reasoning may be special tokens.
    answer = prompt.reply_form.split(text).content
    if answer == text:
        return tokenizer.decode(ids, skip_special_tokens=True)
    for token in set(ids):
        if not tokenizer.decode([token], skip_special_tokens=True):
            answer = answer.replace(tokenizer.decode([token]), "")
    return answer


def _start(session: Session, prompt: Prompt) -> Generation:
    shared = common_prefix_length(session.tokens, prompt.ids)
    session.rollback(session.position - shared)
    stopper = _stopper(session.tokenizer, prompt) if prompt.until else None
    return session.generate(prompt.ids[shared:], logits_processor=stopper, **prompt.options)


def _stopper(tokenizer: Tokenizer, prompt: Prompt) -> LogitsProcessor:
    """Forces the end of the text once its answer has a stop string. One in the reasoning does not count.

    lm-eval decodes the new tokens alone, which can drop a leading space, and then cuts at each stop string in
    turn. The option `stop` would cut in other places, and does not keep the tokens that it cuts.
    """
    reach = max(len(stop.encode()) for stop in prompt.until) + 1  # A token has at least one byte.

    def has_stop(text: str) -> bool:
        return any(stop in text for stop in prompt.until)

    def process(ids: Tensor, logits: Tensor) -> Tensor:
        new_ids = ids[len(prompt.ids) :]
        if not len(new_ids) or not has_stop(tokenizer.decode(new_ids[-reach:].tolist())):
            return logits
        if has_stop(prompt.reply_form.split(tokenizer.decode(new_ids.tolist())).content):
            logits.numpy().fill(-torch.inf)
            logits[tokenizer.eos_token_ids[0]] = 0
        return logits

    return process
