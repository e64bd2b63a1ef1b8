"""How a run tells its progress."""

import math
import time
from statistics import fmean
from typing import NamedTuple

_SECONDS_BETWEEN_LINES = 10


class Step(NamedTuple):
    """What `Model.finetune` gives to `on_step`.

    Attributes:
        number: How many steps are done, of `total`.
        tokens: How many tokens this step read.
        loss: The mean over this step's targets, or None before the first step.
        held_out_loss: The same for the held-out examples, before the first step and after each epoch.
    """

    number: int
    total: int
    tokens: int
    loss: float | None
    held_out_loss: float | None


class Printer:
    """Prints a line for each held-out loss, for the last step, and every ten seconds between.

    It also says if the held-out loss ends higher than it began.
    """

    def __init__(self) -> None:
        self._unprinted: list[Step] = []
        self._started = self._since = time.perf_counter()
        self._first_number = 0
        self._first_loss = math.inf
        """The held-out loss before training, which a resumed run does not know."""

    def __call__(self, step: Step) -> None:
        now = time.perf_counter()
        seconds = now - self._since
        if step.loss is None:
            self._started, self._first_number = now, step.number
        else:
            self._unprinted.append(step)
        is_inside_epoch = step.held_out_loss is None and step.loss is not None and step.number < step.total
        if is_inside_epoch and seconds < _SECONDS_BETWEEN_LINES:
            return
        facts, steps = [f"step {step.number:>{len(str(step.total))}}/{step.total}"], self._unprinted
        if steps:
            seconds_per_step = (now - self._started) / (step.number - self._first_number)
            minutes_left = seconds_per_step * (step.total - step.number) / 60
            facts.append(f"loss {fmean(done.loss or 0.0 for done in steps):.4f}")
            facts.append(f"{sum(done.tokens for done in steps) / seconds:,.0f} tokens/s")
            facts.append(f"{minutes_left:.1f} min left")
        if step.held_out_loss is not None:
            facts.append(f"held-out loss {step.held_out_loss:.4f}")
        print("  ".join(facts), flush=True)
        self._unprinted, self._since = [], now
        if step.held_out_loss is not None:
            self._compare_with_start(step, step.held_out_loss)

    def _compare_with_start(self, step: Step, held_out_loss: float) -> None:
        if step.number == 0:
            self._first_loss = held_out_loss
        elif step.number == step.total and held_out_loss > self._first_loss:
            print(
                f"The held-out loss has risen from {self._first_loss:.4f}, so the model may now be worse "
                "on new examples. Try a lower learning rate, fewer epochs or more examples."
            )
