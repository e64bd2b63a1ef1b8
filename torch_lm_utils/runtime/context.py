"""What a sequence has been fed, and the chunks of layers that cache it.

The log of inputs is the truth, and the caches follow it when a result is asked for. So a rollback, an
adapter swap or an interrupted call only edits the log and says how much of the caches is still right.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeVar

import torch
from torch import Tensor

from torch_lm_utils.decoder.cache import KVCache
from torch_lm_utils.decoder.engine import Engine, Segment
from torch_lm_utils.errors import AdapterError, ContextOverflowError

Result = TypeVar("Result")

NO_TOKEN = -1
"""Stands in the log for an embedding that was fed as such."""


@dataclass(frozen=True)
class Inputs:
    """Token ids, and the embeddings `[hidden]` that replace some of them, by index."""

    ids: Sequence[int]
    rows: Mapping[int, Tensor] = field(default_factory=dict)

    def after(self, count: int) -> "Inputs":
        return Inputs(self.ids[count:], {i - count: row for i, row in self.rows.items() if i >= count})


class Context:
    """The log, as `tokens` and the `rows` that replace some of them, and a cache for each chunk."""

    def __init__(self, engine: Engine, caches: list[KVCache], token_batch: int, limit: int, why: str) -> None:
        """`why` names the `limit` on the number of tokens, for the error past it."""
        self.caches, self.token_batch, self.limit, self._why = caches, token_batch, limit, why
        self.tokens: list[int] = []
        self.rows: dict[int, Tensor] = {}
        self.cached = 0
        """The caches are right for this many tokens. They may hold more, which are stale."""
        self.version = 0
        """Moves with every change."""
        self.engine = engine
        self.earlier: list[tuple[int, Engine | None]] = []
        """`(end, engine)`: the tokens before `end` were fed under an earlier adapter, and stay so.

        The engine is None if those tokens came from a file, and only their cache is left.
        """

    def check_room(self, start: int, count: int) -> None:
        if start + count > self.limit:
            raise ContextOverflowError(f"{count:,} more tokens at position {start:,} would pass {self._why}.")

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.version += 1

    def replace(self, start: int, inputs: Inputs) -> None:
        """Cut the log at `start`, and continue it with `inputs`."""
        rows, earlier = self.rows, self.earlier
        if rows or inputs.rows:
            kept = {i: row for i, row in rows.items() if i < start}
            rows = kept | {start + i: row for i, row in inputs.rows.items()}
        if earlier:
            begins = [0, *(end for end, _ in earlier)]
            earlier = [(min(end, start), old) for i, (end, old) in enumerate(earlier) if begins[i] < start]
        self._set(start, inputs.ids, rows, earlier, self.version + 1)

    def shared_prefix(self, inputs: Inputs) -> int:
        """How many inputs from the start are the same as the log's."""
        for i, (token, logged) in enumerate(zip(inputs.ids, self.tokens, strict=False)):
            row, logged_row = inputs.rows.get(i), self.rows.get(i)
            same_row = row is logged_row or (
                row is not None and logged_row is not None and row.equal(logged_row)
            )
            if token != logged or not same_row:
                return i
        return min(len(inputs.ids), len(self.tokens))

    def set_engine(self, engine: Engine, keep_cache: bool) -> None:
        changed, fixed = engine is not self.engine, self.earlier[-1][0] if self.earlier else 0
        if not changed and (keep_cache or not fixed):
            return
        if keep_cache and fixed < len(self.tokens):
            self.earlier = [*self.earlier, (len(self.tokens), self.engine)]
        elif not keep_cache:
            self.cached, self.earlier = 0, []
        self.engine = engine
        self.version += 1

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.tokens, twin.caches = self.tokens.copy(), [cache.clone() for cache in self.caches]
        return twin

    def outputs(self, start: int, *, trace: bool = False) -> Iterator[Tensor]:
        """The last layer's output `[n, hidden]` for the tokens from `start`, a step at a time.

        With `trace`, every layer's: `[layers, n, hidden]`.
        """
        self._rewind(start)
        while self.cached < len(self.tokens):
            skipped = max(0, start - self.cached)
            output = _step([self], trace=trace)
            if self.cached > start:
                yield output[..., skipped:, :]

    def head(self, hidden: Tensor) -> Tensor:
        return self.engine.head([self.engine], [len(hidden)], hidden)

    def settle(self) -> None:
        """Bring the caches level with the log."""
        for _ in self.outputs(len(self.tokens)):
            pass

    def _set(
        self,
        start: int,
        ids: Sequence[int],
        rows: dict[int, Tensor],
        earlier: list[tuple[int, Engine | None]],
        version: int,
    ) -> None:
        self.cached = min(self.cached, start)
        # Python raises KeyboardInterrupt only at calls and loops, so these change together.
        self.tokens[start:], self.rows, self.earlier, self.version = ids, rows, earlier, version

    def _is_one_behind(self) -> bool:
        """Whether the caches lack just the last input, and that is a token for the present adapter."""
        cached = self.cached
        for cache in self.caches:
            if cache.end != cached:
                return False
        is_plain = cached not in self.rows and not (self.earlier and cached < self.earlier[-1][0])
        return is_plain and cached + 1 == len(self.tokens)

    def _rewind(self, position: int) -> None:
        """Make the caches end at `position` or before, and give them room for the rest of the log."""
        cached = min(self.cached, position)
        if any(not 0 <= cache.end - cached <= cache.undoable for cache in self.caches):
            cached = 0
        if self.earlier and self.earlier[0][1] is None and cached < self.earlier[0][0]:
            raise AdapterError(
                "This needs tokens computed again that were fed under an earlier adapter (keep_cache=True), "
                "which the session's file did not hold. set_adapter(session.adapter) uses the present one."
            )
        self.cached = cached
        for cache in self.caches:
            cache.rollback(cache.end - self.cached)
            cache.reserve(min(len(self.tokens) - self.cached, cache.length))

    def _next_inputs(self) -> tuple[Engine, Tensor]:
        start, stop, engine = self.cached, min(self.cached + self.token_batch, len(self.tokens)), self.engine
        for end, earlier in reversed(self.earlier):
            if start < end and earlier:
                stop, engine = min(stop, end), earlier
        ids = self.tokens[start:stop]
        replaced = [i for i in range(start, stop) if i in self.rows] if self.rows else []
        for i in replaced:
            ids[i - start] = 0
        hidden = engine.embed(ids)
        if replaced:
            hidden[[i - start for i in replaced]] = torch.stack([self.rows[i] for i in replaced])
        return engine, hidden


def edited(edits: Sequence[tuple[Context, int, Inputs]], work: Callable[[], Result]) -> Result:
    """`replace` in each context, then `work`. All is undone if that fails or is interrupted.

    This is no context manager, because an interrupt can land in one's `__enter__` or `__exit__`.
    """
    before = []
    for context, start, inputs in edits:
        context.check_room(start, len(inputs.ids))
        before.append((start, context.tokens[start:], context.rows, context.earlier, context.version))
    try:
        for context, start, inputs in edits:
            context.replace(start, inputs)
        return work()
    except BaseException:
        for (context, _, _), state in zip(edits, before, strict=True):
            context._set(*state)
        raise


def next_logits(contexts: Sequence[Context]) -> Tensor:
    """The logits `[len(contexts), vocab]` after each context's last token, in one pass where possible."""
    if len(contexts) == 1 and (context := contexts[0])._is_one_behind():
        logits = context.engine.decode(context.tokens[-1], context.caches)
        context.cached += 1
        return logits
    for context in contexts:
        context._rewind(len(context.tokens) - 1)
    last: dict[Context, tuple[Tensor, int]] = {}
    while waiting := [context for context in contexts if context.cached < len(context.tokens)]:
        batch = [context for context in waiting if len(context.caches) == len(waiting[0].caches)]
        hidden = _step(batch, last_only=True)
        last |= {context: (hidden, row) for row, context in enumerate(batch)}
    if len(batch) < len(contexts):
        hidden = torch.stack([outputs[row] for outputs, row in map(last.__getitem__, contexts)])
    return contexts[0].engine.head([context.engine for context in contexts], [1] * len(contexts), hidden)


def _step(contexts: Sequence[Context], *, trace: bool = False, last_only: bool = False) -> Tensor:
    """Run each context's next token batch through all chunks. The options are `Engine.advance`'s."""
    engines, inputs = zip(*[context._next_inputs() for context in contexts], strict=True)
    counts = [rows.shape[0] for rows in inputs]
    hidden = inputs[0] if len(inputs) == 1 else torch.cat(inputs)
    layers = hidden.new_empty(engines[0].config.num_hidden_layers, *hidden.shape) if trace else None
    for caches in zip(*[context.caches for context in contexts], strict=True):
        own = None if layers is None else layers[caches[0].layers.start : caches[0].layers.stop]
        is_last = caches[0] is contexts[0].caches[-1]
        hidden = engines[0].advance(
            list(map(Segment, engines, caches, counts)), hidden, own, last_only=last_only and is_last
        )
    for context, count in zip(contexts, counts, strict=True):
        context.cached += count
    return hidden if layers is None else layers
