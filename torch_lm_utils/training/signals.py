"""Keeping Ctrl-C out of work that must not stop halfway."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Python's handlers of SIGINT and SIGTERM wait until the block ends. They run only in the main thread."""
    with ExitStack() as deferred, ExitStack() as handlers:
        for number in (signal.SIGINT, signal.SIGTERM):
            handler = signal.getsignal(number)
            if callable(handler) and threading.current_thread() is threading.main_thread():
                handlers.callback(signal.signal, number, handler)
                signal.signal(number, lambda received, _: deferred.callback(signal.raise_signal, received))
        yield
