"""Byte ranges of files, mapped into memory."""

import errno
import operator
import os
import stat
import weakref
from contextlib import suppress
from typing import IO, Any

import numpy as np
import numpy.typing as npt
import torch

from torch_lm_utils.errors import FormatError
from torch_lm_utils.storage.system import host
from torch_lm_utils.storage.system.memory import MappedBytes
from torch_lm_utils.storage.system.paths import StrPath, local_path

Region = npt.NDArray[np.uint8]
"""Mapped bytes. Every slice or tensor made from them keeps the mapping alive."""

_CANNOT_MAP = "this file system cannot map files into memory (ENODEV); copy the file to a local disk"


class MappedFile:
    """Notices when a file is written to in place. Make it before the file is mapped.

    Such a write changes the mapped values, and reading past the file's new end kills the process.
    """

    def __init__(self, path: StrPath) -> None:
        self._path, self._status = os.path.realpath(path), os.stat(path)  # noqa: PTH116
        self._handle: str | int = self._path

    def hold(self) -> None:
        """Keep a descriptor, which is quicker to check than a path and follows the file if it is renamed."""
        with suppress(OSError):
            self._handle = descriptor = os.open(self._path, host.OPEN_FLAGS)
            weakref.finalize(self, os.close, descriptor)

    def check(self) -> None:
        """Raise `FormatError` if it has been written to. Deleting or replacing it does no harm."""
        try:
            now, then = os.stat(self._handle), self._status  # noqa: PTH116
        except OSError:
            return
        is_changed = (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
        if is_changed and os.path.samestat(now, then):
            raise FormatError(
                f"{self._path} was overwritten after it was opened, so the weights mapped from it are gone. "
                "Load it again. To replace a file that is in use, write another and rename it."
            )


def map_region(path: StrPath | int | IO[Any], offset: int = 0, size: int = 0) -> torch.Tensor:
    """Memory-map a range of a file's bytes.

    Args:
        path: A path, an open file or a file descriptor. The file can be closed afterwards.
        offset: The first byte. It needs no alignment.
        size: The number of bytes, or 0 for the rest of the file.

    Returns:
        A uint8 tensor `[size]`. Writing to it does not change the file.

    Raises:
        FormatError: The range is outside the file, or the file is not a regular one.
        ValueError: `offset` or `size` is negative.
        OSError: The file cannot be opened, or its file system cannot map files.
    """
    return torch.from_numpy(map_bytes(path, operator.index(offset), operator.index(size)))


def map_bytes(file: StrPath | int | IO[Any], offset: int = 0, size: int = 0) -> Region:
    """What `map_region` gives, as a numpy array."""
    if isinstance(file, int):
        return _map(file, f"descriptor {file}", offset, size)
    if hasattr(file, "fileno"):
        return map_bytes(file.fileno(), offset, size)
    descriptor = os.open(local_path(file), host.OPEN_FLAGS)
    try:
        return _map(descriptor, os.fspath(file), offset, size)
    finally:
        os.close(descriptor)


def _map(descriptor: int, name: str, offset: int, size: int) -> Region:
    if offset < 0 or size < 0:
        raise ValueError(f"offset and size must not be negative, got offset={offset}, size={size}")
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        raise FormatError(f"{name} is not a regular file, so it cannot be mapped")
    if offset + size > status.st_size:
        raise FormatError(
            f"{name} has {status.st_size:,} bytes, so the range {offset:,} to {offset + size:,} is outside it"
        )
    size = size or status.st_size - offset
    try:
        return np.asarray(MappedBytes(descriptor, offset, size)) if size else np.empty(0, np.uint8)
    except OSError as error:
        reason = _CANNOT_MAP if error.errno == errno.ENODEV else error.strerror
        raise OSError(error.errno, reason, name) from None
