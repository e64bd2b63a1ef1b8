"""Running a scheduler on a thread of its own, for event loops."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from torch_lm_utils.generation.rounds.queue import Condition


class Waiters:
    """The conditions that tasks are waiting for. The thread runs rounds while there are any."""

    def __init__(self) -> None:
        self._conditions: dict[Future[None], Condition] = {}
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "torch_lm_utils batch")  # It starts at the first `add`.

    def add(self, is_met: Condition, run_until: Callable[[Condition], None]) -> Future[None]:
        """Have the scheduler's `run_until` run for this condition too. Cancel the future to stop waiting."""
        future: Future[None] = Future()
        with self._lock:
            if not self._conditions:
                self._thread.submit(self._run, run_until)
            self._conditions[future] = is_met
        return future

    def _run(self, run_until: Callable[[Condition], None]) -> None:
        try:
            run_until(self._wake)
        except BaseException as error:
            self._wake(error)

    def _wake(self, error: BaseException | None = None) -> bool:
        """End the waits that are over, or all of them with an `error`. Gives whether none is left."""
        with self._lock:
            for future, is_met in self._conditions.copy().items():
                failure = error
                try:
                    if not (error or future.cancelled() or is_met()):
                        continue
                except Exception as raised:  # A user's condition fails only its own wait.
                    failure = raised
                del self._conditions[future]
                if not future.set_running_or_notify_cancel():
                    continue
                if failure:
                    future.set_exception(failure)
                else:
                    future.set_result(None)
            return not self._conditions
