"""Saving tensors as weight files and a manifest. The manifest is replaced last, in one step."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Literal, get_args

import torch

from torch_lm_utils.display import Summarized, Summary, format_bytes
from torch_lm_utils.errors import Error, FormatError, UnsupportedError
from torch_lm_utils.external.store import INDEX_NAME, Index, Place, relative_path, staging
from torch_lm_utils.progress import progress
from torch_lm_utils.storage.atomic import atomic_file, copy_permissions, flush
from torch_lm_utils.storage.hashing import in_threads, tensor_digest
from torch_lm_utils.storage.manifest import (
    USUAL_NAME,
    Reference,
    encode_manifest,
    is_program,
    read_manifest,
    write_manifest,
)
from torch_lm_utils.storage.overwriting import Target
from torch_lm_utils.storage.safetensors_file import write_safetensors
from torch_lm_utils.storage.source import StrPath, local_path
from torch_lm_utils.storage.spec import TensorSpec
from torch_lm_utils.storage.tensor_map import TensorMap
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
    may save to one folder at once.

    Args:
        weights: Names and tensors, or a module, whose state dict is saved.
        path: The manifest to write, such as `model.weights.json`. An older manifest there is replaced.
        mode: How the weights are stored.
            `"separate"`: one file, `weight_<sha256>`, for each weight that the folder does not have yet.
            `"combined"`: one file with all of those weights, each aligned to 512 bytes.
            `"embedded"`: a complete safetensors file beside the manifest, which replaces that of an earlier
            embedded save. Nothing is shared, and `weight_dir` is ignored.
        weight_dir: The weight folder. The default is `weight/` beside the manifest.
        overwrite: Also replace a file that is not a manifest.

    Returns:
        A report of which tensors were written and which were reused.

    Raises:
        FileExistsError: Another kind of file is at `path`.
        ValueError: `mode` is unknown, `path` ends in `.safetensors`, or the manifest would exceed 64 MB.
        TypeError: `weights` holds something other than named tensors.
        UnsupportedError: A tensor is sparse, or has a dtype that safetensors lacks. Or `weights` is a
            quantised checkpoint other than plain int8 or int4.
        FormatError: The weight folder's `meta.json` is damaged or of a newer version.
    """
    tensors = weights.state_dict() if isinstance(weights, torch.nn.Module) else weights
    if not isinstance(tensors, Mapping):
        raise TypeError(f"weights must be a mapping or a module, got a {type(weights).__name__}")
    # A manifest has no metadata, and without its layouts a quantised file could be read as plain int4.
    if isinstance(tensors, TensorMap) and "torch_lm_utils.layouts" in tensors.metadata:
        raise UnsupportedError(
            "These weights are calibrated, or quantised as a GGUF or mlx file was, which a manifest cannot "
            "record. Use their folder as it is."
        )
    return save_with_program(tensors, Target(path, overwrite), mode, weight_dir, program=None)


def save_with_program(
    tensors: Mapping[str, torch.Tensor],
    target: Target,
    mode: Mode,
    weight_dir: StrPath | None,
    program: Path | IO[bytes] | None,
) -> SaveReport:
    """`save`, with the manifest put inside a copy of the archive `program` if there is one."""
    if mode not in get_args(Mode):
        raise ValueError(f"mode must be one of {get_args(Mode)}, got {mode!r}")
    manifest = manifest_path(target.path)
    folder = weight_folder(manifest, weight_dir)
    if manifest == folder / INDEX_NAME:
        raise ValueError(f"{manifest} is where the weights' index goes; give the manifest another name")
    if manifest.suffix == ".safetensors":
        raise ValueError(f"{manifest} would be a JSON manifest, so give it a name such as {USUAL_NAME}")
    target.check_file(partial(_is_saved_manifest, in_program=program is not None))
    weights = _Weights(tensors)
    if mode == "embedded":
        written = _save_embedded(weights, manifest, program)
    else:
        written = _save_shared(weights, manifest, program, folder, combined=mode == "combined")
    reused = weights.specs.keys() - written
    sizes = [sum(weights.specs[name].nbytes for name in names) for names in (written, reused)]
    return SaveReport(manifest, tuple(sorted(written)), tuple(sorted(reused)), *sizes)


def manifest_path(path: StrPath) -> Path:
    """The manifest's canonical path. Its entries' locations are relative to this path's folder."""
    manifest = local_path(path)
    if manifest.is_dir() or str(path).endswith("/"):
        raise IsADirectoryError(f"{manifest} is a folder; name a manifest, such as {USUAL_NAME} in it")
    return manifest.parent.resolve() / manifest.name


def weight_folder(manifest: Path, weight_dir: StrPath | None) -> Path:
    return (manifest.parent / "weight" if weight_dir is None else local_path(weight_dir)).resolve()


def embedded_files(manifest: Path) -> set[Path]:
    """The safetensors file that an embedded save wrote for the manifest now at this path, if any."""
    try:
        locations = {reference.location or "" for reference in read_manifest(manifest).values()}
    except (FileNotFoundError, FormatError):
        return set()
    return _embedded_among(locations, manifest)


def _embedded_among(locations: Iterable[str], manifest: Path) -> set[Path]:
    own = re.compile(re.escape(manifest.name) + r"\.[0-9a-f]{16}\.safetensors")
    return {manifest.with_name(location) for location in locations if own.fullmatch(location)}


def _is_saved_manifest(path: Path, in_program: bool) -> bool:
    """A manifest that was written by hand has no hashes, or has file ids."""
    try:
        references = read_manifest(path).values()
    except Error:
        return False
    return is_program(path) == in_program and all(entry.sha256 and entry.location for entry in references)


class _Weights:
    """Tensors by name, checked and hashed."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.tensors = dict(tensors)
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
        return encode_manifest(references)


def _memory(tensor: torch.Tensor) -> object:
    """A key that is equal for tied tensors, or None for an empty tensor."""
    view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return (tensor.device, tensor.data_ptr(), view) if tensor.numel() else None


def _save_embedded(weights: _Weights, manifest: Path, program: Path | IO[bytes] | None) -> set[str]:
    # The name depends on the contents, so the old manifest's file stays intact until the manifest changes.
    contents = [(name, weights.specs[name].fields(), digest) for name, digest in weights.digests.items()]
    path = manifest.with_name(f"{manifest.name}.{_short_digest(contents)}.safetensors")
    with staging(manifest.parent) as folder:
        offsets = write_safetensors(weights.tensors, folder / path.name)
        encoded = weights.manifest({name: Place(path.name, offset) for name, offset in offsets.items()}, ".")
        flush(folder / path.name)
        for replaced in embedded_files(manifest):
            copy_permissions(replaced, folder / path.name)
        with _removing_the_loser(manifest, path):
            (folder / path.name).replace(path)
            write_manifest(manifest, encoded, program)
    return set(offsets)


@contextmanager
def _removing_the_loser(manifest: Path, new: Path) -> Iterator[None]:
    """After the block, delete whichever embedded file the manifest does not refer to: its old one, or `new`.

    A hidden note lists both meanwhile, so that the next save can finish this if we are killed. No other file
    is touched, because one with a similar name may belong to a manifest that was renamed.
    """
    note = manifest.with_name(f".{manifest.name}.saving")
    rivals = embedded_files(manifest) | (set() if new.exists() else {new})
    if note.exists() and manifest.exists():
        rivals |= _embedded_among(note.read_text().splitlines(), manifest)
    with atomic_file(note) as staged:
        staged.write_text("\n".join(file.name for file in rivals))
    try:
        yield
    finally:
        for file in rivals - embedded_files(manifest):
            file.unlink(missing_ok=True)
        note.unlink()


def _save_shared(
    weights: _Weights, manifest: Path, program: Path | IO[bytes] | None, store: Path, combined: bool
) -> set[str]:
    names: dict[str, str] = {}
    for name, digest in weights.digests.items():
        names.setdefault(digest, name)
    with staging(store) as folder:
        index = Index(store)
        found = in_threads(
            lambda digest: index.find(digest, weights.specs[names[digest]].nbytes), names, "Checking"
        )
        places = {digest: place for digest, place in found.items() if place}
        new = {digest: weights.tensors[name] for digest, name in names.items() if digest not in places}
        places |= _write_combined(new, folder, manifest) if combined and new else _write_separate(new, folder)
        by_name = {name: places[digest] for name, digest in weights.digests.items()}
        encoded = weights.manifest(by_name, relative_path(store, manifest.parent))
        index.add(manifest, places)
        for file in list(folder.iterdir()):
            copy_permissions(store / file.name, file)
            file.replace(store / file.name)
        write_manifest(manifest, encoded, program)
    return {names[digest] for digest in new}


def _write_separate(tensors: Mapping[str, torch.Tensor], folder: Path) -> dict[str, Place]:
    def write(digest: str) -> Place:
        path = folder / f"weight_{digest}"
        with path.open("wb") as file:
            file.writelines(byte_blocks(tensors[digest]))
        flush(path)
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
    flush(path)
    return places


def _short_digest(contents: object) -> str:
    return hashlib.sha256(ascii(contents).encode()).hexdigest()[:16]
