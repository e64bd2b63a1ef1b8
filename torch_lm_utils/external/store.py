"""A folder of weights that models share: its lock, and its index.

Weight files are named after their contents and never changed in place, so a later save cannot spoil one.

The index, `meta.json`, is used to save and prune, and not to load. A newer version is refused. It has:

    version                 1
    hash_to_weight_file     for each weight's SHA-256, its file
    hash_to_weight_offset   for each weight's SHA-256, its byte offset in that file
    models                  for each manifest's relative path, the files that it was saved with
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from torch_lm_utils.errors import FormatError
from torch_lm_utils.storage.formats.json_file import MAX_JSON_BYTES, check_version, read_json
from torch_lm_utils.storage.formats.safetensors_file import is_ours
from torch_lm_utils.storage.hashing import file_digest
from torch_lm_utils.storage.system.atomic import atomic_file
from torch_lm_utils.storage.system.staging import staging_in

VERSION = 1
INDEX_NAME, LOCK_NAME = "meta.json", ".weights.lock"

_FILE_NAME = re.compile(r"\w[\w.-]{0,200}", re.ASCII)
WEIGHT_ID = re.compile(r"weight_[0-9a-f]{64}|_[0-9a-f]{16}_weight_combined|\.[0-9a-f]{16}\.safetensors")
"""The end of the name of a separate, combined or embedded file, which depends on its contents."""


class Place(NamedTuple):
    """A file of the folder, and a byte offset in it."""

    file: str
    offset: int


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait for other saves to the folder to end. The system frees the lock of one that is killed."""
    from filelock import FileLock

    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / LOCK_NAME):
        yield


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Lock the folder, and yield a temporary one inside it."""
    with locked(folder), staging_in(folder) as staged:
        yield staged


def is_stored_weight(path: Path) -> bool:
    """Whether `save` wrote this file to hold weights."""
    is_named_so = any(path.name.endswith(weight_id) for weight_id in WEIGHT_ID.findall(path.name))
    return is_named_so and path.is_file() and (path.suffix != ".safetensors" or is_ours(path))


class Index:
    """The contents of a folder's `meta.json`. Use it only while the folder is locked."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / INDEX_NAME
        self._places: dict[str, Place] = {}
        self._models: dict[str, set[str]] = {}
        if self._path.exists():
            self._read()

    def find(self, digest: str, size: int) -> Place | None:
        """Where a weight is, if it is listed and its bytes are still there."""
        place = self._places.get(digest)
        if place is None or not (self._folder / place.file).is_file():
            return None
        path = self._folder / place.file
        whole = place.offset + size <= path.stat().st_size and file_digest(path, place.offset, size) == digest
        return place if whole else None

    def add(self, manifest: Path, places: dict[str, Place]) -> None:
        """Record a model and the places of its weights, by digest, before their files are published."""
        files = self._models.setdefault(relative_path(manifest, self._folder), set())
        files.update(place.file for place in places.values())
        self._places |= places
        self._write()

    def manifests(self) -> list[Path]:
        """The paths that models were saved to. They may be gone."""
        return [self._folder / model for model in self._models]

    def files(self) -> set[str]:
        """Those that it has a record of. Any other outlived an earlier index, and its users are unknown."""
        return {place.file for place in self._places.values()}.union(*self._models.values())

    def forget(self, files: set[str]) -> None:
        """Drop these files. A deleted model stays while its weights do, as its folder may have a copy."""
        self._places = {digest: place for digest, place in self._places.items() if place.file not in files}
        remaining = {model: used - files for model, used in self._models.items()}
        self._models = {
            model: used for model, used in remaining.items() if used or (self._folder / model).exists()
        }
        if self._path.exists():
            self._write()

    def _read(self) -> None:
        advice = "delete it and save again: models load without it"
        try:
            document = read_json(self._path)
        except FormatError as error:
            raise FormatError(f"{error}; {advice}") from None
        check_version(document.get("version", 1), VERSION, str(self._path))
        damaged = FormatError(f"{self._path} is not a valid index of weights; {advice}")
        files, offsets = document.get("hash_to_weight_file"), document.get("hash_to_weight_offset", {})
        models = document.get("models", {})
        if not (isinstance(files, dict) and isinstance(offsets, dict) and isinstance(models, dict)):
            raise damaged
        for digest, file in files.items():
            offset = offsets.get(digest, 0)
            if not _is_file_name(file) or type(offset) is not int or offset < 0:
                raise damaged
            self._places[digest] = Place(file, offset)
        for model, used in models.items():
            if not isinstance(used, list) or not all(map(_is_file_name, used)):
                raise damaged
            self._models[model] = set(used)

    def _write(self) -> None:
        document = {
            "version": VERSION,
            "hash_to_weight_file": {digest: place.file for digest, place in self._places.items()},
            "hash_to_weight_offset": {digest: place.offset for digest, place in self._places.items()},
            "models": {model: sorted(files) for model, files in self._models.items()},
        }
        text = json.dumps(document, sort_keys=True)
        if len(text) > MAX_JSON_BYTES:
            raise FormatError(f"{self._path} would pass {MAX_JSON_BYTES:,} bytes; use another weight_dir")
        with atomic_file(self._path) as staged:
            staged.write_text(text, encoding="utf-8")


def relative_path(path: Path, folder: Path) -> str:
    """`path` as seen from `folder`, spelled the same on every system. Another drive's stays absolute."""
    is_same_drive = path.drive.lower() == folder.drive.lower()
    return Path(os.path.relpath(path, folder) if is_same_drive else path).as_posix()


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and _FILE_NAME.fullmatch(name) is not None
