"""Writing files so that a reader sees the old contents or the new, and never a part."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from torch_lm_utils.storage.source import StrPath, local_path

_STAGING_PREFIX = ".staging-"


@contextmanager
def atomic_file(path: StrPath) -> Iterator[Path]:
    """Yield a path to write to, beside `path`, which replaces `path` if the block succeeds."""
    target = local_path(path)
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder; give the name of a file to write")
    target.parent.mkdir(parents=True, exist_ok=True)
    staged = target.with_name(f"{_STAGING_PREFIX}{uuid4().hex}{target.suffix}")
    try:
        yield staged
        flush(staged)
        staged.replace(target)
    finally:
        staged.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: StrPath) -> Iterator[Path]:
    """Yield an empty folder whose files go to the folder `path` if the block succeeds.

    A new folder appears in one step. An existing one keeps its other files, and takes the new ones
    one at a time, once all are complete.
    """
    target = local_path(path)
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{target} is a file; give the name of a folder to write")
    # An existing folder may be a mount point, and a rename cannot cross file systems.
    staging = (target if target.exists() else target.parent) / f"{_STAGING_PREFIX}{uuid4().hex}"
    staging.mkdir(parents=True)
    try:
        yield staging
        moves = {file: target / file.relative_to(staging) for file in staging.rglob("*") if file.is_file()}
        for file, destination in moves.items():
            if destination.is_dir():
                raise IsADirectoryError(f"{destination} is a folder, so a file cannot replace it")
            flush(file)
        if not target.exists():
            staging.rename(target)
            return
        for folder in {destination.parent for destination in moves.values()}:
            folder.mkdir(parents=True, exist_ok=True)
        for file, destination in moves.items():
            file.replace(destination)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def flush(path: Path) -> None:
    """Put a file on the disk before it is renamed, or a power cut could keep the name and lose the rest."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
