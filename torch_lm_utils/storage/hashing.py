"""SHA-256 of tensors and of ranges of files, several at a time."""

import hashlib
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch

from torch_lm_utils.progress import progress
from torch_lm_utils.storage.transfer import byte_blocks

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS = 4  # Each may hold a block of a strided tensor, so this also bounds a save's memory.
_READ_BYTES = 2**20


def tensor_digest(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256()
    for block in byte_blocks(tensor):
        digest.update(block)
    return digest.hexdigest()


def file_digest(path: Path, offset: int, size: int) -> str:
    """The digest of as much of the range as the file has."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        file.seek(offset)
        while block := file.read(min(size, _READ_BYTES)):
            digest.update(block)
            size -= len(block)
    return digest.hexdigest()


def in_threads(
    work: Callable[[Item], Result], items: Collection[Item], description: str
) -> dict[Item, Result]:
    """Run `work` on each item in a thread pool. After an error or an interrupt, no more are started."""
    pool = ThreadPoolExecutor(_THREADS)
    try:
        results = list(progress(pool.map(work, items), description, total=len(items)))
    finally:
        pool.shutdown(cancel_futures=True)
    return dict(zip(items, results, strict=True))
