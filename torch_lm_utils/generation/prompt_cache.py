"""The states of earlier prompts, for new ones that begin the same way.

A state is reused only as far as that gives the bits which a fresh one would, so that a seeded request has the
same text whatever came before it. Short steps round differently from long ones. So a reply's tokens, which
were decoded, are computed again as a part of the next prompt.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

from torch_lm_utils.decoder.state import State
from torch_lm_utils.generation.request import Request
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


class PromptCache:
    """Holds at most `budget` bytes, and drops what was used longest ago.

    It is for one thread, and for generations in sessions of their own that all have the same settings.
    A state is reused only in the `scope` that it was kept in, because reuse shows what its prompt said.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._entries: list[_Entry] = []

    @property
    def nbytes(self) -> int:
        return sum(entry.state.nbytes for entry in self._entries)

    def reuse(self, request: Request, scope: bytes = b"") -> None:
        """Begin a request from the state that covers most of its prompt."""
        sequence, ids = request.sequence, request.prompt.ids
        best, best_rank = None, (0, True)
        for entry in reversed(self._entries):
            if entry.weights is sequence.weights and entry.scope == scope:
                shared = common_prefix_length(ids, entry.ids)
                is_continued = shared >= len(entry.ids) - _REWRITTEN
                rank = _reusable(entry.state, shared, len(ids), sequence), is_continued
                if rank > best_rank:
                    best, best_rank = entry, rank
        if best is None:
            return
        count, is_continued = best_rank
        self._entries.remove(best)
        state = copy.copy(best.state)
        state.rewind(count)
        if not is_continued:  # Its own conversation may still come back.
            state = state.copy()
            self._entries.append(best)
        request.insert_prompt(state)

    def keep(self, request: Request, scope: bytes = b"") -> None:
        """Take the state of a request that has ended. Its session must not be used again."""
        sequence, ids, state = request.sequence, request.prompt.ids, request.sequence.cursor.state
        # The last layer takes a prompt's last token once more, in a step of its own.
        count = min(state.position, len(ids) - max(_short_tail(len(ids), sequence), 1))
        if count and state.nbytes <= self._budget:
            self._entries.append(_Entry(sequence.weights, scope, ids[:count], state))
        while self.nbytes > self._budget or len(self._entries) > _MAX_ENTRIES:
            del self._entries[0]


def _reusable(state: State, shared: int, length: int, sequence: TokenSequence) -> int:
    """How many of `length` tokens to skip, so that the rest end in a short step just when all would."""
    tail = _short_tail(length, sequence)
    count = state.nearest(min(shared, length - 1))
    while count and _short_tail(length - count, sequence) != tail:
        count = state.nearest(count - 1)
    return count


def _short_tail(count: int, sequence: TokenSequence) -> int:
    """The size of the last step that feeds `count` tokens, if that is a short one, or else 0."""
    tail = count % sequence.settings.token_batch
    return tail if tail <= sequence.backend.few_tokens else 0
