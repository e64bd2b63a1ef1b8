"""Byte ranges of files, mapped into memory."""

import errno
import operator
import os
import stat
from typing import IO, Any

import numpy as np
import numpy.typing as npt
import torch

from torch_lm_utils.errors import FormatError
from torch_lm_utils.storage.source import StrPath, local_path
from torch_lm_utils.storage.system import OPEN_FLAGS, MappedBytes

Region = npt.NDArray[np.uint8]
"""Mapped bytes. Every slice or tensor made from them keeps the mapping alive."""

_CANNOT_MAP = "this file system cannot map files into memory (ENODEV); copy the file to a local disk"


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
    descriptor = os.open(local_path(file), OPEN_FLAGS)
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
