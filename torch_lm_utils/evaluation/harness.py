"""lm-eval's interface, with the rules that its transformers backend has for turning requests into tokens."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeAlias, TypeVar

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from torch_lm_utils.arguments import token_ids
from torch_lm_utils.errors import ContextOverflowError, UnsupportedError
from torch_lm_utils.evaluation.generating import Prompt, continue_prompts
from torch_lm_utils.evaluation.scoring import score_answers
from torch_lm_utils.lora import Adapter
from torch_lm_utils.progress import progress
from torch_lm_utils.runtime.model import Model
from torch_lm_utils.text.chat.prompts import Ending, render_prompt
from torch_lm_utils.text.replies.parsing import close_reasoning

Result = TypeVar("Result")
_Encoded: TypeAlias = tuple[tuple[str, str], list[int], list[int]]
"""A request's context and continuation as texts, and then the ids of each."""


class TorchLM(TemplateLM):  # type: ignore[misc]
    """A model for `lm_eval.simple_evaluate`, with the scores that lm-eval's `HFLM` gives in float32.

    Args:
        model: From `load_model`.
        adapter: From `load_adapter`.
        max_length: Cut the start off longer requests. By default, one past the model's limit raises
            `ContextOverflowError`. A text for perplexity is scored in windows of either length.
        template_kwargs: Variables for the chat template, such as `enable_thinking`.

    Raises:
        AdapterError: The adapter does not fit the model.
        UnsupportedError: The model has no tokenizer, or that has no end-of-text token.
        ValueError: `max_length` is past the model's limit.
    """

    def __init__(
        self,
        model: Model,
        *,
        adapter: Adapter | None = None,
        max_length: int | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"model must come from load_model, but is {type(model).__name__}.")
        super().__init__()
        self._model, self._template_kwargs = model, dict(template_kwargs or {})
        self._may_cut = max_length is not None
        # A float16 cache is no faster here, and its rounding could reorder two close answers.
        self._session = partial(
            model.session, adapter=adapter, max_length=max_length, cache_dtype=torch.float32
        )
        session = self._session()
        self._tokenizer, self.max_length = session.tokenizer, session._sequence.settings.max_length
        self._vocab_size = session._sequence.weights.vocab_size
        if not self._tokenizer.eos_token_ids:
            raise UnsupportedError("lm-eval needs an end-of-text token: set eos_token_id in config.json.")

    def __repr__(self) -> str:
        adapter = "" if self._session.keywords["adapter"] is None else " with an adapter"
        return f"TorchLM({self._model._name}{adapter}, max_length={self.max_length})"

    @cached_property
    def eot_token_id(self) -> int:
        """The tokenizer's end-of-text token, or else the model's."""
        return self._named_token("eos_token", self._tokenizer.eos_token_ids[0])

    @cached_property
    def prefix_token_id(self) -> int:
        """What stands for an empty context: the beginning-of-text token, or else the end-of-text one."""
        return self._named_token("bos_token", self.eot_token_id)

    @cached_property
    def tokenizer_name(self) -> str:
        """A hash of all that decides a templated prompt. lm-eval names its cache of requests after it."""
        digest = hashlib.sha256(repr(sorted(self._template_kwargs.items())).encode())
        for _, file in sorted(self._tokenizer._files.items()):
            digest.update(file.content)
        return digest.hexdigest()[:32]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        """The ids of `string`. By default it gets special tokens unless it starts with the prefix token."""
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._tokenizer.decode([self.prefix_token_id]))
        ids = self._tokenizer.encode(string, add_special_tokens=add_special_tokens)
        return token_ids(ids, self._vocab_size)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """The messages as a prompt for a reply or, without `add_generation_prompt`, to continue the last.

        Raises `UnsupportedError` if the model has no template.
        """
        ending: Ending = "reply" if add_generation_prompt else "last message"
        return render_prompt(self._tokenizer, chat_history, self._template_kwargs, ending)

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        """For each `(context, continuation)`: its log-probability, and whether greedy decoding gives it.

        Raises ValueError with `enable_thinking`, or if a continuation has no tokens, and
        `ContextOverflowError` if a request does not fit and may not be cut.
        """
        if self._template_kwargs.get("enable_thinking"):
            raise ValueError(
                "With enable_thinking=True, a log-likelihood would score the answer in the place of the "
                "reasoning. Set it to False, or use a task that generates its answers."
            )
        for request in requests:
            if not any(request.args):
                raise _no_tokens(request.args)
        results: list[tuple[float, bool]] = super().loglikelihood(requests, disable_tqdm=True)
        return results

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """The log-probability of each `(text,)`, summed over windows of `max_length` tokens."""
        texts, owners, windows = [request.args for request in requests], [], []
        for index, (text,) in enumerate(texts):
            ids = self.tok_encode(text)
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1):
                owners.append(index)
                windows.append(make_disjoint_window(window))
        totals = [0.0] * len(texts)
        for index, (logprob, _) in _shown(score_answers(self._session()._sequence, windows), len(windows)):
            totals[owners[index]] += logprob
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """For each `(context, gen_kwargs)`: the answer after any reasoning, up to a stop string.

        Raises `UnsupportedError` for an entry of `gen_kwargs` that would be ignored, before it generates any.
        """
        arguments = [request.args for request in requests]
        prompts = [Prompt.of(text, self.tok_encode(text), gen_kwargs) for text, gen_kwargs in arguments]
        prompts = [replace(p, ids=self._fitted(p.ids, p.options["max_new_tokens"])) for p in prompts]
        texts = continue_prompts(self._model.batch(), self._session(), prompts)
        return self._collected("generate_until", arguments, texts)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Some templates always open the reasoning, and the continuation is an answer."""
        pair: tuple[list[int], list[int]] = super()._encode_pair(close_reasoning(context), continuation)
        return pair

    def _loglikelihood_tokens(
        self, requests: list[_Encoded], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        pairs = []
        for texts, context, answer in requests:
            if not context or not answer:
                raise _no_tokens(texts)
            pairs.append((self._fitted(context, len(answer) - 1), answer))  # The last token is never fed.
        scores = score_answers(self._session()._sequence, pairs)
        return self._collected("loglikelihood", [texts for texts, _, _ in requests], scores)

    def _collected(
        self, method: str, arguments: Sequence[object], results: Iterator[tuple[int, Result]]
    ) -> list[Result]:
        """The results in order. Each goes to lm-eval's cache at once, so an interrupted run can resume."""
        by_index = {}
        for index, result in _shown(results, len(arguments)):
            by_index[index] = result
            self.cache_hook.add_partial(method, arguments[index], result)
        return [by_index[index] for index in range(len(arguments))]

    def _named_token(self, name: str, default: int) -> int:
        token = self._tokenizer.token_id(self._tokenizer._special_tokens.get(name, ""))
        return default if token is None else token

    def _fitted(self, ids: list[int], answer_tokens: int) -> list[int]:
        room = self.max_length - answer_tokens
        if room < 1 or (len(ids) > room and not self._may_cut):
            raise ContextOverflowError(
                f"A prompt of {len(ids):,} tokens and {answer_tokens:,} more for its answer do not fit in "
                f"{self.max_length:,}. To cut off the prompt's start, pass a max_length= above the answer's."
            )
        return ids[-room:]


def _shown(results: Iterator[Result], total: int) -> Iterable[Result]:
    return progress(results, "Evaluating", total=total, unit="request")


def _no_tokens(texts: tuple[str, str]) -> ValueError:
    return ValueError(
        f"Cannot score {texts[1]!r:.60} after {texts[0][-60:]!r}: one of them has no tokens of its own."
    )
