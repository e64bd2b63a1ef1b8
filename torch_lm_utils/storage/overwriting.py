"""The one rule for what a save may replace.

A save replaces only an earlier save of ours, of the same kind, and never the files that its model or adapter
was read from. Anything else needs `overwrite=True`.
"""

import os
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

from torch_lm_utils.display import listing
from torch_lm_utils.storage.sources.source import Source
from torch_lm_utils.storage.system import host
from torch_lm_utils.storage.system.atomic import atomic_file, atomic_folder
from torch_lm_utils.storage.system.paths import StrPath, local_path
from torch_lm_utils.storage.system.staging import clear_abandoned

_FILE_SUFFIXES = (".gguf", ".safetensors", ".tflite", ".litertlm", ".onnx", ".pte", ".pt2")

FileStamp: TypeAlias = tuple[int, int, int]
"""Device, inode and modification time. They identify a file under any name or link, until it is rewritten."""


def stamps(*paths: StrPath) -> frozenset[FileStamp]:
    """Of those `paths` that are files."""
    stats = map(os.stat, filter(os.path.isfile, paths))
    return frozenset((stat.st_dev, stat.st_ino, stat.st_mtime_ns) for stat in stats)


class FolderKind(NamedTuple):
    """A kind of save that is a folder of files."""

    parts: Callable[[Source], Iterable[str]]
    """Lists the files that a loader would read with such a save. It must not lock the folder."""
    ours: Callable[[Path], Iterable[str]]
    """Lists the files that our earlier save of this kind wrote to the folder, if it still holds that save."""
    advice: str = "Give a folder's name."
    """For someone who named a file."""


@dataclass(frozen=True)
class Target:
    """Where a save goes, and what it may replace there.

    Attributes:
        path: The file or folder, as the user gave it.
        overwrite: Whether the user lets it replace anything.
        sources: The files that the model or adapter being saved was read from.
    """

    path: StrPath
    overwrite: bool = False
    sources: frozenset[FileStamp] = frozenset()

    def check_file(self, is_ours: Callable[[Path], bool]) -> None:
        """Raise unless a file may be written here. `is_ours` recognises an earlier save of the same kind."""
        path = local_path(self.path)
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder; give the name of a file to write")
        _check_name(path)
        _check_writable(path.parent)
        is_empty = path.is_file() and not path.stat().st_size
        if path.exists() and not (self.overwrite or is_empty):
            self._protect_sources([path])
            if not (path.is_file() and is_ours(path)):
                raise refusal(f"{path} exists, and this save would replace it.")
        host.check_replaceable(path)

    def file(self, is_ours: Callable[[Path], bool]) -> AbstractContextManager[Path]:
        """Check now, and give `atomic_file`, which checks again as it replaces the file."""
        self.check_file(is_ours)
        return atomic_file(self.path, lambda: self.check_file(is_ours))

    def check_folder(self, kind: FolderKind) -> None:
        """Raise unless a save of this kind may be written to this folder."""
        folder = local_path(self.path)
        if folder.suffix.lower() in _FILE_SUFFIXES and not folder.is_dir():
            raise ValueError(f"{folder} is named like a file, but this writes a folder. {kind.advice}")
        _check_name(folder)
        _check_writable(folder)
        if folder.is_dir():
            clear_abandoned(folder)  # A killed save may have left it unrecognisable.
            with host.folder_lock(folder):
                self._replaced(kind, ())

    def folder(self, kind: FolderKind) -> AbstractContextManager[Path]:
        """Check now, and give `atomic_folder`, which checks again and removes the rest of the older save."""
        self.check_folder(kind)
        return atomic_folder(self.path, lambda names: self._replaced(kind, names))

    def _replaced(self, kind: FolderKind, new_names: Collection[str]) -> set[str]:
        """The files in the folder that the save takes the place of. Raises if it may not."""
        folder = local_path(self.path)
        names = {*kind.parts(Source(folder)), *(name for name in new_names if (folder / name).exists())}
        if not self.overwrite:
            self._protect_sources([folder / name for name in names])
            if foreign := sorted(names.difference(kind.ours(folder))):
                raise refusal(f"{folder} holds {listing(foreign)}, which this save would replace or remove.")
        for name in sorted(names):
            host.check_replaceable(folder / name)
        return names

    def _protect_sources(self, paths: Iterable[Path]) -> None:
        if stamps(*paths) & self.sources:
            raise refusal(f"{self.path} is what these weights were read from.")


def refusal(reason: str) -> FileExistsError:
    """The error for a save that would replace what it may not."""
    return FileExistsError(f"{reason} Choose another place, or pass overwrite=True.")


def _check_name(path: Path) -> None:
    """Raise the system's error for a name that it does not allow, which `exists` would hide."""
    with suppress(FileNotFoundError, NotADirectoryError):
        path.lstat()


def _check_writable(folder: Path) -> None:
    nearest = next((path for path in (folder, *folder.absolute().parents) if path.exists()), None)
    if nearest is None:
        raise FileNotFoundError(f"{folder} is on a drive that is not there. Choose another place.")
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file; give the name of a folder to write")
    if not os.access(nearest, os.W_OK):
        raise PermissionError(f"{nearest} cannot be written to. Choose another place.")
