"""The operating system's memory mappings: POSIX calls, and the two flags that only Linux has.

Python's `mmap` holds a descriptor for as long as a mapping lives, and a model stored as one file
per weight would run out of them. So this calls the C library.
"""

import ctypes
import mmap
import os
import sys
import weakref
from functools import cache

from torch_lm_utils.errors import UnsupportedError

_LINUX = sys.platform == "linux"
# Without it, a writable mapping of a file that is larger than RAM is refused.
_MAP_NORESERVE = 0x4000 if _LINUX else 0
# Linux's MADV_DONTNEED would undo writes to a private mapping. Elsewhere it is only a hint.
_MADV_RELEASE = 21 if _LINUX else 4  # MADV_PAGEOUT, else MADV_DONTNEED
_MAP_FAILED = ctypes.c_void_p(-1).value
_MAPPINGS: dict[int, int] = {}
"""The size of each live mapping, by its address."""

OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)
"""For a file to be mapped. Opening a pipe by mistake would otherwise block."""


class MappedBytes:
    """A copy-on-write mapping of `size` > 0 bytes, which lives as long as any numpy view of it."""

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        libc, slack = _libc(), offset % mmap.ALLOCATIONGRANULARITY
        protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE
        address = libc.mmap(None, slack + size, protection, flags, descriptor, offset - slack)
        if address == _MAP_FAILED:
            code = ctypes.get_errno()
            raise OSError(code, f"cannot map {size:,} bytes: {os.strerror(code)}")
        _MAPPINGS[address] = slack + size
        # Not at exit: another thread or exit handler may still be reading a tensor.
        weakref.finalize(self, _unmap, address).atexit = False
        self.__array_interface__ = {"data": (address + slack, False), "shape": (size,), "typestr": "|u1"}


def _unmap(address: int) -> None:
    _libc().munmap(address, _MAPPINGS.pop(address))


def prefetch_pages(address: int, size: int) -> None:
    """Start reading a mapped range from disk."""
    # Linux reads at most one read-ahead window for a call, and 128 KiB is the smallest in common use.
    window = 128 * 1024
    for start in range(0, size, window):
        _advise(address + start, min(window, size - start), mmap.MADV_WILLNEED)


def release_pages(address: int, size: int) -> None:
    """Let the system take back the memory of a mapped range. Pages that were written keep their values."""
    _advise(address, size, _MADV_RELEASE)


def drop_mapped_pages(address: int) -> None:
    """Take the whole mapping that holds `address`, if one does, out of this process's resident memory.

    Unlike `release_pages`, this leaves the file in the system's cache. It undoes writes to the mapping.
    """
    for start, size in _MAPPINGS.copy().items():
        if start <= address < start + size:
            _advise(start, size, mmap.MADV_DONTNEED)


def _advise(address: int, size: int, advice: int) -> None:
    slack = address % mmap.PAGESIZE
    _libc().madvise(address - slack, slack + size, advice)  # Only a hint, so a refusal is no error.


@cache
def _libc() -> ctypes.CDLL:
    """Opened on first use, so that Windows can import the package."""
    if sys.platform == "win32":
        raise UnsupportedError("Mapping a file is not supported on Windows; use Linux under WSL")
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc
