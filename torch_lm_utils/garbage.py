"""Keeping the garbage collector out of loading."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes tens of thousands of objects, and no garbage.

    So many would bring on a full collection, which takes over 0.1 s once torch is imported.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
