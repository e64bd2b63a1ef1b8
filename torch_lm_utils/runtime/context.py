"""What a sequence has been fed, and the chunks of layers that cache it.

The log of inputs is the truth, and the caches follow it when a result is asked for. So a rollback, an adapter
swap or an interrupted call only edits the log and says how much of the caches is still right.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from torch_lm_utils.decoder.cache import KVCache
from torch_lm_utils.decoder.engine import Engine, Segment
from torch_lm_utils.errors import ContextOverflowError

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
        self._earlier: list[tuple[int, Engine]] = []
        """`(end, engine)`: the tokens before `end` were fed under an earlier adapter, and stay so."""

    def check_room(self, start: int, count: int) -> None:
        if start + count > self.limit:
            raise ContextOverflowError(f"{count:,} more tokens at position {start:,} would pass {self._why}.")

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.version += 1

    def replace(self, start: int, inputs: Inputs) -> None:
        """Cut the log at `start`, and continue it with `inputs`."""
        self.cached = min(self.cached, start)
        self.version += 1
        self._earlier = [(min(end, start), engine) for end, engine in self._earlier]
        if self.rows or inputs.rows:
            kept = {i: row for i, row in self.rows.items() if i < start}
            self.rows = kept | {start + i: row for i, row in inputs.rows.items()}
        self.tokens[start:] = inputs.ids

    @contextmanager
    def replacing(self, start: int, inputs: Inputs) -> Iterator[None]:
        """`replace`, undone if the block fails or is interrupted."""
        self.check_room(start, len(inputs.ids))
        before = Inputs(self.tokens, self.rows).after(start), self._earlier, self.version
        try:
            self.replace(start, inputs)
            yield
        except BaseException:
            self.replace(start, before[0])
            _, self._earlier, self.version = before
            raise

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
        if keep_cache:
            ends = {end for end, _ in self._earlier} | {0}
            if len(self.tokens) not in ends:
                self._earlier = [*self._earlier, (len(self.tokens), self.engine)]
        elif engine is not self.engine or self._earlier:
            self.cached, self._earlier = 0, []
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
            output, _ = _step([self], trace)
            if self.cached > start:
                yield output[..., skipped:, :]

    def head(self, hidden: Tensor) -> Tensor:
        return self.engine.head([self.engine], [len(hidden)], hidden)

    def settle(self) -> None:
        """Bring the caches level with the log."""
        for _ in self.outputs(len(self.tokens)):
            pass

    def _rewind(self, position: int) -> None:
        """Make the caches end at `position` or before, and give them room for the rest of the log."""
        self.cached = min(self.cached, position)
        if any(not 0 <= cache.end - self.cached <= cache.undoable for cache in self.caches):
            self.cached = 0
        for cache in self.caches:
            cache.rollback(cache.end - self.cached)
            cache.reserve(min(len(self.tokens) - self.cached, cache.length))

    def _next_inputs(self) -> tuple[Engine, Tensor]:
        start, stop, engine = self.cached, min(self.cached + self.token_batch, len(self.tokens)), self.engine
        for end, earlier in reversed(self._earlier):
            if start < end:
                stop, engine = min(stop, end), earlier
        ids = self.tokens[start:stop]
        replaced = [i for i in range(start, stop) if i in self.rows] if self.rows else []
        for i in replaced:
            ids[i - start] = 0
        hidden = engine.embed(ids)
        if replaced:
            hidden[[i - start for i in replaced]] = torch.stack([self.rows[i] for i in replaced])
        return engine, hidden


def next_logits(contexts: Sequence[Context]) -> Tensor:
    """The logits `[len(contexts), vocab]` after each context's last token, in one pass where possible."""
    last: dict[Context, Tensor] = {}
    for context in contexts:
        context._rewind(len(context.tokens) - 1)
    while waiting := [context for context in contexts if context not in last]:
        batch = [context for context in waiting if len(context.caches) == len(waiting[0].caches)]
        hidden, counts = _step(batch, False)
        for context, end in zip(batch, accumulate(counts), strict=True):
            if context.cached == len(context.tokens):
                last[context] = hidden if len(hidden) == 1 else hidden[end - 1 : end]
    hidden = last[contexts[0]] if len(contexts) == 1 else torch.cat([last[context] for context in contexts])
    return contexts[0].engine.head([context.engine for context in contexts], [1] * len(contexts), hidden)


def _step(contexts: Sequence[Context], trace: bool) -> tuple[Tensor, list[int]]:
    """Run each context's next token batch through all chunks. Gives the output, and each one's row count."""
    engines, inputs = zip(*[context._next_inputs() for context in contexts], strict=True)
    counts = [rows.shape[0] for rows in inputs]
    hidden = inputs[0] if len(inputs) == 1 else torch.cat(inputs)
    layers = hidden.new_empty(engines[0].config.num_hidden_layers, *hidden.shape) if trace else None
    for caches in zip(*[context.caches for context in contexts], strict=True):
        own = None if layers is None else layers[caches[0].layers.start : caches[0].layers.stop]
        hidden = engines[0].advance(list(map(Segment, engines, caches, counts)), hidden, own)
    for context, count in zip(contexts, counts, strict=True):
        context.cached += count
    return hidden if layers is None else layers, counts
