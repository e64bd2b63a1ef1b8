"""Saving tensors as weight files and a manifest. The manifest is replaced last, in one step."""

import glob
import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Literal, get_args

import torch

from torch_lm_utils.display import Summarized, Summary, format_bytes
from torch_lm_utils.errors import Error
from torch_lm_utils.external.side_files import model_side_files, replaced_side_files
from torch_lm_utils.external.store import INDEX_NAME, Index, Place, relative_path, staging
from torch_lm_utils.progress import progress
from torch_lm_utils.storage.formats.manifest import (
    USUAL_NAME,
    Manifest,
    Reference,
    is_program,
    read_manifest,
    write_manifest,
)
from torch_lm_utils.storage.formats.safetensors_file import metadata_of, target_for, write_safetensors
from torch_lm_utils.storage.hashing import in_threads, tensor_digest
from torch_lm_utils.storage.overwriting import Target
from torch_lm_utils.storage.sources.checkpoint import open_tensors
from torch_lm_utils.storage.sources.source import Source
from torch_lm_utils.storage.sources.tokenizer_files import write_files
from torch_lm_utils.storage.spec import TensorSpec
from torch_lm_utils.storage.system import host
from torch_lm_utils.storage.system.atomic import atomic_folder
from torch_lm_utils.storage.system.paths import StrPath, local_path
from torch_lm_utils.storage.transfer import byte_blocks

Mode = Literal["embedded", "separate", "combined"]

COMBINED_SUFFIX = "_weight_combined"
_COMBINED_ALIGNMENT = 512


@dataclass(frozen=True, repr=False)
class SaveReport(Summarized):
    """What `save`, `externalize` or `move` wrote.

    Attributes:
        manifest: The path of the manifest, or of the program that holds it.
        written: The names of the tensors whose bytes were written.
        reused: The names of those whose bytes were already stored, by an earlier save or under another name.
        written_bytes: The total size of the written tensors.
        reused_bytes: The total size of the reused tensors.
    """

    manifest: Path
    written: tuple[str, ...]
    reused: tuple[str, ...]
    written_bytes: int
    reused_bytes: int

    def _summary(self) -> Summary:
        facts = {
            "written": f"{len(self.written):,} tensors, {format_bytes(self.written_bytes)}",
            "reused": f"{len(self.reused):,} tensors, {format_bytes(self.reused_bytes)}",
        }
        return Summary(f"Saved {self.manifest}", facts)


def save(
    weights: Mapping[str, torch.Tensor] | torch.nn.Module,
    path: StrPath,
    *,
    mode: Mode = "separate",
    weight_dir: StrPath | None = None,
    overwrite: bool = False,
) -> SaveReport:
    """Save tensors as shared weight files and a JSON manifest that refers to them.

    A stored weight is hashed before it is reused, and is written again if it is missing or has changed. The
    manifest is replaced last, so a kill or a full disk leaves every earlier model intact. Several processes
    may save to one folder at once. No weight is ever deleted: `prune` does that.

    Args:
        weights: Names and tensors, or a module, whose state dict is saved. A `TensorMap` keeps its metadata.
        path: The manifest to write, such as `model.weights.json`. An older manifest there is replaced.
        mode: How the weights are stored.
            `"separate"`: one file, `weight_<sha256>`, for each weight that the folder does not have yet.
            `"combined"`: one file with all of those weights, each aligned to 512 bytes.
            `"embedded"`: a complete safetensors file beside the manifest. Nothing is shared, and
            `weight_dir` is ignored.
        weight_dir: The weight folder. The default is `weight/` beside the manifest.
        overwrite: Also replace a file that is not a manifest, or the one that `weights` were loaded from.

    Raises:
        FileExistsError: Such a file is at `path`.
        ValueError: `mode` is unknown, `path` ends in `.safetensors`, or the manifest would exceed 64 MB.
        TypeError: `weights` holds something other than named tensors.
        UnsupportedError: A tensor is sparse, or has a dtype that safetensors lacks.
        FormatError: The weight folder's `meta.json` is damaged or of a newer version.
    """
    tensors = weights.state_dict() if isinstance(weights, torch.nn.Module) else weights
    if not isinstance(tensors, Mapping):
        raise TypeError(f"weights must be a mapping or a module, got a {type(weights).__name__}")
    return save_to(Destination(target_for(tensors, path, overwrite)), tensors, mode, weight_dir)


def save_checkpoint(
    source: Source,
    path: StrPath,
    *,
    mode: Mode = "separate",
    weight_dir: StrPath | None = None,
    overwrite: bool = False,
) -> SaveReport:
    """`save` a source's tensors, with the config and the tokenizer beside them if it is a model."""
    with source.reading():
        tensors, side_files = open_tensors(source), model_side_files(source)
    return save_to(Destination(Target(path, overwrite), side_files=side_files), tensors, mode, weight_dir)


@dataclass(frozen=True)
class Destination:
    """Where a manifest goes, and what goes with it.

    Attributes:
        target: The manifest's file.
        program: An archive, of which a copy is to hold the manifest.
        side_files: The contents, by name, of the files that a model needs beside the manifest.
    """

    target: Target
    program: Path | IO[bytes] | None = None
    side_files: Mapping[str, bytes] = field(default_factory=dict)

    @property
    def manifest(self) -> Path:
        return manifest_path(self.target.path)

    def check(self) -> list[str]:
        """Raise unless the manifest may be written, and list the side files that would be replaced."""
        self.target.check_file(self.may_replace)
        return replaced_side_files(self.manifest, self.side_files, self.target.overwrite)

    def may_replace(self, path: Path) -> bool:
        """Whether it is a save of this kind. A manifest that was written by hand has no hashes."""
        try:
            references = read_manifest(path).references.values()
        except Error:
            return False
        is_same_kind = is_program(path) == (self.program is not None)
        return is_same_kind and all(entry.sha256 and entry.location for entry in references)

    def write(self, encoded: bytes) -> None:
        """Publish the manifest and its side files in one step."""
        if not self.side_files:
            with self.target.file(self.may_replace) as staged:
                write_manifest(staged, encoded, self.program)
            return
        folder, replaced = self.manifest.parent, self.check()
        missing = {
            name: data for name, data in self.side_files.items() if replaced or not (folder / name).exists()
        }
        with atomic_folder(folder, lambda _: self.check()) as staged:
            write_files(missing, staged)
            write_manifest(staged / self.manifest.name, encoded, self.program)


def save_to(
    destination: Destination, tensors: Mapping[str, torch.Tensor], mode: Mode, weight_dir: StrPath | None
) -> SaveReport:
    """`save`, for any destination."""
    if mode not in get_args(Mode):
        raise ValueError(f"mode must be one of {get_args(Mode)}, got {mode!r}")
    manifest = destination.manifest
    store = (manifest.parent / "weight" if weight_dir is None else local_path(weight_dir)).resolve()
    if manifest == store / INDEX_NAME or manifest.name in destination.side_files:
        raise ValueError(f"{manifest} is where the index or a model's own file goes; give another name")
    if manifest.suffix == ".safetensors":
        raise ValueError(f"{manifest} would be a JSON manifest, so give it a name such as {USUAL_NAME}")
    destination.check()
    weights = _Weights(tensors)
    if mode == "embedded":
        written = _save_embedded(weights, destination)
    else:
        written = _save_shared(weights, destination, store, combined=mode == "combined")
    reused = weights.specs.keys() - written
    sizes = [sum(weights.specs[name].nbytes for name in names) for names in (written, reused)]
    return SaveReport(manifest, tuple(sorted(written)), tuple(sorted(reused)), *sizes)


def manifest_path(path: StrPath) -> Path:
    """The manifest's canonical path. Its entries' locations are relative to this path's folder."""
    manifest = local_path(path)
    if manifest.is_dir() or str(path).endswith(("/", os.sep)):
        raise IsADirectoryError(f"{manifest} is a folder; name a manifest, such as {USUAL_NAME} in it")
    return manifest.parent.resolve() / manifest.name


class _Weights:
    """Tensors by name, checked and hashed."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.tensors, self.metadata = dict(tensors), metadata_of(tensors)
        self.specs = {name: TensorSpec.of(name, tensor) for name, tensor in self.tensors.items()}
        first_names: dict[object, str] = {}
        self._owners = {
            name: first_names.setdefault(_memory(self.tensors[name]) or name, name)
            for name in sorted(self.tensors)
        }
        digests = in_threads(lambda name: tensor_digest(self.tensors[name]), first_names.values(), "Hashing")
        self.digests = {name: digests[owner] for name, owner in self._owners.items()}

    def manifest(self, places: Mapping[str, Place], prefix: str) -> bytes:
        """The encoded manifest, given each name's place in the folder at the relative path `prefix`."""
        references = {}
        for name, owner in self._owners.items():
            file, offset = places[owner]
            location = file if prefix == "." else f"{prefix}/{file}"
            tied_to = None if owner == name else owner
            references[name] = Reference(self.specs[name], location, offset, self.digests[name], tied_to)
        return Manifest(references, self.metadata).encoded()


def _memory(tensor: torch.Tensor) -> object:
    """A key that is equal for tied tensors, or None for an empty tensor."""
    view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return (tensor.device, tensor.data_ptr(), view) if tensor.numel() else None


def _save_embedded(weights: _Weights, destination: Destination) -> set[str]:
    # The name depends on the contents, so the file of an older manifest, or of a copy of it, stays intact.
    manifest = destination.manifest
    contents = [(name, weights.specs[name].fields(), digest) for name, digest in weights.digests.items()]
    name = f"{manifest.name}.{_short_digest([contents, sorted(weights.metadata.items())])}.safetensors"
    with staging(manifest.parent) as folder:
        offsets = write_safetensors(weights.tensors, folder / name, weights.metadata)
        encoded = weights.manifest({tensor: Place(name, offset) for tensor, offset in offsets.items()}, ".")
        host.flush(folder / name)
        for older in manifest.parent.glob(f"{glob.escape(manifest.name)}.*.safetensors"):
            host.copy_permissions(older, folder / name)
        host.replace(folder / name, manifest.with_name(name))
        destination.write(encoded)
    return set(offsets)


def _save_shared(weights: _Weights, destination: Destination, store: Path, combined: bool) -> set[str]:
    manifest = destination.manifest
    name_of: dict[str, str] = {}
    for name, digest in weights.digests.items():
        name_of.setdefault(digest, name)
    sizes = {digest: weights.specs[name].nbytes for digest, name in name_of.items()}
    with staging(store) as folder:
        index = Index(store)
        stored = in_threads(lambda digest: index.find(digest, sizes[digest]), sizes, "Checking")
        places = {digest: place for digest, place in stored.items() if place}
        new = {digest: weights.tensors[name] for digest, name in name_of.items() if digest not in places}
        if combined and new:
            places |= _write_combined(new, folder, manifest)
        else:
            places |= _write_separate(new, folder)
        by_name = {name: places[digest] for name, digest in weights.digests.items()}
        encoded = weights.manifest(by_name, relative_path(store, manifest.parent))
        index.add(manifest, places)
        for file in list(folder.iterdir()):
            host.copy_permissions(store / file.name, file)
            host.replace(file, store / file.name)
        destination.write(encoded)
    return {name_of[digest] for digest in new}


def _write_separate(tensors: Mapping[str, torch.Tensor], folder: Path) -> dict[str, Place]:
    def write(digest: str) -> Place:
        path = folder / f"weight_{digest}"
        with path.open("wb") as file:
            file.writelines(byte_blocks(tensors[digest]))
        host.flush(path)
        return Place(path.name, 0)

    return in_threads(write, tensors, "Writing")


def _write_combined(tensors: Mapping[str, torch.Tensor], folder: Path, manifest: Path) -> dict[str, Place]:
    model = re.sub(r"\W", "_", manifest.stem[:64], flags=re.ASCII)
    path = folder / f"{model}_{_short_digest(list(tensors))}{COMBINED_SUFFIX}"
    places = {}
    with path.open("wb") as file:
        for digest, tensor in progress(tensors.items(), "Writing"):
            places[digest] = Place(path.name, file.tell())
            file.writelines(byte_blocks(tensor))
            file.write(bytes(-tensor.nbytes % _COMBINED_ALIGNMENT))
    host.flush(path)
    return places


def _short_digest(contents: object) -> str:
    return hashlib.sha256(ascii(contents).encode()).hexdigest()[:16]
