"""Checking, flattening and relocating a saved model, and freeing the weights that none uses."""

from dataclasses import dataclass
from pathlib import Path

from torch_lm_utils.display import listing
from torch_lm_utils.errors import Error, FormatError
from torch_lm_utils.external import saving
from torch_lm_utils.external.side_files import model_side_files
from torch_lm_utils.external.store import INDEX_NAME, LOCK_NAME, WEIGHT_ID, Index, is_stored_weight, locked
from torch_lm_utils.storage.formats.manifest import (
    find_manifest,
    graph_checksums,
    is_program,
    manifest_text,
    read_manifest,
)
from torch_lm_utils.storage.formats.safetensors_file import tensors_file, write_safetensors
from torch_lm_utils.storage.hashing import file_digest, in_threads
from torch_lm_utils.storage.overwriting import Target
from torch_lm_utils.storage.sources.locator import FileIds, Locator, map_references
from torch_lm_utils.storage.sources.source import Source
from torch_lm_utils.storage.system import host
from torch_lm_utils.storage.system.paths import StrPath, local_path
from torch_lm_utils.storage.tensor_map import TensorMap


def verify(
    path: StrPath, *, weight_dir: StrPath | None = None, file_ids: FileIds = None, allow_outside: bool = False
) -> int:
    """Check that every weight of a manifest is present and matches its SHA-256.

    The arguments are as in `load`.

    Returns:
        The number of tensors whose hash was checked. An entry with no `sha256` is checked only for length.

    Raises:
        FileNotFoundError: There is no such manifest.
        FormatError: The manifest is invalid, or a weight is missing, too short, changed or not allowed.
    """
    return _SavedModel(path, weight_dir, file_ids, allow_outside).verify()


def inline(
    path: StrPath,
    out: StrPath,
    *,
    weight_dir: StrPath | None = None,
    file_ids: FileIds = None,
    allow_outside: bool = False,
    overwrite: bool = False,
) -> None:
    """Verify a manifest's tensors, and write them all to one ordinary safetensors file, `out`.

    `overwrite` is as in `save_tensors`, and the other arguments are as in `load`.

    Raises:
        FileExistsError: Another kind of file is at `out`.
        FileNotFoundError, FormatError: As in `verify`. Nothing is written.
        ValueError: `out` is the manifest or one of its weight files.
    """
    model = _SavedModel(path, weight_dir, file_ids, allow_outside)
    if local_path(out).resolve() in {model.manifest.resolve(), *model.files.values()}:
        raise ValueError(f"{out} is a file of the model being read; give another name")
    tensors = model.tensors()
    with tensors_file(tensors, out, tensors.metadata, overwrite) as staged:
        model.verify()
        write_safetensors(tensors, staged, tensors.metadata)


def move(
    path: StrPath,
    new_path: StrPath,
    *,
    weight_dir: StrPath | None = None,
    new_weight_dir: StrPath | None = None,
    file_ids: FileIds = None,
    allow_outside: bool = False,
    overwrite: bool = False,
) -> saving.SaveReport:
    """Move a manifest and its weights, even to another file system.

    The model is verified and saved again in the same mode, with a copy of any config and tokenizer beside
    it. Only then is the old manifest removed. The old weights stay until `prune`, as a copy of the manifest
    may need them. `path`, `weight_dir`, `file_ids` and `allow_outside` find the old model, as in `load`.

    Args:
        new_path: The manifest's new path.
        new_weight_dir: The new weight folder. The default is `weight/` beside `new_path`.
        overwrite: Replace another file at `new_path`, and a config that nothing else there uses.

    Raises:
        FileExistsError: `new_path` holds something else, or its folder has another model's config.
        FileNotFoundError, FormatError: As in `verify`. Nothing has changed.
    """
    model = _SavedModel(path, weight_dir, file_ids, allow_outside)
    old = model.manifest
    program = old if is_program(old) else None
    source = Source(old.parent)
    with source.reading():
        side_files = {} if program else model_side_files(source)
    destination = _MoveDestination(Target(new_path, overwrite), program, side_files, original=old)
    destination.check()
    model.verify()
    report = saving.save_to(destination, model.tensors(), _mode(set(model.files.values())), new_weight_dir)
    # Not ==: where a file system ignores case, two spellings are one file.
    if old.is_symlink() or not old.samefile(report.manifest):
        host.remove(old)
    return report


def prune(weight_dir: StrPath) -> int:
    """Delete the weights that no manifest uses any more.

    A weight stays if it is used by a manifest or a program that was saved with this folder and is still
    there, or that lies beside one of those, beside this folder or in it. Manifests that were copied or moved
    anywhere else are not seen, so put a copy of them beside the folder first.

    Args:
        weight_dir: The weight folder. For embedded weights, it is the folder of their manifests.

    Returns:
        The number of bytes that were freed.

    Raises:
        FileNotFoundError: There is no such folder.
        FormatError: The folder's `meta.json` is damaged or of a newer version. Nothing is deleted.
        PermissionError: On Windows, one of those weights is still mapped. Nothing is deleted.
    """
    store = local_path(weight_dir).resolve()
    if not store.is_dir():
        raise FileNotFoundError(f"{store} is not a folder of weights")
    if not any(map(is_stored_weight, store.iterdir())):
        return 0  # Not even a lock is left in such a folder.
    with locked(store):
        index = Index(store)
        folders = {store, store.parent, *(manifest.parent.resolve() for manifest in index.manifests())}
        used = {weight_id for folder in folders for weight_id in _weights_used_in(folder)}
        candidates = {*map(store.joinpath, index.files()), *store.glob("*.safetensors")}
        weights = filter(is_stored_weight, candidates)
        unused = [path for path in weights if used.isdisjoint(WEIGHT_ID.findall(path.name))]
        for path in unused:
            host.check_replaceable(path)
        freed = sum(path.stat().st_size for path in unused)
        index.forget({path.name for path in unused})
        for path in unused:
            host.remove(path)
    return freed


def _weights_used_in(folder: Path) -> set[str]:
    """By searching the text, so that a damaged or newer manifest keeps its weights too."""
    used: set[str] = set()
    for path in folder.iterdir() if folder.is_dir() else ():
        if not path.is_file() or path.name == LOCK_NAME:  # Windows lets nobody read a lock that is held.
            continue
        text = manifest_text(path).decode(errors="replace")
        if path.name != INDEX_NAME or "hash_to_weight_file" not in text:
            used.update(WEIGHT_ID.findall(text))
    return used


@dataclass(frozen=True, kw_only=True)
class _MoveDestination(saving.Destination):
    original: Path

    def may_replace(self, path: Path) -> bool:
        """Whether it is the model that is being moved, as after a move that was interrupted."""
        try:
            return path.samefile(self.original) or _contents(path) == _contents(self.original)
        except Error:
            return False


def _contents(path: Path) -> object:
    """Equal for manifests of the same tensors and graph. A tensor with no hash equals no other."""
    references, metadata = read_manifest(path)
    tensors = {name: (entry.spec, entry.sha256 or path) for name, entry in references.items()}
    return tensors, metadata, graph_checksums(path)


class _SavedModel:
    """A manifest, and the file that each of its tensors is in."""

    def __init__(
        self, path: StrPath, weight_dir: StrPath | None, file_ids: FileIds, allow_outside: bool
    ) -> None:
        self.manifest = saving.manifest_path(find_manifest(path))
        self.references, self._metadata = read_manifest(self.manifest)
        locator = Locator(self.manifest.parent, weight_dir, file_ids, allow_outside)
        self.files = locator.locate_all(self.references, self.manifest)

    def tensors(self) -> TensorMap:
        return TensorMap(str(self.manifest), (), map_references(self.references, self.files), self._metadata)

    def verify(self) -> int:
        spans = {
            name: (self.files[name], reference.offset, reference.spec.nbytes)
            for name, reference in self.references.items()
            if reference.sha256
        }
        digests = in_threads(lambda span: file_digest(*span), set(spans.values()), "Verifying")
        changed = [name for name, span in spans.items() if digests[span] != self.references[name].sha256]
        if changed:
            listed = listing([f"{name!r} in {self.files[name]}" for name in changed], limit=20)
            raise FormatError(
                f"{self.manifest}: {len(changed):,} of {len(spans):,} tensors do not match their sha256 "
                f"hash: {listed}. Restore the files, or save the model again"
            )
        return len(spans)


def _mode(files: set[Path]) -> saving.Mode:
    if len(files) == 1 and next(iter(files)).suffix == ".safetensors":
        return "embedded"
    return "combined" if any(file.name.endswith(saving.COMBINED_SUFFIX) for file in files) else "separate"
