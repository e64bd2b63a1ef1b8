"""A lock that a busy thread cannot keep to itself."""

import threading
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


class FairLock:
    """A reentrant lock whose waiters come before a thread that has just released it.

    With a plain lock, a thread that steps a batch in a loop would take it again before any other woke up.
    """

    def __init__(self) -> None:
        self._gate, self._lock = threading.Lock(), threading.RLock()
        self._holder: int | None = None

    def holding(self, work: Callable[[], Result]) -> Result:
        """Do `work` with the lock. This is no context manager, because an interrupt can land inside one."""
        thread = threading.get_ident()
        if self._holder == thread:
            return work()
        try:
            with self._gate:
                self._lock.acquire()
            self._holder = thread
            return work()
        finally:
            if self._holder == thread:
                self._holder = None
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:  # The wait for it was interrupted.
                pass
