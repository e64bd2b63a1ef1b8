"""Mappings of files, which last for as long as they are in use."""

import mmap
import weakref
from collections.abc import Callable

from torch_lm_utils.storage.system import host

_MAPPINGS: dict[int, int] = {}
"""The size of each live mapping, by its address."""


class MappedBytes:
    """A copy-on-write mapping of `size` > 0 bytes, which lives as long as any numpy view of it."""

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        slack = offset % mmap.ALLOCATIONGRANULARITY  # A page, but 64 KiB on Windows.
        address, unmap = host.map_pages(descriptor, offset - slack, slack + size)
        _MAPPINGS[address] = slack + size
        # Not at exit: another thread or exit handler may still be reading a tensor.
        weakref.finalize(self, _forget, address, unmap).atexit = False
        self.__array_interface__ = {"data": (address + slack, False), "shape": (size,), "typestr": "|u1"}


def _forget(address: int, unmap: Callable[[], object]) -> None:
    del _MAPPINGS[address]
    unmap()


def drop_mapped_pages(address: int) -> None:
    """Take the whole mapping that holds `address`, if one does, out of this process's resident memory.

    This leaves the file in the system's cache, and may undo writes to the mapping.
    """
    for start, size in _MAPPINGS.copy().items():
        if start <= address < start + size:
            host.drop_pages(start, size)
