"""Generations that share each pass over the weights."""

import warnings

from torch_lm_utils.runtime.base_model import BaseModel
from torch_lm_utils.runtime.generation import Generation
from torch_lm_utils.runtime.scheduler import Scheduler


class Batch:
    """Get one from `Model.batch`. Reading any of its generations advances all, from any thread or event loop.

    Each gives what it would alone. One that ends, fails or is cancelled leaves the others as they are, and so
    does one that the program no longer refers to, which counts as cancelled.
    """

    def __init__(self, base: BaseModel) -> None:
        self._base, self._scheduler = base, Scheduler()
        self._has_warned = False

    def add(self, generation: Generation) -> Generation:
        """Take in the result of any `generate` or `chat` of this model, read or not, and give it back.

        Raises ValueError if it is another model's or in another batch, or if its session already has a
        generation running in this one.
        """
        if not isinstance(generation, Generation):
            raise TypeError(f"A batch takes what generate or chat gives, not {type(generation).__name__}.")
        own = generation._own
        if own.log.base is not self._base:
            raise ValueError("Every generation of a batch must come from this model.")
        if own.reason or generation._scheduler is self._scheduler:
            return generation
        if generation._is_batched:
            raise ValueError("This generation is in another batch.")
        held = self._scheduler.members.copy().items()
        members = [each for each, owner in held if owner() and not (each.reason or each.is_cancelled)]
        if any(each.log is own.log and each.version >= own.version for each in members):
            raise ValueError(
                "A session can be in a batch only once. cancel() its other generation, or use fork()."
            )
        most, size = len(self._base.step_costs), len(members) + 1
        if size > most and not self._has_warned and any(e.draft and e.draft.model for e in (*members, own)):
            self._has_warned = True
            warnings.warn(
                f"a batch of {size} has no room for guesses, so the draft model is used only once "
                f"{most} or fewer are left",
                stacklevel=2,
            )
        generation._scheduler, generation._is_batched = self._scheduler, True
        self._scheduler.join(own, generation)
        return generation

    def __repr__(self) -> str:
        return f"<Batch of {len(self._scheduler.members)} generations>"
