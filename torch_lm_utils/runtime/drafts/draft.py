"""One generation's guesses: where each comes from, and what became of it."""

import warnings
from typing import NamedTuple

from torch_lm_utils.decoder.snapshots import SPACING
from torch_lm_utils.errors import Error
from torch_lm_utils.runtime.base_model import BaseModel
from torch_lm_utils.runtime.drafts.estimates import Estimate, Step
from torch_lm_utils.runtime.drafts.lookup import Lookup
from torch_lm_utils.runtime.drafts.model import DraftModel
from torch_lm_utils.runtime.log import TokenLog
from torch_lm_utils.runtime.sampling import Sampler

# A lookup with this chance leaves a draft model too little to add.
_TRUSTED = 0.55
# How far estimates fade: those of a draft model in each step, and those of steps in each generation.
_MODEL_FADING, _STEP_FADING = 1 / 1024, 1 / 32


class _Bet(NamedTuple):
    """A guess that the text has yet to decide, and the chance that its outcome will count towards."""

    position: int
    token: int
    chance: Estimate


class Draft:
    """Guesses what follows a log: by lookup, and with `model`, if there is one, where lookup is unsure.

    Nothing here can change the text, so an interrupt needs no undoing.
    """

    def __init__(self, log: TokenLog, end: int, model: BaseModel | None, sampler: Sampler) -> None:
        """The generation ends by the time that `log` holds `end` tokens."""
        self.log, self._end = log, end
        self.guesses: list[int] = []
        self.last_step: Step | None = None
        self._lookup = Lookup(log.binding.weights.vocab_size)
        self.model = model and DraftModel(model, log, sampler)
        self._bets: list[_Bet] = []
        self._start = 0
        """The position of the first guess."""
        for costs in log.base.step_costs.values():
            costs.fade(_STEP_FADING)

    @property
    def saving_per_guess(self) -> float:
        """What a kept guess saves, in one-token steps: the time that its token would otherwise take.

        With a draft model that is under 1, as a step and one guess give `1 + chance` tokens.
        """
        model = self.model
        return min((1 + model.cost.value) / (1 + model.chance.value), 1) if model else 1

    def room(self) -> int:
        """The most guesses that the next step may take."""
        log, length = self.log, len(self.log.tokens)
        if log.hooks:  # They would see tokens that are never kept, and their rounding may depend on the step.
            return 0
        end = self._end - 1  # Nothing needs the logits after the generation's last token.
        if log.state.is_recurrent:
            # A step must end wherever one-token steps would keep a snapshot. A later rollback replays from
            # there, and its rounding depends on where it starts.
            due = [position + SPACING for position in log.state.snapshots.slots]
            end = min([end, *(position for position in due if position >= length)])
        return end - length

    def restart(self) -> None:
        """Learn from the guesses that the log has since decided, checked by a step or not, and drop all."""
        tokens, start = self.log.tokens, self._start
        for position, token, chance in self._bets:
            if position < len(tokens) and tokens[start:position] == self.guesses[: position - start]:
                chance.add(tokens[position] == token)
        self._bets, self.guesses, self._start = [], [], len(tokens)
        if self.model:
            self.model.chance.fade(_MODEL_FADING)
            self.model.cost.fade(_MODEL_FADING)

    def extend(self, saving: float, checking: float) -> float:
        """Add a guess if there is one, and give its chance, or else 0.

        `saving` is the time that it saves if right, and `checking` what it adds to the step, in one-token
        steps.
        """
        position, model = self._start + len(self.guesses), self.model
        found = self._lookup.guess(self.log.tokens, self.guesses)
        if found:
            self._bets.append(_Bet(position, *found))
        is_trusted = found and found[1].value >= _TRUSTED
        if model and not is_trusted and saving * model.chance.value > checking + model.cost.value:
            try:
                found = model.guess(self.guesses, self.last_step)
                self._bets += [_Bet(position, *found), _Bet(position, found[0], model.chance)]
            except Error as error:
                self.model = None
                warnings.warn(
                    f"the draft model failed, so the text goes on without it: {error}", stacklevel=2
                )
        if not found:
            return 0
        self.guesses.append(found[0])
        return found[1].value
