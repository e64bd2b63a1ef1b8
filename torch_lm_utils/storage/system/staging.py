"""The hidden folder in which a save is prepared, and the switch that publishes several files in one step.

A staging folder lies in the folder that it saves to, and holds:

    lock       locked while its writer lives
    new/       the files being saved
    old/       hard links to the files that they replace, and to those that the save removes
    current    a symbolic link to old or new, during a switch

One rename changes one name, so a switch first makes each file of the save a symbolic link through
`current`, which changes no contents. One rename then turns `current` from old to new. Settling puts the real
files in place of the links. Wherever a kill stops this, any program reads one whole save.
"""

import errno
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from torch_lm_utils.storage.system.locks import folder_lock, try_lock

_PREFIX = ".staging-"
_LOCK, _NEW, _OLD, _CURRENT = "lock", "new", "old", "current"


@contextmanager
def staging_in(folder: Path) -> Iterator[Path]:
    """Clear what killed saves left in `folder`, and yield an empty folder in it that lasts for the block."""
    folder.mkdir(parents=True, exist_ok=True)
    _clear_abandoned(folder)
    while True:  # Until it is locked, another save may take it for abandoned.
        staging = folder / f"{_PREFIX}{uuid4().hex}"
        staging.mkdir()
        with _claim(staging, is_new=True) as claimed:
            if claimed:
                (staging / _NEW).mkdir()
                yield staging / _NEW
                return


def _clear_abandoned(folder: Path) -> None:
    """Remove the staging folders whose writers are dead, apart from those that we may not touch."""
    for staging in _stagings(folder):
        with suppress(OSError), _claim(staging, is_new=False):
            pass


def settle_all(folder: Path) -> None:
    """Finish or undo the switches of killed saves in `folder`. The caller holds the folder's lock."""
    for staging in _stagings(folder):
        _settle(staging)


def switch(staged: Path, replaced: Collection[str]) -> None:
    """Put the files in what `staging_in` gave in the place of `replaced`, at once. Hold the folder's lock."""
    staging, folder = staged.parent, staged.parent.parent
    names = sorted({*file_names(staged), *replaced})
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    try:
        _keep_old(staging, names)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        _replace_without_links(staged, folder, names)
        return
    for name in names:
        _point(folder / name, _link_text(staging, name), staging)
    _point(staging / _CURRENT, _NEW, staging)
    with suppress(OSError):  # The save is made. Removing the staging folder tries this again.
        _settle(staging)


def file_names(folder: Path) -> list[str]:
    """The sorted paths of the files at any depth in `folder`, relative to it."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _stagings(folder: Path) -> list[Path]:
    return [path for path in folder.glob(_PREFIX + "[0-9a-f]" * 32) if not path.is_symlink()]


@contextmanager
def _claim(staging: Path, *, is_new: bool) -> Iterator[bool]:
    """Yield whether we have the staging folder to ourselves. If so, settle and remove it afterwards."""
    with ExitStack() as stack:
        stack.callback(_remove_if_empty, staging)  # NFS keeps a folder until its files are closed.
        try:
            descriptor = os.open(staging / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            stack.callback(os.close, descriptor)
            locked = try_lock(descriptor)
            # Whoever had the lock before us may have removed its file.
            claimed = is_new if locked is None else locked and _is_at(descriptor, staging / _LOCK)
        except FileNotFoundError:
            claimed = False
        if claimed:
            stack.callback(_discard, staging)
        yield claimed


def _is_at(descriptor: int, path: Path) -> bool:
    return os.path.samestat(os.fstat(descriptor), path.stat())


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _discard(staging: Path) -> None:
    if (staging / _CURRENT).is_symlink():
        with folder_lock(staging.parent):
            _settle(staging)
    shutil.rmtree(staging, ignore_errors=True)


def _keep_old(staging: Path, names: list[str]) -> None:
    """Make `current` show the files that are about to be replaced."""
    for name in names:
        file, backup = staging.parent / name, staging / _OLD / name
        backup.parent.mkdir(parents=True, exist_ok=True)
        if file.is_symlink():
            backup.symlink_to(os.path.realpath(file))
        elif file.exists():
            backup.hardlink_to(file)
    (staging / _CURRENT).symlink_to(_OLD)


def _point(link: Path, text: str, staging: Path) -> None:
    """Make `link` a symbolic link in one step, whatever it was."""
    (staging / "link").symlink_to(text)
    (staging / "link").replace(link)


def _link_text(staging: Path, name: str) -> str:
    return os.path.relpath(staging.resolve() / _CURRENT / name, (staging.parent / name).parent.resolve())


def _settle(staging: Path) -> None:
    """Replace each link through `current` by the file that it shows, which ends or undoes a switch."""
    if not (staging / _CURRENT).is_symlink():
        return
    for name in {*file_names(staging / _NEW), *file_names(staging / _OLD)}:
        link, shown = staging.parent / name, staging / _CURRENT / name
        if link.is_symlink() and str(link.readlink()) == _link_text(staging, name):
            if shown.exists() and shown.parent.resolve().is_relative_to(staging.resolve()):
                shown.replace(link)
            else:
                link.unlink()
    (staging / _CURRENT).unlink()


def _replace_without_links(staged: Path, folder: Path, names: list[str]) -> None:
    """For FAT and most cloud drives. Weights are removed first and added last, so a mixture cannot load."""
    weights = [name for name in names if name.endswith(".safetensors")]
    others = [name for name in names if name not in weights]
    for name in weights:
        (folder / name).unlink(missing_ok=True)
    for name in others + weights:
        if (staged / name).exists():
            (staged / name).replace(folder / name)
        else:
            (folder / name).unlink(missing_ok=True)
