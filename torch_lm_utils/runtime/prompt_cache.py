"""The states of earlier prompts, for new ones that begin the same way.

A state is reused only as far as that gives the bits which a fresh one would, so that a seeded request has the
same text whatever came before it. Short steps round differently from long ones. So a reply's tokens, which
were decoded, are computed again as a part of the next prompt.
"""

import copy
from dataclasses import dataclass

import numpy as np

from torch_lm_utils.decoder.state import State
from torch_lm_utils.models.weights import Weights
from torch_lm_utils.runtime.continuation import Continuation
from torch_lm_utils.runtime.log import Inputs, TokenLog
from torch_lm_utils.runtime.sampling import Ids

# A conversation's next turn may rewrite this many tokens of the opening of the last reply.
_REWRITTEN = 8
# Each new prompt is compared with them all.
_MAX_ENTRIES = 256


@dataclass(eq=False)
class _Entry:
    weights: Weights
    """With the adapter bound."""
    scope: bytes
    ids: Ids
    state: State

    def shared(self, ids: Ids) -> int:
        count = min(len(ids), len(self.ids))
        return int(np.append(ids[:count] == self.ids[:count], False).argmin())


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

    def lend(self, own: Continuation, prompt: Inputs, scope: bytes = b"") -> None:
        """Before the first step of `own`, give it the state that covers most of its `prompt`."""
        log, ids = own.log, np.array(prompt.ids)
        same = [entry for entry in self._entries[::-1] if entry.weights is log.binding.weights]
        counts = {entry: _reusable(entry, ids, log) for entry in same if entry.scope == scope}
        if not any(counts.values()):
            return
        entry = max(counts, key=lambda entry: (counts[entry], _is_continued(entry, ids)))
        self._entries.remove(entry)
        state = copy.copy(entry.state)
        state.rewind(counts[entry])
        if not _is_continued(entry, ids):  # Its own conversation may still come back.
            state = state.copy()
            self._entries.append(entry)
        state.bookmarks = log.state.bookmarks
        log.state, log.primed, log.decoded_from = state, {prompt: state.position}, state.position
        own.stats.prompt_tokens -= state.position

    def keep(self, own: Continuation, prompt: Inputs, scope: bytes = b"") -> None:
        """Take the state of `own`, which has ended. Its session must not be used again."""
        log, length = own.log, len(prompt.ids)
        # The last layer takes a prompt's last token once more, in a step of its own.
        count = min(log.state.position, length - max(_short_tail(length, log), 1))
        if count and log.state.nbytes <= self._budget:
            self._entries.append(_Entry(log.binding.weights, scope, np.array(prompt.ids[:count]), log.state))
        while self.nbytes > self._budget or len(self._entries) > _MAX_ENTRIES:
            del self._entries[0]


def _is_continued(entry: _Entry, ids: Ids) -> bool:
    return entry.shared(ids) >= len(entry.ids) - _REWRITTEN


def _reusable(entry: _Entry, ids: Ids, log: TokenLog) -> int:
    """How many tokens can be skipped, if the rest must end in a short step just when the whole would."""
    tail = _short_tail(len(ids), log)
    count = entry.state.nearest(min(entry.shared(ids), len(ids) - 1))
    while count and _short_tail(len(ids) - count, log) != tail:
        count = entry.state.nearest(count - 1)
    return count


def _short_tail(count: int, log: TokenLog) -> int:
    """The size of the last step that feeds `count` tokens, if that is a short one, or else 0."""
    tail = count % log.token_batch
    return tail if tail <= log.base.backend.few_tokens else 0
