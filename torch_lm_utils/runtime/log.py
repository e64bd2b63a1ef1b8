"""What a sequence has been fed, and the state that follows it.

The log of inputs is the truth, and the state catches up when a result is asked for. So a rollback, an adapter
swap or an interrupted call only edits the log and says how much of the state is still right.
"""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from threading import get_ident
from typing import Any, Self, TypeAlias, TypeVar

import torch
from torch import Tensor

from torch_lm_utils.arguments import count_of
from torch_lm_utils.decoder.backends.base import Segment, StepInputs
from torch_lm_utils.decoder.snapshots import SPACING
from torch_lm_utils.decoder.state import State
from torch_lm_utils.errors import AdapterError, ContextOverflowError
from torch_lm_utils.lora import Adapter
from torch_lm_utils.models.config import DecoderConfig
from torch_lm_utils.models.fields import MAX_LENGTH
from torch_lm_utils.models.rope_scaling import describe_max_length, length_limit
from torch_lm_utils.models.weights import Weights
from torch_lm_utils.runtime.base_model import BaseModel
from torch_lm_utils.runtime.fair_lock import FairLock
from torch_lm_utils.runtime.sampling import Floats

Result = TypeVar("Result")

NO_TOKEN = -1
"""Stands in the log for an embedding that was fed as such."""
TOKEN_BATCH = 512

Earlier: TypeAlias = list[tuple[int, Weights | None]]
"""`(end, weights)`: the tokens before `end` were fed under an earlier adapter, and stay so. The weights are
None if those tokens came from a file, and only their state is left."""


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


class TokenLog:
    """One sequence's `tokens`, the `rows` that replace some of them, its adapter, `hooks` and `state`."""

    def __init__(
        self,
        base: BaseModel,
        adapter: Adapter | None,
        *,
        token_batch: int | None,
        chunks: int,
        max_length: int | None,
        cache_dtype: torch.dtype | None,
        slide: bool,
        keep_first: int = 0,
    ) -> None:
        """An empty log. The arguments are those of `Model.session`."""
        self.base, self.adapter, self.binding, self.slide = base, adapter, base.bind(adapter), bool(slide)
        config, layers = base.weights.config, base.weights.config.num_hidden_layers
        chunks = count_of("chunks", chunks, 1, layers)
        self.chunks = [range(*ends) for ends in pairwise(layers * i // chunks for i in range(chunks + 1))]
        self.token_batch = TOKEN_BATCH if token_batch is None else count_of("token_batch", token_batch, 1)
        self.max_length = config.max_length if max_length is None else count_of("max_length", max_length, 1)
        self.limit, self._limit_text = _token_limit(config, self.max_length, self.slide)
        keep_first = _checked_keep_first(keep_first, self.max_length, self.slide)
        self.state = base.new_state(self.max_length, cache_dtype, self.slide, keep_first)
        self.warns_of_sliding = self.slide and not keep_first

        self.tokens: list[int] = []
        self.rows: dict[int, Tensor] = {}
        self.earlier: Earlier = []
        self.hooks: tuple[Hook, ...] = ()
        self.hooked_from = MAX_LENGTH
        """The first position at which a hook may have changed the state."""
        self.is_in_hook = False
        self.computed = 0
        """The state is right for this many tokens. It may hold more, which are stale."""
        self.ahead: dict[tuple[int, int], Floats] = {}
        """The logits after each guess that the state holds past `computed`, by its position and token."""
        self.primed: dict[Inputs, int] = {}
        """For a prompt that is being fed in slices: how far the state is right with it in the log."""
        self.decoded_from = 0
        """From this position on, the state was computed in steps of at most `exact_tokens`."""
        self.draft: TokenLog | None = None
        """The same sequence in the last draft model, so that the next generation need not feed it again."""
        self.restored: tuple[State, int] | None = None
        """If a file's tokens cannot be computed again: the state that it held, and how far that is right."""
        self.version = 0
        """Moves with every change."""
        self.owner: int | None = None
        """The thread that is using the log."""
        self.round_lock: FairLock | None = None
        """If that thread is running a batch's round, the lock that it will soon release."""

    def check_room(self, start: int, count: int) -> None:
        if start + count > self.limit:
            raise ContextOverflowError(
                f"{count:,} more tokens at position {start:,} would pass {self._limit_text}."
            )

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.version += 1

    def take_ahead(self) -> Floats | None:
        """If a step has guessed the last token, count that as computed, and give the logits after it."""
        logits = self.ahead.get((self.computed, self.tokens[-1]))
        if logits is None or self.computed != len(self.tokens) - 1:
            return None
        self.computed += 1
        return logits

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

    def set_adapter(self, adapter: Adapter | None, keep_cache: bool) -> None:
        """As `Session.set_adapter`."""
        binding, earlier, computed = self.base.bind(adapter), self.earlier, self.computed
        size = binding.weights.vocab_size
        if any(token >= size and i not in self.rows for i, token in enumerate(self.tokens)):
            raise AdapterError("The session holds tokens that only its present adapter has. Reset it first.")
        if binding.weights is self.binding.weights and (keep_cache or not earlier):
            return
        restored = self.restored
        if not keep_cache:
            earlier, computed, restored = [], 0, None
        elif self._earlier_end() < len(self.tokens):
            earlier = [*earlier, (len(self.tokens), self.binding.weights)]
        self.adapter, self.binding, self.earlier, self.computed = adapter, binding, earlier, computed
        self.restored = restored
        self.version += 1

    def follow_adapter(self) -> None:
        """If the adapter's tensors were edited in place, go on as if they had always had these values."""
        if self.binding.is_stale(self.adapter):
            binding = self.base.bind(self.adapter)
            self._spoil(self._earlier_end())
            self.binding = binding
            self.version += 1

    def add_hook(self, hook: Hook) -> None:
        """As `Session.hook`."""
        if self._unrepeatable():
            raise _unrepeatable_error()
        self.base.backend.cut(self.chunks, [hook.layer])
        self._spoil(0)
        self.hooks, self.version = (*self.hooks, hook), self.version + 1

    def remove_hook(self, hook: Hook) -> None:
        if hook in self.hooks:
            self._spoil(self.hooked_from)
            self.hooks, self.version = tuple(own for own in self.hooks if own is not hook), self.version + 1

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.tokens, twin.state, twin.owner = self.tokens.copy(), self.state.copy(), None
        twin.draft = twin.round_lock = None
        return twin

    def rewind_state(self, position: int) -> None:
        """Make the state end at `position` or before. From there, `next_segment` brings it forward."""
        if self.warns_of_sliding and len(self.tokens) > self.max_length:
            self._warn_of_sliding()
        state, start, self.ahead, self.primed = self.state, min(self.computed, position), {}, {}
        if start != state.position:
            start = state.nearest(start)
        if self.restored and start < self._unrepeatable():
            stored, valid = self.restored
            start = stored.nearest(min(valid, position))
            if start < self._unrepeatable():
                raise _unrepeatable_error()
            state = stored.copy()
        self.state, self.computed = state, start
        if start != state.position:
            state.rewind(start)
        if start <= self.hooked_from:
            self.hooked_from = MAX_LENGTH

    def missing(self) -> int:
        """How many tokens the logits after the last one need computed."""
        start = min(self.computed, len(self.tokens) - 1)
        if start != self.state.position:
            start = self.state.nearest(start)
        # Tokens under an earlier adapter take steps of their own.
        return len(self.tokens) - start if start >= self._earlier_end() else MAX_LENGTH

    def next_segment(self, most: int = MAX_LENGTH) -> Segment:
        """The next token batch that the state lacks, or `most` tokens if that is fewer."""
        start, missing, weights = self.computed, len(self.tokens) - self.computed, self.binding.weights
        count = min(missing, self.token_batch, most)
        if missing > 2 * SPACING and self.state.is_recurrent:
            count = min(count, missing - SPACING)  # Leaves a snapshot near the end, where rewinds go.
        for end, earlier in self.earlier[::-1]:
            if start < end and earlier:
                count, weights = min(count, end - start), earlier
        if count < missing:
            self.state.reserve(count, expected=missing)
        if not weights.config.per_layer_inputs:
            return Segment(weights, self.state, count)
        per_layer = self.base.backend.per_layer_inputs(weights, self._input_rows(weights, count))
        return Segment(weights, self.state, count, per_layer)

    def inputs_of(self, segment: Segment) -> StepInputs:
        """That segment's ids or, if rows replace any of them, all its embeddings."""
        start, (weights, _, count, _) = self.computed, segment
        if not self.rows or self.rows.keys().isdisjoint(range(start, start + count)):
            return self.tokens[start : start + count]
        return self._input_rows(weights, count)[:, : weights.config.hidden_size].contiguous()

    def _spoil(self, position: int) -> None:
        """Note that no state is right past `position`."""
        self.computed, self.ahead, self.primed = min(self.computed, position), {}, {}
        if self.restored:
            self.restored = self.restored[0], min(self.restored[1], position)

    def _warn_of_sliding(self) -> None:
        self.warns_of_sliding = False
        warnings.warn(
            f"The session has passed its window of {self.max_length:,} tokens, and drops its first ones. "
            "Most models get much worse without those. Pass keep_first=4, or the system prompt's length.",
            stacklevel=2,
        )

    def _input_rows(self, weights: Weights, count: int) -> Tensor:
        """The next `count` tokens that the state lacks, `[count, input_size]`."""
        places = range(self.computed, self.computed + count)
        rows = self.base.backend.input_rows(
            weights, [0 if i in self.rows else self.tokens[i] for i in places]
        )
        if replaced := [i for i in places if i in self.rows]:
            rows[[i - places.start for i in replaced]] = torch.stack([self.rows[i] for i in replaced])
        return rows

    def _unrepeatable(self) -> int:
        """How many first tokens came from a file without their adapter, and so cannot be computed again."""
        return self.earlier[0][0] if self.earlier and self.earlier[0][1] is None else 0

    def _earlier_end(self) -> int:
        return self.earlier[-1][0] if self.earlier else 0

    def _set(
        self, start: int, ids: Sequence[int], rows: dict[int, Tensor], earlier: Earlier, version: int
    ) -> None:
        self._spoil(start)
        # Python raises KeyboardInterrupt only at calls and loops, so these change together.
        self.tokens[start:], self.rows, self.earlier, self.version = ids, rows, earlier, version


# Neither of these is a context manager, because an interrupt can land in one's `__enter__` or `__exit__`.


def exclusively(logs: Sequence[TokenLog], work: Callable[[], Result]) -> Result:
    """Do `work` with the logs up to date with their adapters. Raises if another thread is using one.

    It waits for a batch's round, which the caller cannot know of.
    """
    thread = get_ident()
    claimed = [log for log in logs if log.owner != thread]
    if len(claimed) < len(logs) and any(log.is_in_hook and log.owner == thread for log in logs):
        raise RuntimeError("A hook cannot use a session whose step it is part of. Use another session.")
    try:
        for log in claimed:
            # Python switches threads only at calls and loops, so two cannot both pass this.
            if log.round_lock:
                return log.round_lock.holding(lambda: exclusively(logs, work))
            if log.owner is not None:
                raise RuntimeError(
                    "Another thread is using this session. Give each thread its own, with fork() or "
                    "model.session(), or take turns with a lock."
                )
            log.owner = thread
            log.follow_adapter()
        return work()
    finally:
        for log in claimed:
            if log.owner == thread:
                log.owner = None


def edited(edits: Sequence[tuple[TokenLog, int, Inputs]], work: Callable[[], Result]) -> Result:
    """`replace` in each log, then do `work`. All is undone if that fails, is interrupted or gives None."""
    before = []
    for log, start, inputs in edits:
        log.check_room(start, len(inputs.ids))
        before.append((start, log.tokens[start:], log.rows, log.earlier, log.version))
    try:
        for log, start, inputs in edits:
            log.replace(start, inputs)
        if (result := work()) is None:
            _undo(edits, before)
        return result
    except BaseException:
        _undo(edits, before)
        raise


def _undo(edits: Sequence[tuple[TokenLog, int, Inputs]], before: Sequence[Any]) -> None:
    for (log, _, _), old in zip(edits, before, strict=True):
        log._set(*old)


def _unrepeatable_error() -> AdapterError:
    return AdapterError(
        "This needs tokens computed again that were fed under an earlier adapter (keep_cache=True), which "
        "the session's file did not hold. set_adapter(session.adapter) uses the present one."
    )


def _checked_keep_first(keep_first: int, max_length: int, slide: bool) -> int:
    count = count_of("keep_first", keep_first)
    if count and not slide:
        raise ValueError("keep_first needs slide=True. Without that, a session forgets nothing.")
    if count >= max_length:
        raise ValueError(f"keep_first is {count:,}, which leaves no room in a max_length of {max_length:,}.")
    return count


def _token_limit(config: DecoderConfig, max_length: int, slide: bool) -> tuple[int, str]:
    """The most tokens that a log can hold, and what to call that limit in the error past it."""
    if max_length > config.max_length:
        raise ValueError(f"max_length is {max_length:,}, which is past {describe_max_length(config)}.")
    if slide and not length_limit(config):
        return MAX_LENGTH, f"{MAX_LENGTH:,}, the last position that float32 holds exactly"
    if slide or max_length == config.max_length:
        return config.max_length, describe_max_length(config)
    return max_length, f"the session's max_length of {max_length:,}"
