"""Where a model's or an adapter's files come from: a folder, a file, or the Hugging Face hub."""

import os
import re
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path, PurePosixPath

from torch_lm_utils.storage.sources.hub import HubRepo
from torch_lm_utils.storage.system import host
from torch_lm_utils.storage.system.paths import StrPath, local_path

_HUB_ID = re.compile(r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(\w[\w.-]*/\w[\w.-]*)", re.ASCII)


def hub_id(source: StrPath) -> str | None:
    """`owner/name`, if `source` is a string of that form, alone or after `hf.co/`."""
    match = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    return match[1] if match else None


class Source:
    """A local folder, a local file (whose folder is then looked in), or a hub id such as `owner/name`.

    A path that exists wins over a hub id. `revision` applies to hub ids only.
    """

    def __init__(self, source: StrPath, *, revision: str | None = None, subfolder: str | None = None) -> None:
        self.file: Path | None = None
        self._hub: HubRepo | None = None
        self._subfolder = subfolder or ""
        path = local_path(source)
        if source == "":
            raise FileNotFoundError("the source is an empty string; give a path or a hub id")
        if not path.is_dir() and _is_file(path):
            if subfolder:
                raise ValueError(f"{path} is a file, so it has no subfolder {subfolder!r}")
            self.file, self._folder, self._name = path.absolute(), path.absolute().parent, str(path)
        elif path.is_dir():
            self._folder, self._name = path.absolute() / self._subfolder, str(path / self._subfolder)
            if not self._folder.is_dir():
                raise FileNotFoundError(f"{path} has no subfolder {subfolder!r}")
        elif repo_id := hub_id(source):
            self._hub = HubRepo(repo_id, revision)
            self._name = str(PurePosixPath(repo_id, self._subfolder)) + (f"@{revision}" if revision else "")
            if subfolder and not self._hub.names_under(subfolder):
                raise FileNotFoundError(f"{source} has no subfolder {subfolder!r}")
        else:
            raise FileNotFoundError(f"{path} is not a file or a folder, nor a hub id of the form owner/name")

    @property
    def is_on_hub(self) -> bool:
        return self._hub is not None

    def find(self, name: str) -> Path | None:
        """The local path of one of the source's files, downloaded if need be, or None if it has none."""
        if self._hub:
            return self._hub.fetch(str(PurePosixPath(self._subfolder, name)))
        path = self._folder / name
        return path if os.path.isfile(path) else None  # noqa: PTH113 - Path.is_file raises for a long name.

    def names(self, folder: str = "") -> list[str]:
        """The sorted names of the files directly in the source, or in its `folder`. Nothing is downloaded."""
        if self._hub:
            below = self._hub.names_under(str(PurePosixPath(self._subfolder, folder)))
            return [name for name in below if "/" not in name]
        return sorted(path.name for path in (self._folder / folder).glob("*") if path.is_file())

    def reading(self) -> AbstractContextManager[None]:
        """Hold off saves to the folder, so that all the files read in the block belong to one save.

        What the block maps stays valid afterwards. Saves wait for it, so it must not save there itself.
        """
        return nullcontext() if self._hub else host.folder_lock(self._folder, shared=True)

    def __str__(self) -> str:
        return self._name


def _is_file(path: Path) -> bool:
    with host.folder_lock(path.parent, shared=True):  # A look-up can miss a file that a save is switching.
        return path.is_file()
