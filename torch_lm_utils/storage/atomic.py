"""Atomic writes: a reader sees a file's or a folder's old contents or the new, and never a mixture."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from torch_lm_utils.display import listing
from torch_lm_utils.storage.locks import folder_lock
from torch_lm_utils.storage.source import Source, StrPath, local_path
from torch_lm_utils.storage.staging import clear_abandoned, file_names, settle_all, staging_in, switch

Choice: TypeAlias = Callable[[Source], Iterable[str]]
"""A function that lists some of a folder's files. The folder may be locked, so it must not call `reading`."""


@contextmanager
def atomic_file(path: StrPath) -> Iterator[Path]:
    """Yield a path to write to. If the block succeeds, that file replaces `path`, with its permissions."""
    target = local_path(path)
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder; give the name of a file to write")
    with staging_in(target.parent) as staged:
        yield staged / target.name
        _prepare(staged / target.name, target)
        with folder_lock(target.parent):
            (staged / target.name).replace(target)


@contextmanager
def atomic_folder(
    path: StrPath, *, owned: Choice = lambda _: (), superseded: Choice = lambda _: ()
) -> Iterator[Path]:
    """Yield an empty folder. If the block succeeds, its files all move to the folder `path` in one step.

    Args:
        path: The folder to write. If it exists, it keeps its other files.
        owned: Lists the files that a loader would read as part of this kind of save.
        superseded: Lists the files that only the old save uses. They are deleted afterwards.

    Raises:
        FileExistsError: An `owned` file would be left over from the old save. Nothing has changed.
    """
    target = Path(os.path.realpath(local_path(path)))
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{target} is a file; give the name of a folder to write")
    if target.exists():
        clear_abandoned(target.parent)  # A save that began before the folder was there is staged beside it.
        # Inside, as the folder may be a mount point, and a rename cannot cross file systems.
        with staging_in(target) as staged:
            yield staged
            _update_folder(staged, target, owned, superseded)
        return
    with staging_in(target.parent) as staged:
        yield staged
        for name in file_names(staged):
            flush(staged / name)
        try:
            staged.rename(target)
        except OSError:
            if not target.is_dir():
                raise
            # Another writer made it first.
            with atomic_folder(target, owned=owned, superseded=superseded) as inside:
                staged.replace(inside)


def refuse_leftovers(staged: Path, target: Path, owned: Choice) -> None:
    """Raise if an `owned` file would be left over. A slow save can call this early, to fail quickly."""
    names = file_names(staged)
    if target.is_dir() and (stale := [name for name in owned(Source(target)) if name not in names]):
        raise FileExistsError(
            f"{target} holds {listing(stale)}, which this save would not replace, so two saves would "
            "be mixed. Save to another folder, or delete the old save first."
        )


def _update_folder(staged: Path, target: Path, owned: Choice, superseded: Choice) -> None:
    names = file_names(staged)
    for name in names:
        if (target / name).is_dir():
            raise IsADirectoryError(f"{target / name} is a folder, so a file cannot replace it")
        _prepare(staged / name, target / name)
    with folder_lock(target):
        settle_all(target)
        refuse_leftovers(staged, target, owned)
        needless = [name for name in superseded(Source(target)) if name not in names]
        switch(staged)
        for name in needless:
            (target / name).unlink(missing_ok=True)


def _prepare(staged: Path, target: Path) -> None:
    flush(staged)
    copy_permissions(target, staged)


def copy_permissions(replaced: Path, staged: Path) -> None:
    """Give a new file the mode, group and owner of the one that it replaces, as far as we may."""
    with suppress(OSError):  # There may be no old file, or no permissions on this file system.
        old = replaced.stat()
        staged.chmod(stat.S_IMODE(old.st_mode))
        os.chown(staged, -1, old.st_gid)
        os.chown(staged, old.st_uid, -1)  # Last, as only root may.


def flush(path: Path) -> None:
    """fsync a file before it is renamed. Otherwise a power cut could keep the name and lose the data."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
