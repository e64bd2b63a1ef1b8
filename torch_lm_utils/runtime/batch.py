"""Generations that share each pass over the weights."""

import warnings

from torch_lm_utils.runtime.base_model import BaseModel
from torch_lm_utils.runtime.generation import Generation
from torch_lm_utils.runtime.scheduler import Scheduler


class Batch:
    """Generations that run together, and share each pass over the weights. Get one from `Model.batch`.

    Reading any of them, from any thread or event loop, advances all, so a session can be ahead of what you
    have read from it. Each has its own adapter and options, and gives the text that it would give alone. A
    long prompt goes in one `token_batch` at a time, between the others' tokens.

    One that ends, fails or is cancelled does not affect the others, and its error is raised only to its own
    reader. A call on a session that is in a batch waits for the batch's current step.
    """

    def __init__(self, base: BaseModel) -> None:
        self._base, self._scheduler = base, Scheduler()
        self._has_warned = False

    def add(self, generation: Generation) -> Generation:
        """Add a generation to the batch, at any time and from any thread.

        Args:
            generation: The result of any `generate` or `chat` of this model. It may be partly read.

        Returns:
            `generation` itself. Keep it: a generation that nothing refers to is cancelled.

        Raises:
            TypeError: It is not a `Generation`.
            ValueError: It is another model's or in another batch, or its session already has a generation
                running in this one.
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
