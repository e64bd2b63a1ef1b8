"""The hidden folder in which a save is prepared, and the switch that publishes several files in one step.

A staging folder lies in the folder that it saves to, and holds:

    lock       locked while its writer lives
    new/       the files being saved
    old/       hard links to the files that they replace, and to those that the save removes
    current    a symbolic link to old or new, during a switch

One rename changes one name, so a switch first makes each file of the save a symbolic link through
`current`, which changes no contents. One rename then turns `current` from old to new. Settling puts the real
files in place of the links. Wherever a kill stops this, any program reads one whole save.

Windows, FAT and most cloud drives have no such links. There, a switch moves every old file out and then every
new one in, and the staging folder holds:

    aside/     the old files
    undo       an empty file, while they are moved out
    redo       its name once they all are

A kill can then leave the folder without its weights, but never a mixture. Settling makes it whole again.
"""

import errno
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from torch_lm_utils.storage.system import host

_PREFIX = ".staging-"
_LOCK, _NEW, _OLD, _CURRENT = "lock", "new", "old", "current"
_ASIDE, _UNDO, _REDO = "aside", "undo", "redo"


@contextmanager
def staging_in(folder: Path) -> Iterator[Path]:
    """Clear what killed saves left in `folder`, and yield an empty folder in it that lasts for the block."""
    folder.mkdir(parents=True, exist_ok=True)
    clear_abandoned(folder)
    while True:  # Until it is locked, another save may take it for abandoned.
        staging = folder / f"{_PREFIX}{uuid4().hex}"
        staging.mkdir()
        with _claim(staging, is_new=True) as claimed:
            if claimed:
                (staging / _NEW).mkdir()
                yield staging / _NEW
                return


def clear_abandoned(folder: Path) -> None:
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
    if host.CAN_LINK:
        _switch_by_links(staging, names)
    else:
        _switch_by_moves(staging, names)


def file_names(folder: Path) -> list[str]:
    """The sorted paths of the files at any depth in `folder`, relative to it."""
    files = (path for path in folder.rglob("*") if path.is_file() or path.is_symlink())
    return sorted(path.relative_to(folder).as_posix() for path in files)


def _stagings(folder: Path) -> list[Path]:
    return [path for path in folder.glob(_PREFIX + "[0-9a-f]" * 32) if not path.is_symlink()]


@contextmanager
def _claim(staging: Path, *, is_new: bool) -> Iterator[bool]:
    """Yield whether we have the staging folder to ourselves. If so, settle and remove it afterwards."""
    with ExitStack() as stack:
        stack.callback(_remove_if_empty, staging)  # NFS keeps a folder until its files are closed.
        try:
            locked = stack.enter_context(host.try_lock(staging / _LOCK))
            claimed = is_new if locked is None else locked
        except FileNotFoundError:
            claimed = False
        if claimed:
            stack.callback(_discard, staging)
        yield claimed


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _discard(staging: Path) -> None:
    if any(os.path.lexists(staging / mark) for mark in (_CURRENT, _UNDO, _REDO)):
        with host.folder_lock(staging.parent):
            _settle(staging)
    shutil.rmtree(staging, ignore_errors=True)


def _settle(staging: Path) -> None:
    _settle_links(staging)
    _settle_moves(staging)


def _switch_by_links(staging: Path, names: list[str]) -> None:
    try:
        _keep_old(staging, names)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        _switch_by_moves(staging, names)  # This disk has no links.
        return
    for name in names:
        _point(staging.parent / name, _link_text(staging, name), staging)
    _point(staging / _CURRENT, _NEW, staging)
    with suppress(OSError):  # The save is made. Removing the staging folder tries this again.
        _settle_links(staging)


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


def _settle_links(staging: Path) -> None:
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


def _switch_by_moves(staging: Path, names: list[str]) -> None:
    folder = staging.parent
    for name in names:
        _check_inside(folder / name, folder)
    (staging / _UNDO).touch()
    try:
        for name in reversed(_weights_last(names)):
            if os.path.lexists(folder / name):
                (staging / _ASIDE / name).parent.mkdir(parents=True, exist_ok=True)
                host.replace(folder / name, staging / _ASIDE / name)
        host.replace(staging / _UNDO, staging / _REDO)
    finally:
        _settle_moves(staging)


def _settle_moves(staging: Path) -> None:
    """Move the old files back in, or the new ones. What has been put in their place since then stays."""
    folder = staging.parent
    for mark, files in ((staging / _UNDO, staging / _ASIDE), (staging / _REDO, staging / _NEW)):
        if not mark.exists():
            continue
        for name in _weights_last(file_names(files)):
            _check_inside(files / name, folder)
            _check_inside(folder / name, folder)
            if not os.path.lexists(folder / name):
                host.replace(files / name, folder / name)
        mark.unlink()


def _weights_last(names: list[str]) -> list[str]:
    return sorted(names, key=lambda name: name.endswith(".safetensors"))


def _check_inside(file: Path, folder: Path) -> None:
    """A folder that was downloaded could hold any staging folder, and any links."""
    if not file.parent.resolve().is_relative_to(folder.resolve()):
        raise PermissionError(f"{file.parent} is a link out of {folder}, so a save cannot move files there")
