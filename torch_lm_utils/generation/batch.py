"""Generations that share each pass over the weights."""

from torch_lm_utils.generation.generation import Generation
from torch_lm_utils.generation.scheduler import Scheduler
from torch_lm_utils.read_only import ReadOnly
from torch_lm_utils.sequence.engine import Engine


class Batch(ReadOnly):
    """Generations that run together, and share each pass over the weights. Get one from `Model.batch`.

    Reading any of them, from any thread or event loop, advances all, so a session can be ahead of what you
    have read from it. Each has its own adapter and options, and gives the text that it would give alone. A
    long prompt goes in one `token_batch` at a time, between the others' tokens.

    One that ends, fails or is cancelled does not affect the others, and its error is raised only to its own
    reader. A call on a session that is in a batch waits for the batch's current step.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._scheduler = engine, Scheduler(is_shared=True)

    def add(self, generation: Generation) -> Generation:
        """Add a generation to the batch, at any time and from any thread.

        Args:
            generation: The result of any `generate` or `chat` of this model. It may be partly read.

        Returns:
            `generation` itself. It runs for as long as you keep either it or its session.

        Raises:
            TypeError: It is not a `Generation`.
            ValueError: It is another model's, or in another batch.
        """
        if not isinstance(generation, Generation):
            raise TypeError(f"A batch takes what generate or chat gives, not {type(generation).__name__}.")
        if generation.request.sequence.engine is not self._engine:
            raise ValueError("Every generation of a batch must come from this model.")
        generation._join(self._scheduler)
        return generation

    def __repr__(self) -> str:
        return f"<Batch of {len(self._scheduler.queue)} generations>"
