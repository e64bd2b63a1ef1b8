"""From a manifest's references to mapped bytes, without reading outside the folders allowed."""

import os
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from torch_lm_utils.errors import FormatError
from torch_lm_utils.storage.formats.json_file import check_not_lfs_content, read_json
from torch_lm_utils.storage.formats.manifest import Reference
from torch_lm_utils.storage.sources.hub import blob_folders
from torch_lm_utils.storage.system.paths import StrPath, local_path
from torch_lm_utils.storage.system.region import MappedFile, Region, map_bytes
from torch_lm_utils.storage.tensor_map import StoredTensor

FileIds: TypeAlias = Mapping[str, Any] | StrPath | None
"""A mapping from ids to paths, a `value_bins` JSON file, or that file's parsed contents."""

_NAMED_BY_CONTENTS = re.compile(r"weight_[0-9a-f]{64}")
"""A store's files are not watched. There may be thousands, and a copy over one has the same bytes."""
_MAX_PATH_LENGTH = 4096
_NOT_IN_PATHS = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")
"""NUL, and the surrogates that stand for no byte of a file's name."""
_MAX_LFS_POINTER_BYTES = 1024


class Locator:
    """Finds the files that the references of a manifest in the folder `base` name."""

    def __init__(
        self,
        base: StrPath,
        weight_dir: StrPath | None = None,
        file_ids: FileIds = None,
        allow_outside: bool = False,
    ) -> None:
        self._base = local_path(base).resolve()
        self._weight_dir = None if weight_dir is None else local_path(weight_dir).resolve()
        self._allow_outside = allow_outside
        self._allowed = [self._base, *([self._weight_dir] if self._weight_dir else [])]
        self._file_ids = self._read_file_ids(file_ids)
        self._allowed += [blobs for folder in self._allowed for blobs in blob_folders(folder)]
        self._real_paths: dict[str, Path] = {}

    def locate(self, reference: Reference, where: str) -> Path:
        """The real path of the reference's file, which must be allowed, present and long enough."""
        location = reference.location or self._file_ids.get(reference.file_id or "")
        if location is None:
            raise FormatError(f"{where} has the unknown file_id {reference.file_id!r}; give it in file_ids=")
        if location not in self._real_paths:
            self._real_paths[location] = self._find(location, where)
        path, end = self._real_paths[location], reference.offset + reference.spec.nbytes
        size = path.stat().st_size
        if size < _MAX_LFS_POINTER_BYTES:
            check_not_lfs_content(path.read_bytes(), f"{where}: {path}")
        if size < end:
            raise FormatError(
                f"{where} ends at byte {end:,} of {path}, which is too short at {size:,} bytes; "
                "copy or save the weights again"
            )
        return path

    def locate_all(self, references: Mapping[str, Reference], manifest: Path) -> dict[str, Path]:
        return {
            name: self.locate(entry, f"{manifest}: tensor {name!r}") for name, entry in references.items()
        }

    def _find(self, location: str, where: str) -> Path:
        if len(location) > _MAX_PATH_LENGTH or _NOT_IN_PATHS.search(location):
            raise FormatError(f"{where} is in {reprlib.repr(location)}, which is not a valid path")
        candidates = [self._real_path(self._base / location)]
        if folder := self._weight_dir:
            override = self._real_path(folder / Path(location).name)
            candidates.insert(1 if candidates[0].is_relative_to(folder) else 0, override)
        allowed = [path for path in candidates if self._is_allowed(path)]
        for path in allowed:
            if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises for a long name.
                return path
        if not allowed:
            raise FormatError(
                f"{where} is in {location!r}, outside the manifest's folder; "
                "name the folder of its weights with weight_dir=, or pass allow_outside=True if you trust it"
            )
        raise FormatError(
            f"{where} is in {str(allowed[0])!r}, which is missing; "
            "restore that file, or name the folder of the weights with weight_dir="
        )

    def _real_path(self, path: Path) -> Path:
        # A drive may be another machine, to which Windows would log in just to look.
        if not self._allow_outside and Path(path.drive) not in {Path(place.drive) for place in self._allowed}:
            return path
        return Path(os.path.realpath(path))  # Path's methods raise for a link that loops, or a long name.

    def _is_allowed(self, path: Path) -> bool:
        return self._allow_outside or any(path.is_relative_to(folder) for folder in self._allowed)

    def _read_file_ids(self, file_ids: FileIds) -> dict[str, str]:
        if file_ids is None:
            return {}
        if not isinstance(file_ids, Mapping):
            path = local_path(file_ids)
            folder = path.parent.resolve()
            self._allowed.append(folder)
            return {key: str(folder / file) for key, file in _value_bins(read_json(path), str(path)).items()}
        if isinstance(file_ids.get("value_bins"), list):
            return _value_bins(file_ids, "file_ids")
        # The caller wrote these paths, so they are allowed wherever they lead.
        paths = {key: (self._base / local_path(file)).resolve() for key, file in file_ids.items()}
        self._allowed += paths.values()
        return {key: str(path) for key, path in paths.items()}


def map_references(references: Mapping[str, Reference], files: Mapping[str, Path]) -> dict[str, StoredTensor]:
    """Map each of the `files` from `locate_all` once. Tensors that were tied share their memory again."""
    paths = set(files.values())
    watched = {path: MappedFile(path) for path in paths if not _NAMED_BY_CONTENTS.fullmatch(path.name)}
    regions = {path: map_bytes(path) for path in paths}
    views: dict[tuple[Path, int, int], dict[str, Region]] = {}
    stored = {}
    for name, reference in references.items():
        path, offset, size = files[name], reference.offset, reference.spec.nbytes
        owner, owners = reference.tied_to or name, views.setdefault((path, offset, size), {})
        if not owners or not size:
            owners[owner] = regions[path][offset : offset + size]
        elif owner not in owners:
            # Tensors that are only equal must not see each other's writes, so each gets a mapping of
            # its own. Until one is written, they still use the same physical pages.
            owners[owner] = map_bytes(path, offset, size)
        stored[name] = StoredTensor(reference.spec, owners[owner], watched.get(path))
    return stored


def _value_bins(document: Mapping[str, Any], where: str) -> dict[str, str]:
    bins = document.get("value_bins")
    if not isinstance(bins, list):
        raise FormatError(f'{where} must have a list under "value_bins"')
    files: dict[str, str] = {}
    for entry in bins:
        match entry:
            case {"value_bin_id": str(key), "value_bin_file": str(file)}:
                if files.setdefault(key, file) != file:
                    raise FormatError(f"{where} gives the id {key!r} two files: {files[key]!r} and {file!r}")
            case _:
                raise FormatError(
                    f"{where} lists {reprlib.repr(entry)}; expected strings value_bin_id and value_bin_file"
                )
    return files
