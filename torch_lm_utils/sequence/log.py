"""What a sequence has been fed. This is the truth, and the cache catches up when a result is asked for."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from torch import Tensor

from torch_lm_utils.decoder.state import State
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora import Adapter
from torch_lm_utils.models.weights import Weights
from torch_lm_utils.prefixes import common_prefix_length
from torch_lm_utils.sequence.engine import Binding

NO_TOKEN = -1
"""Stands in the log for an embedding that was fed as such."""


@dataclass(frozen=True, eq=False)
class Inputs:
    """Token ids, and the embeddings `[input_size]` that replace some of them, by index."""

    ids: Sequence[int]
    rows: Mapping[int, Tensor] = field(default_factory=dict)

    def after(self, count: int) -> "Inputs":
        return Inputs(self.ids[count:], {i - count: row for i, row in self.rows.items() if i >= count})


@dataclass(frozen=True, eq=False)
class Hook:
    """The arguments of `Session.hook`."""

    layer: int
    function: Callable[[Tensor, Tensor], Tensor | None]


class Span(NamedTuple):
    """Tokens up to position `end` that stay under an earlier adapter, after `keep_cache=True`."""

    end: int
    weights: Weights | None
    """None if they came from a file, which holds no adapter. Only their `StoredState` is left."""


class StoredState(NamedTuple):
    """The state that a file held, and for how many of the log's tokens it is still right."""

    state: State
    length: int


class Checkpoint(NamedTuple):
    """A log as it was: its tokens from `start` on, and its other fields."""

    start: int
    tokens: list[int]
    fields: dict[str, Any]


class TokenLog:
    """All that decides a sequence's results. Only `tokens` is changed in place."""

    def __init__(self, adapter: Adapter | None, binding: Binding) -> None:
        self.tokens: list[int] = []
        self.rows: Mapping[int, Tensor] = {}
        """The embeddings that replace some tokens, by position."""
        self.adapter, self.binding = adapter, binding
        self.spans: Sequence[Span] = ()
        self.stored: StoredState | None = None
        self.hooks: Sequence[Hook] = ()
        self.version = 0
        """Moves whenever a generation that is under way can no longer go on."""

    @property
    def spans_end(self) -> int:
        """The first position that is under the present adapter."""
        return self.spans[-1].end if self.spans else 0

    @property
    def stored_end(self) -> int:
        """How many first tokens came from a file without their adapter, and so cannot be computed again."""
        return self.spans[0].end if self.spans and self.spans[0].weights is None else 0

    def shared_prefix(self, inputs: Inputs, start: int = 0) -> int:
        """The position up to which the log equals `inputs`, if those stand at `start`."""
        end = start + common_prefix_length(inputs.ids, self.tokens[start:])
        with_rows = {start + i for i in inputs.rows} | self.rows.keys()
        for position in sorted(i for i in with_rows if start <= i < end):
            row, logged = inputs.rows.get(position - start), self.rows.get(position)
            if row is None or logged is None or not (row is logged or row.equal(logged)):
                return position
        return end

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.version += 1

    def replace(self, start: int, inputs: Inputs) -> None:
        """Cut the log at `start`, and continue it with `inputs`."""
        if start < len(self.tokens):
            self._cut(start)
        if inputs.rows:
            self.rows = {**self.rows, **{start + i: row for i, row in inputs.rows.items()}}
        self.tokens += inputs.ids
        self.version += 1

    def set_adapter(self, adapter: Adapter | None, binding: Binding, *, keep_cache: bool) -> None:
        size = binding.weights.vocab_size
        if any(token >= size and i not in self.rows for i, token in enumerate(self.tokens)):
            raise AdapterError("The session holds tokens that only its present adapter has. Reset it first.")
        if not keep_cache:
            self.spans, self.stored = (), None
        elif self.spans_end < len(self.tokens):
            self.spans = [*self.spans, Span(len(self.tokens), self.binding.weights)]
        self.adapter, self.binding = adapter, binding
        self.version += 1

    def rebind(self, binding: Binding) -> None:
        """Take the present adapter's new values."""
        self._limit_stored(self.spans_end)
        self.binding = binding

    def set_hooks(self, hooks: Sequence[Hook]) -> None:
        self.hooks = hooks
        self.version += 1

    def set_stored(self, state: State, end: int) -> None:
        """Note that the tokens before `end` can be had only from this state."""
        self.spans, self.stored = [Span(end, None)], StoredState(state, state.position)

    def checkpoint(self, start: int) -> Checkpoint:
        """For undoing any edits that leave the tokens before `start` alone."""
        return Checkpoint(start, self.tokens[start:], vars(self).copy())

    def restore(self, checkpoint: Checkpoint) -> None:
        self.tokens[checkpoint.start :] = checkpoint.tokens
        vars(self).update(checkpoint.fields)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.tokens = self.tokens.copy()
        return twin

    def _cut(self, length: int) -> None:
        del self.tokens[length:]
        self.rows = {i: row for i, row in self.rows.items() if i < length}
        starts = [0, *(span.end for span in self.spans)]
        reached = [span for span, start in zip(self.spans, starts, strict=False) if start < length]
        self.spans = [Span(min(span.end, length), span.weights) for span in reached]
        self._limit_stored(length)

    def _limit_stored(self, length: int) -> None:
        if self.stored and self.stored.length > length:
            self.stored = StoredState(self.stored.state, length)
