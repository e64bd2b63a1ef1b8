"""`host` on Linux and macOS: mapping, locking and replacing files. windows.py has the same names."""

import ctypes
import fcntl
import mmap
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

OPEN_FLAGS = os.O_RDONLY | os.O_NONBLOCK
"""For a file to be mapped. Opening a pipe by mistake would otherwise block."""
PRIVATE_ACCESS = mmap.ACCESS_COPY
"""For memory that belongs to no file, and that a forked child must not share."""
CAN_LINK = True
"""Whether a symbolic link can be made and replaced in one step, where the disk has them."""
INHERITS_PERMISSIONS = False
"""Whether a file gets its permissions from the folder that it is made in, and takes them along."""

_LINUX = sys.platform == "linux"
# Without it, a writable mapping of a file that is larger than RAM is refused.
_MAP_NORESERVE = 0x4000 if _LINUX else 0
# Linux's MADV_DONTNEED would undo writes to a private mapping. Elsewhere it is only a hint.
_MADV_RELEASE = 21 if _LINUX else mmap.MADV_DONTNEED  # MADV_PAGEOUT
_MAP_FAILED = ctypes.c_void_p(-1).value

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def map_pages(descriptor: int, offset: int, size: int) -> tuple[int, Callable[[], object]]:
    """Map a file copy-on-write from an aligned offset. Gives the address, and the call that unmaps it.

    Python's `mmap` holds a descriptor for as long as a mapping lives, and a model stored as one file
    per weight would run out of them. So this calls the C library.
    """
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE
    address = _libc.mmap(None, size, protection, flags, descriptor, offset)
    if address == _MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot map {size:,} bytes: {os.strerror(code)}")
    return address, lambda: _libc.munmap(address, size)


def prefetch_pages(address: int, size: int) -> None:
    """Start reading a mapped range from disk."""
    # Linux reads at most one read-ahead window for a call, and 128 KiB is the smallest in common use.
    window = 128 * 1024
    for start in range(0, size, window):
        _advise(address + start, min(window, size - start), mmap.MADV_WILLNEED)


def release_pages(address: int, size: int) -> None:
    """Let the system take back the memory of a mapped range. Pages that were written keep their values."""
    _advise(address, size, _MADV_RELEASE)


def drop_pages(address: int, size: int) -> None:
    """Take a mapped range out of this process's memory, but not the system's cache. This may undo writes."""
    _advise(address, size, mmap.MADV_DONTNEED)


def _advise(address: int, size: int, advice: int) -> None:
    slack = address % mmap.PAGESIZE
    _libc.madvise(address - slack, slack + size, advice)  # Only a hint, so a refusal is no error.


@contextmanager
def folder_lock(folder: Path, *, shared: bool = False) -> Iterator[None]:
    """Wait for a lock on the folder, which readers share and a writer holds alone. A kill frees it.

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


@contextmanager
def try_lock(path: Path) -> Iterator[bool | None]:
    """Make a lock file if need be, and yield whether we hold it, or None if its disk has no locks."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        yield _lock(descriptor, path)
    finally:
        os.close(descriptor)


def _lock(descriptor: int, path: Path) -> bool | None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return os.path.samestat(os.fstat(descriptor), path.stat())  # Its last holder may have removed it.


def flush(path: Path) -> None:
    """fsync a file before it is renamed. Otherwise a power cut could keep the name and lose the data."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def copy_permissions(replaced: Path, staged: Path) -> None:
    """Give a new file the mode, group and owner of the one that it replaces, as far as we may."""
    with suppress(OSError):  # There may be no old file, or no permissions on this file system.
        old = replaced.stat()
        staged.chmod(stat.S_IMODE(old.st_mode))
        os.chown(staged, -1, old.st_gid)
        os.chown(staged, old.st_uid, -1)  # Last, as only root may.


def check_replaceable(path: Path) -> None:
    """Raise `PermissionError` if a file's state forbids replacing or deleting it, which here none does."""


def replace(source: Path, target: Path) -> None:
    """Rename in one step, over any file at `target`."""
    source.replace(target)


def remove(path: Path) -> None:
    """Delete a file, if there is one."""
    path.unlink(missing_ok=True)
