"""A lock that a busy thread cannot keep to itself."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class FairLock:
    """A reentrant lock whose waiters come before a thread that has just released it.

    With a plain lock, a thread that steps a batch in a loop would take it again before any other woke up.
    """

    def __init__(self) -> None:
        self._queue, self._lock = threading.Lock(), threading.RLock()
        self._holder: int | None = None

    def is_mine(self) -> bool:
        return self._holder == threading.get_ident()

    @contextmanager
    def held(self, *, wait: bool = True) -> Iterator[None]:
        """Raises RuntimeError if another thread has the lock, unless it is to `wait`."""
        thread = threading.get_ident()
        if self._holder == thread:
            yield
            return
        try:
            with self._queue:
                if not self._lock.acquire(wait):
                    raise RuntimeError(
                        "Another thread is using this session. Give each thread its own, with fork() or "
                        "model.session(), or take turns with a lock."
                    )
            self._holder = thread
            yield
        finally:
            if self._holder == thread:
                self._holder = None
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:  # It was refused, or Ctrl-C ended the wait.
                pass
