"""Which guesses a decode step checks: as many as are likely to pay. Times are in one-token steps."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

from torch_lm_utils.decoder.snapshots import SPACING
from torch_lm_utils.errors import Error
from torch_lm_utils.generation.drafts.hit_rate import HitRate
from torch_lm_utils.generation.drafts.lookup import Lookup
from torch_lm_utils.generation.drafts.model import DraftModel
from torch_lm_utils.generation.options import ResolvedOptions
from torch_lm_utils.sequence.engine import Engine
from torch_lm_utils.sequence.sequence import TokenSequence

# What each further token adds to the time of a step. With experts, it also brings more weights to read.
_TOKEN_COST, _EXPERTS_TOKEN_COST = 0.15, 0.4
# A lookup with this hit rate leaves a draft model too little to add.
_TRUSTED = 0.55
# How far a draft model's hit rate fades in each step.
_FADING = 1 / 1024


class _Guess(NamedTuple):
    """One that the text has yet to decide, and the hit rate that it will count towards."""

    position: int
    token: int
    hit_rate: HitRate


class Draft:
    """Guesses what follows a sequence: by lookup, and with a `model`, if there is one, where that is unsure.

    Nothing here can change the text, so an interrupt needs no repair.
    """

    def __init__(self, sequence: TokenSequence, options: ResolvedOptions) -> None:
        self.sequence, self._end = sequence, options.end
        self.guesses: list[int] = []
        self._lookup = Lookup(sequence.weights.vocab_size, sequence.settings.max_length)
        self.model: DraftModel | None = None
        if isinstance(options.draft, Engine):
            self.model = DraftModel(options.draft, sequence, options.sampler)
        self._undecided: list[_Guess] = []
        self._start = 0
        """The position of the first guess."""

    @property
    def saving_per_guess(self) -> float:
        """The time that a right guess's token would otherwise take.

        With a draft model that is under 1, as a step and one guess give `1 + hit_rate` tokens.
        """
        model = self.model
        return min((1 + model.cost) / (1 + model.hit_rate.value), 1) if model else 1

    def restart(self) -> int:
        """Learn from the guesses that the text has decided, and drop all. Gives the room for new ones."""
        log, state, start = self.sequence.log, self.sequence.cursor.state, self._start
        tokens, length = log.tokens, len(log.tokens)
        for position, token, hit_rate in self._undecided:
            if position < length and tokens[start:position] == self.guesses[: position - start]:
                hit_rate.add(tokens[position] == token)
        self._undecided, self.guesses, self._start = [], [], length
        if self.model:
            self.model.hit_rate.fade(_FADING)

        if log.hooks:  # They would see tokens that are never kept, and their rounding may depend on the step.
            return 0
        end = self._end - 1  # Nothing needs the logits after the generation's last token.
        if state.is_recurrent:
            # A step must end wherever one-token steps would keep a snapshot. A later rollback replays from
            # there, and its rounding depends on where it starts.
            due = [position + SPACING for position in state.snapshots.slots]
            end = min([end, *(position for position in due if position >= length)])
        return end - length

    def extend(self, saving: float, cost: float) -> float:
        """Add a guess if there is one, and give its chance, or else 0.

        `saving` is the time that it saves if it is right, and `cost` what it adds to the step.
        """
        position, model = self._start + len(self.guesses), self.model
        guess = self._lookup.guess(self.sequence.log.tokens, self.guesses)
        if guess:
            self._undecided.append(_Guess(position, *guess))
        is_trusted = guess and guess[1].value >= _TRUSTED
        if model and not is_trusted and saving * model.hit_rate.value > cost + model.cost:
            try:
                guess = model.guess(self.guesses)
                self._undecided += [_Guess(position, *guess), _Guess(position, guess[0], model.hit_rate)]
            except Error as error:
                self.model = None
                warnings.warn(
                    f"the draft model failed, so the text goes on without it: {error}", stacklevel=2
                )
        if not guess:
            return 0
        self.guesses.append(guess[0])
        return guess[1].value


def make_guesses(batch: Sequence[Draft | None]) -> list[list[int]]:
    """The guesses of each draft for their shared step, or no lists at all.

    The sequences of a batch keep level, so a guess saves a step only if all get that far.
    """
    drafts = [draft for draft in batch if draft]
    if len(drafts) < len(batch) or len(drafts) > drafts[0].sequence.backend.exact_tokens:
        return []
    first, size = drafts[0].sequence, len(drafts)
    room = first.backend.exact_tokens // size - max([draft.sequence.uncached() for draft in drafts])
    room = min(room, *[draft.restart() for draft in drafts])
    token_cost = _EXPERTS_TOKEN_COST if first.config.experts else _TOKEN_COST
    cost, saving = token_cost / (1 + token_cost * (size - 1)), drafts[0].saving_per_guess / size
    if first.cursor.state.is_recurrent:
        cost *= 1.5  # After a wrong guess, those layers take the step's other tokens again in the next.

    chance = 1.0  # That all guesses so far are right.
    for count in range(room):
        for draft in drafts:
            chance *= draft.extend(chance * saving, cost)
            if chance * saving <= cost:
                return [draft.guesses[:count] for draft in drafts] if count else []
    return [draft.guesses for draft in drafts] if room > 0 else []
