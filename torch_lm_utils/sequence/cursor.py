"""How much of a sequence its cache holds."""

import copy
from collections.abc import Sequence
from typing import Self

from torch_lm_utils.decoder.state import State
from torch_lm_utils.models.config.fields import MAX_LENGTH
from torch_lm_utils.sampling.processors import Floats


class Cursor:
    """A `state`, and the one record of what it holds.

    It is right for the first `position` tokens of its log. Past those it may hold a draft's guesses, or
    entries that are stale. Lowering `position` is always safe.
    """

    def __init__(self, state: State) -> None:
        self.state, self.position = state, state.position
        self.exact_from = state.position
        """From this position on, the state was computed in slices of at most `Backend.exact_tokens`."""
        self.hooked_from = MAX_LENGTH
        """The first position at which a hook may have changed the state."""
        self._guesses: dict[tuple[int, int], Floats] = {}
        """The logits after each guess, by its position and token."""

    def invalidate(self, position: int) -> None:
        """Note that the state is not right past `position`."""
        self._guesses = {}
        self.position = min(self.position, position)

    def reachable(self, position: int) -> int:
        """The last position up to this one from which the state can go on."""
        position = min(self.position, position)
        return position if position == self.state.position else self.state.nearest(position)

    def rewind(self, position: int) -> None:
        """Make the state end at `position`, which is `reachable`."""
        self.invalidate(position)
        if position != self.state.position:
            self.state.rewind(position)
        if position <= self.hooked_from:
            self.hooked_from = MAX_LENGTH

    def advance(self, guesses: int, *, is_exact: bool) -> None:
        """Take in the step that the state has just taken, whose last tokens were this many `guesses`."""
        self.exact_from = min(self.exact_from, self.position) if is_exact else self.state.position
        self.position = self.state.position - guesses

    def mark_hooked(self) -> None:
        """Note that a hook has changed the step that is under way."""
        self.hooked_from = min(self.hooked_from, self.position)

    def keep_guesses(self, tokens: Sequence[int], logits: Sequence[Floats] | Floats) -> None:
        self._guesses = dict(zip(enumerate(tokens, self.position), logits, strict=True))

    def accept_guess(self, position: int, token: int) -> Floats | None:
        """If the state's next entry is a guess of this token, move past it, and give the logits after it."""
        logits = self._guesses.get((position, token)) if position == self.position else None
        if logits is not None:
            self.position += 1
        return logits

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.state, twin._guesses = self.state.copy(), {}
        return twin
