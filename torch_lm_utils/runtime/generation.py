"""Text as it is generated."""

import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import Any

from torch_lm_utils.runtime.batch import as_array, next_logits
from torch_lm_utils.runtime.continuation import Continuation, StopReason
from torch_lm_utils.runtime.drafts.step import drafted_logits
from torch_lm_utils.runtime.log import edited, exclusively
from torch_lm_utils.runtime.sampling import Floats


class Generation:
    """A continuation that is computed as it is read. Iterate for pieces of text.

    Nothing happens until it is read. Between pieces, its session holds the prompt and exactly the text so
    far. Reading raises RuntimeError if the session has changed meanwhile, or another thread is using it.
    """

    def __init__(self, continuation: Continuation) -> None:
        self.stats = continuation.stats
        self._own = continuation
        self._batch: Sequence[Continuation] = (continuation,)
        self._read = 0

    @property
    def text(self) -> str:
        """All the new text. This runs the generation to its end, as do `token_ids` and `stop_reason`."""
        _ = self._own.assets.tokenizer, self.stop_reason
        return self._own.text

    @property
    def token_ids(self) -> list[int]:
        """The new tokens, without the end-of-text token or a stop string."""
        _ = self.stop_reason
        return self._own.ids.copy()

    @property
    def stop_reason(self) -> StopReason:
        """`"eos"`, `"stop"` for a stop string, `"length"` for `max_new_tokens`, or `"context"` if full."""
        while self._own.reason is None:
            self._advance(to_end=True)
        return self._own.reason

    def __iter__(self) -> Iterator[str]:
        _ = self._own.assets.tokenizer
        return self

    def __next__(self) -> str:
        if self._own.reason is None:
            self._advance(to_end=False)
        if self._read == len(self._own.pieces):
            raise StopIteration
        self._read += 1
        return self._own.pieces[self._read - 1]

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"<Generation of {len(self._own.ids)} tokens, {self._own.reason or 'unfinished'}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.text if self._own.tokenizer else str(self.token_ids))

    def _advance(self, *, to_end: bool) -> None:
        running = [each for each in self._batch if each.reason is None]
        exclusively([each.log for each in running], partial(self._run, running, to_end))

    def _run(self, running: list[Continuation], to_end: bool) -> None:
        """Step the whole batch until this generation ends or, unless `to_end`, has a piece to read."""
        for each in running:
            if each.version != each.log.version:
                raise RuntimeError("The session has changed since this generation began, so it cannot go on.")
        try:
            while self._own.reason is None and (to_end or self._read == len(self._own.pieces)):
                _step(running)
        except BaseException:
            for each in running:
                # A first step that failed has been undone, version and all.
                if each.prompt is None or each.version != each.log.version:
                    each.resume()
            raise


def join_batch(generations: Sequence[Generation]) -> None:
    """From now on, a step of any of these is a step of all."""
    batch = tuple(generation._own for generation in generations)
    most = len(batch[0].log.base.step_costs)
    if len(batch) > most and any(each.draft and each.draft.model for each in batch):
        warnings.warn(
            f"a batch of {len(batch)} has no room for guesses, so the draft model is used only once "
            f"{most} or fewer are left",
            stacklevel=3,
        )
    for generation in generations:
        generation._batch = batch


def _step(running: list[Continuation]) -> None:
    """One new token for each continuation, from at most one pass over the weights. Those that end leave.

    This has loops where comprehensions would do, because those are calls, and it runs from cold caches.
    """
    started = perf_counter()
    prompts = []
    for each in running:
        if each.prompt:
            prompts.append((each.log, *each.prompt))
    tokens = edited(prompts, partial(_choose, running)) if prompts else _choose(running)
    seconds = perf_counter() - started
    for each in running.copy():
        each.stats.count_step(seconds, first=bool(prompts))
        if each.prompt:
            each.resume()
        if each.reason is None:
            each.accept(tokens[each])
        if each.reason:
            each.log.ahead = {}
            running.remove(each)


def _choose(running: Sequence[Continuation]) -> dict[Continuation, int]:
    waiting, tokens = [], {}
    for each in running:
        if (logits := each.log.take_ahead()) is None:
            waiting.append(each)
        else:
            each.stats.kept_guesses += 1
            tokens[each] = each.choose(logits)
    if waiting:
        rows = _logits(waiting, may_guess=not tokens)
        for row, each in enumerate(waiting):
            tokens[each] = each.choose(rows[row])
    return tokens


def _logits(waiting: Sequence[Continuation], *, may_guess: bool) -> Sequence[Floats] | Floats:
    """The logits after each one's log. The pass takes guesses too, if all have a draft and there is room."""
    logs, drafts = [], []
    for each in waiting:
        logs.append(each.log)
        if each.draft and not each.prompt:
            drafts.append(each.draft)
    if not (may_guess and len(drafts) == len(logs) and len(logs) in logs[0].base.step_costs):
        return as_array(next_logits(logs))
    rows = drafted_logits(drafts)
    for each in waiting:
        each.stats.guesses += len(each.log.ahead)
    return rows
