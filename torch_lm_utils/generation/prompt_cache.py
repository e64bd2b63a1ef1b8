"""The states of earlier prompts, for new ones that begin the same way.

A state is reused only as far as that gives the bits which a fresh one would, so that a seeded request has the
same text whatever came before it. Short steps round differently from long ones. So a reply's tokens, which
were decoded, are computed again as a part of the next prompt.
"""

import copy
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from torch_lm_utils.decoder.snapshots import SPACING
from torch_lm_utils.decoder.state import State
from torch_lm_utils.generation.request import Request
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.weights import Weights
from torch_lm_utils.prefixes import common_prefix_length
from torch_lm_utils.sequence.sequence import TokenSequence

# A conversation's next turn may rewrite this many tokens of the opening of the last reply.
_REWRITTEN = 8
# Each new prompt is compared with them all.
_MAX_ENTRIES = 256


@dataclass(eq=False)
class _Entry:
    weights: Weights
    """With the adapter bound."""
    scope: bytes
    ids: Sequence[int]
    state: State
    is_system_prompt: bool = False


class PromptCache:
    """Holds at most `budget` bytes, and drops what was used longest ago.

    It is for generations in sessions of their own that all have the same settings.
    A state is reused only in the `scope` that it was kept in, because reuse shows what its prompt said.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._entries: list[_Entry] = []
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return sum(entry.state.nbytes for entry in self._entries)

    def reuse(self, request: Request, scope: bytes = b"", system_length: int = 0) -> None:
        """Begin a request from the state that covers most of its prompt.

        If that ends before `system_length`, a copy of the state is kept on the way, for other conversations.
        """
        with self._lock:
            state = self._take(request, scope)
        if state:
            request.insert_prompt(state)
        if end := _exact_stop(request, system_length):
            weights, ids = request.sequence.weights, request.prompt.ids[:end]

            def keep_copy(state: State) -> None:
                self._add(_Entry(weights, scope, ids, state.copy(), is_system_prompt=True))

            request.prefill_stop = end, keep_copy

    def keep(self, request: Request, scope: bytes = b"") -> None:
        """Take the state of a request that has ended. Its session must not be used again."""
        sequence, ids, state = request.sequence, request.prompt.ids, request.sequence.cursor.state
        # The last layer takes a prompt's last token once more, in a step of its own.
        count = min(state.position, len(ids) - max(_short_tail(len(ids), sequence), 1))
        if count:
            self._add(_Entry(sequence.weights, scope, ids[:count], state))

    def _take(self, request: Request, scope: bytes) -> State | None:
        sequence, ids = request.sequence, request.prompt.ids
        best, best_rank = None, (0, True)
        for entry in reversed(self._entries):
            if entry.weights is sequence.weights and entry.scope == scope:
                shared = common_prefix_length(ids, entry.ids)
                is_continued = shared >= len(entry.ids) - _REWRITTEN and not entry.is_system_prompt
                rank = _reusable(entry.state, shared, len(ids), sequence), is_continued
                if rank > best_rank:
                    best, best_rank = entry, rank
        if best is None:
            return None
        count, is_continued = best_rank
        self._entries.remove(best)
        state = copy.copy(best.state)
        state.rewind(count)
        if is_continued:
            return state
        self._entries.append(best)  # Its own conversation may still come back.
        return state.copy()

    def _add(self, entry: _Entry) -> None:
        with self._lock:
            if entry.state.nbytes <= self._budget:
                self._entries.append(entry)
            while self.nbytes > self._budget or len(self._entries) > _MAX_ENTRIES:
                del self._entries[0]


def forgets(config: DecoderConfig) -> bool:
    """Whether the model's state cannot always go back to the end of a system prompt."""
    return bool(config.recurrent_layers) or any(block.window for block in config.attention_layers.values())


def _exact_stop(request: Request, system_length: int) -> int:
    """A position just before that at which the prefill can stop with no change to its bits, or 0."""
    sequence, length = request.sequence, len(request.prompt.ids)
    start, few = sequence.cursor.position, sequence.backend.few_tokens
    # Whatever follows the system prompt in another conversation must make a long step too.
    for end in range(system_length - few - 1, start, -1):
        # A recurrent model's prefill also stops for a snapshot, `SPACING` tokens before its end.
        steps = ((end - start) % sequence.settings.token_batch, end - (length - SPACING))
        has_same_tail = _short_tail(length - end, sequence) == _short_tail(length, sequence)
        if has_same_tail and not any(0 < step <= few for step in steps):
            return end
    return 0


def _reusable(state: State, shared: int, length: int, sequence: TokenSequence) -> int:
    """How many of `length` tokens to skip, so that the rest end in a short step just when all would."""
    tail = _short_tail(length, sequence)
    count = state.nearest(min(shared, length - 1))
    while count and _short_tail(length - count, sequence) != tail:
        count = state.nearest(count - 1)
    return count


def _short_tail(count: int, sequence: TokenSequence) -> int:
    """The size of the last step that feeds `count` tokens, if that is a short one, or else 0."""
    if sequence.config.recurrent_layers and min(count, sequence.settings.token_batch) > 2 * SPACING:
        return 0  # It starts at least `SPACING` tokens before the end, where a snapshot is kept.
    tail = count % sequence.settings.token_batch
    return tail if tail <= sequence.backend.few_tokens else 0
