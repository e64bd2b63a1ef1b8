"""Advisory locks, which the system frees when their holder is killed."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from torch_lm_utils.storage.system.memory import OPEN_FLAGS

if sys.platform != "win32":  # Windows can import the package, though it can neither map nor save.
    import fcntl


@contextmanager
def folder_lock(folder: Path, *, shared: bool = False) -> Iterator[None]:
    """Wait for a lock on the folder itself, which readers share and a writer holds alone.

    Nothing is written, so a read-only folder can be locked. One that cannot be opened is left unlocked.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            descriptor = os.open(folder, OPEN_FLAGS)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
            # Closing is not enough, if another thread has forked in the meantime.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield


def try_lock(descriptor: int) -> bool | None:
    """Lock an open file until it is closed. False if another holds it; None if its disk has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True
