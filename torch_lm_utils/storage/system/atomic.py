"""Atomic writes: a reader sees a file's or a folder's old contents or the new, and never a mixture."""

import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch_lm_utils.storage.system import host
from torch_lm_utils.storage.system.paths import StrPath, local_path
from torch_lm_utils.storage.system.staging import file_names, settle_all, staging_in, switch


@contextmanager
def atomic_file(path: StrPath, check: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Yield a path to write to. If the block and then `check` succeed, that file replaces `path`."""
    target = local_path(path)
    with staging_in(target.parent) as staged:
        yield staged / target.name
        _prepare(staged / target.name, target)
        with host.folder_lock(target.parent):
            check()
            host.replace(staged / target.name, target)


@contextmanager
def atomic_folder(
    path: StrPath, replaced: Callable[[list[str]], Collection[str]] = lambda _: ()
) -> Iterator[Path]:
    """Yield an empty folder. If the block succeeds, its files all move to the folder `path` in one step.

    Args:
        path: The folder to write. If it exists, it keeps its other files.
        replaced: Given the names of the new files, it lists the old ones that go in the same step, or raises.
            It runs while the folder is locked.
    """
    target = Path(os.path.realpath(local_path(path)))
    with staging_in(_staging_place(target)) as staged:
        yield staged
        for name in file_names(staged):
            _prepare(staged / name, target / name)
        try:
            if not target.exists():
                host.replace(staged, target)
                return
        except OSError:
            if not target.is_dir():  # Otherwise another writer made it first.
                raise
        with staging_in(target) as inside:
            for part in list(staged.iterdir()):
                shutil.move(part, inside)  # This copies only into a bind mount.
            with host.folder_lock(target):
                settle_all(target)
                switch(inside, replaced(file_names(inside)))


def _staging_place(folder: Path) -> Path:
    """Beside the folder if possible, so that a killed save leaves nothing in a folder that may be shipped."""
    can_be_beside = os.access(folder.parent, os.W_OK) and not os.path.ismount(folder)
    is_beside = can_be_beside and not host.INHERITS_PERMISSIONS
    return folder.parent if is_beside or not folder.exists() else folder


def _prepare(staged: Path, target: Path) -> None:
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder, so a file cannot replace it")
    host.flush(staged)
    host.copy_permissions(target, staged)
