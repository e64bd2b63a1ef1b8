"""A log and its cursor, edited together."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torch_lm_utils.decoder.backends.base import Segment, StepInputs
from torch_lm_utils.decoder.snapshots import SPACING
from torch_lm_utils.decoder.state import State
from torch_lm_utils.errors import AdapterError, ContextOverflowError
from torch_lm_utils.lora import Adapter
from torch_lm_utils.models.weights import Weights
from torch_lm_utils.sequence.cursor import Cursor
from torch_lm_utils.sequence.engine import Engine
from torch_lm_utils.sequence.lock import FairLock
from torch_lm_utils.sequence.log import Checkpoint, Hook, Inputs, TokenLog
from torch_lm_utils.sequence.settings import Settings


class Slice(NamedTuple):
    """One sequence's part of a step: the next inputs that its cache lacks, and then any guesses."""

    sequence: "TokenSequence"
    segment: Segment
    inputs: StepInputs
    guesses: Sequence[int]
    is_last: bool
    """Whether it reaches the end of the log."""


class TokenSequence:
    """An edit changes the `log`, and tells the `cursor` how much of the cache is still right.

    Nothing is computed here. stepping.py runs the slices that bring the cursor to the end of the log.
    """

    def __init__(self, engine: Engine, adapter: Adapter | None, settings: Settings) -> None:
        self.engine, self.settings = engine, settings
        self.backend, self.config = engine.backend, engine.weights.config
        self.log = TokenLog(adapter, engine.bind(adapter))
        self.cursor = Cursor(engine.new_state(settings))
        self.lock = FairLock()
        """Held by the user's thread that is calling the session."""
        self._draft: TokenSequence | None = None

    @property
    def weights(self) -> Weights:
        """With the present adapter."""
        return self.log.binding.weights

    @property
    def length(self) -> int:
        return len(self.log.tokens)

    def check_room(self, start: int, count: int) -> None:
        if start + count > self.settings.limit:
            raise ContextOverflowError(
                f"{count:,} more tokens at position {start:,} would pass {self.settings.limit_name}."
            )

    # Edits

    def replace(self, start: int, inputs: Inputs) -> None:
        """Cut the sequence at `start`, and continue it with `inputs`."""
        self.check_room(start, len(inputs.ids))
        self.cursor.invalidate(start)
        self.log.replace(start, inputs)

    def truncate(self, length: int) -> None:
        self.replace(length, Inputs(()))

    def restore(self, checkpoint: Checkpoint) -> None:
        """Undo the edits since `log.checkpoint`."""
        is_same_model = checkpoint.fields["binding"] is self.log.binding
        is_same_model &= checkpoint.fields["hooks"] is self.log.hooks
        self.cursor.invalidate(checkpoint.start if is_same_model else 0)
        self.log.restore(checkpoint)

    def set_adapter(self, adapter: Adapter | None, *, keep_cache: bool) -> None:
        binding = self.engine.bind(adapter)
        if binding.weights is not self.weights or (self.log.spans and not keep_cache):
            self.log.set_adapter(adapter, binding, keep_cache=keep_cache)
            self.cursor.invalidate(self.length if keep_cache else 0)

    def follow_adapter(self) -> None:
        """If the adapter's tensors were edited in place, go on as if they had always had these values.

        This is quick enough for each token, and misses a few kinds of edit. `rebind_adapter` sees all.
        """
        if self.log.binding.is_stale(self.log.adapter):
            self.rebind_adapter()

    def rebind_adapter(self) -> None:
        binding = self.engine.bind(self.log.adapter)
        if binding.weights is not self.weights:
            self.cursor.invalidate(self.log.spans_end)
            self.log.rebind(binding)

    def add_hook(self, hook: Hook) -> None:
        if self.log.stored_end:
            raise _cannot_recompute()
        self.backend.cut(self.settings.chunks, [hook.layer])
        self.cursor.invalidate(0)
        self.log.set_hooks([*self.log.hooks, hook])

    def remove_hook(self, hook: Hook) -> None:
        if hook in self.log.hooks:
            self.cursor.invalidate(self.cursor.hooked_from)
            self.log.set_hooks([other for other in self.log.hooks if other is not hook])

    def keep_first(self, count: int) -> None:
        """Keep this many first tokens in view from now on. If that is a change, all is computed again."""
        if count != self.settings.keep_first:
            settings = dataclasses.replace(self.settings, keep_first=count)
            self.settings, self.cursor = settings, Cursor(self.engine.new_state(settings))

    def adopt(self, state: State) -> None:
        """Go on from a state that was computed elsewhere, and is right for the start of the log."""
        state.bookmark(*self.cursor.state.bookmarks)
        self.cursor = Cursor(state)

    def bookmark(self, *positions: int) -> None:
        """Keep it cheap to come back to one or two positions."""
        self.cursor.state.bookmark(*positions)

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.log, twin.cursor, twin.lock, twin._draft = self.log.copy(), self.cursor.copy(), FairLock(), None
        return twin

    def draft_sequence(self, draft: Engine) -> "TokenSequence":
        """A sequence for a draft model to follow this one in. It is kept from one generation to the next."""
        if self._draft is None or self._draft.engine is not draft:
            config = draft.weights.config
            window = min(self.settings.max_length, config.max_length)
            settings = Settings.checked(
                config,
                token_batch=self.settings.token_batch,
                max_length=window,
                cache_dtype=self.settings.cache_dtype,
                slide=True,
                keep_first=min(self.settings.keep_first, window // 2),
            )
            self._draft = TokenSequence(draft, None, settings)
        return self._draft

    # What the cache lacks

    def uncached(self) -> int:
        """How many tokens must be computed for the logits after the last one."""
        length = len(self.log.tokens)
        return length - self.cursor.reachable(length - 1)

    def rewind(self, position: int) -> None:
        """Make the cache end at `position` or before. From there, `next_slice` brings it forward."""
        log, start = self.log, self.cursor.reachable(position)
        if log.stored and start < log.stored_end:
            start = log.stored.state.nearest(min(log.stored.length, position))
            if start < log.stored_end:
                raise _cannot_recompute()
            state = log.stored.state.copy()
            state.rewind(start)
            self.adopt(state)
        self.cursor.rewind(start)

    def next_slice(self, most: int | None = None, guesses: Sequence[int] = ()) -> Slice:
        """The next tokens that the cache lacks: up to `most`, or else a token batch."""
        log, state, start = self.log, self.cursor.state, self.cursor.position
        weights, uncached = log.binding.weights, len(log.tokens) - start
        count = min(uncached, most or self.settings.token_batch)
        if state.is_recurrent and uncached > 2 * SPACING:
            count = min(count, uncached - SPACING)  # Leaves a snapshot near the end, where rewinds go.
        for span in log.spans:
            if start < span.end and span.weights:
                count, weights = min(count, span.end - start), span.weights
                break
        if count < uncached:
            state.reserve(count, expected=uncached)

        ids = [*log.tokens[start : start + count], *guesses]
        rows = log.rows and {i: log.rows[start + i] for i in range(count) if start + i in log.rows}
        inputs: StepInputs = ids
        per_layer = None
        if rows or self.config.per_layer_inputs:
            embedded = self._embed(weights, ids, rows)
            if self.config.per_layer_inputs:
                per_layer = self.backend.per_layer_inputs(weights, embedded)
            if rows:
                inputs = embedded[:, : self.config.hidden_size].contiguous()
        return Slice(self, Segment(weights, state, len(ids), per_layer), inputs, guesses, count == uncached)

    def _embed(self, weights: Weights, ids: list[int], rows: Mapping[int, Tensor]) -> Tensor:
        """`[len(ids), input_size]`, with `rows` in their places."""
        embedded = self.backend.input_rows(weights, [0 if i in rows else id for i, id in enumerate(ids)])
        if rows:
            embedded[list(rows)] = torch.stack(list(rows.values()))
        return embedded


def _cannot_recompute() -> AdapterError:
    return AdapterError(
        "This needs tokens computed again that were fed under an earlier adapter (keep_cache=True), which "
        "the session's file did not hold. set_adapter(session.adapter) uses the present one."
    )
