"""Checking, flattening and relocating a saved model."""

from collections.abc import Mapping
from pathlib import Path

from torch_lm_utils.errors import FormatError
from torch_lm_utils.external import saving
from torch_lm_utils.external.store import INDEX_NAME, Index, locked
from torch_lm_utils.storage.hashing import file_digest, in_threads
from torch_lm_utils.storage.locator import FileIds, Locator
from torch_lm_utils.storage.manifest import Reference, find_manifest, is_program, read_manifest
from torch_lm_utils.storage.overwriting import Target
from torch_lm_utils.storage.safetensors_file import save_tensors
from torch_lm_utils.storage.source import StrPath, local_path
from torch_lm_utils.storage.tensor_map import TensorMap

_NAMED_TENSORS = 20


def verify(
    path: StrPath, *, weight_dir: StrPath | None = None, file_ids: FileIds = None, allow_outside: bool = False
) -> int:
    """Check that every weight of a manifest is present and matches its SHA-256.

    Args:
        path: A manifest, a folder with `model.weights.json`, or a program from `externalize`.
        weight_dir: A folder to look for the weights in first, as in `load`.
        file_ids: The files of entries that have only a `file_id`, as in `load`.
        allow_outside: Whether the manifest may read files anywhere, as in `load`.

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
    """Verify a manifest's tensors, and write them all to one ordinary safetensors file.

    Args:
        path: A manifest, a folder with `model.weights.json`, or a program from `externalize`.
        out: The file to write.
        weight_dir: A folder to look for the weights in first, as in `load`.
        file_ids: The files of entries that have only a `file_id`, as in `load`.
        allow_outside: Whether the manifest may read files anywhere, as in `load`.

    Raises:
        FileNotFoundError, FormatError: As in `verify`. Nothing is written.
        ValueError: `out` is the manifest or one of its weight files.
    """
    model = _SavedModel(path, weight_dir, file_ids, allow_outside)
    if local_path(out).resolve() in {model.manifest.resolve(), *model.files.values()}:
        raise ValueError(f"{out} is a file of the model being read; give another name")
    model.verify()
    save_tensors(model.tensors(), out, overwrite=overwrite)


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

    The model is verified and saved again in the same mode. Only then is the old manifest removed, with those
    of its weight files that no other model was saved with. A manifest that was copied by hand does not count
    as another model, so it can lose its weights.

    Args:
        path: A manifest, a folder with `model.weights.json`, or a program from `externalize`.
        new_path: Its new path.
        weight_dir: A folder to look for the old weights in first, as in `load`.
        new_weight_dir: The new weight folder. The default is `weight/` beside `new_path`.
        file_ids: The files of entries that have only a `file_id`, as in `load`.
        allow_outside: Whether the manifest may read files anywhere, as in `load`.

    Returns:
        The report of the new save.

    Raises:
        FileExistsError: `new_path` exists, and is not a manifest of the same tensors.
        FileNotFoundError, FormatError: As in `verify`. Nothing has changed.
    """
    model = _SavedModel(path, weight_dir, file_ids, allow_outside)
    old, new, files = model.manifest, saving.manifest_path(new_path), set(model.files.values())
    Target(new, overwrite).check_file(lambda file: _holds(file, model.references))
    model.verify()
    embedded, program = saving.embedded_files(old), old if is_program(old) else None
    report = saving.save_with_program(
        model.tensors(), Target(new, overwrite=True), _mode(files), new_weight_dir, program
    )

    stores = {file.parent for file in files if (file.parent / INDEX_NAME).is_file()}
    # Not ==: where a file system ignores case, two spellings are one file.
    if old.samefile(new) and not old.is_symlink():
        stores.discard(saving.weight_folder(new, new_weight_dir))
    else:
        for file in (old, *embedded):
            file.unlink(missing_ok=True)
    for store in stores:
        with locked(store):
            Index(store).remove(old, {file.name for file in files if file.parent == store})
    return report


class _SavedModel:
    """A manifest, and the file that each of its tensors is in."""

    def __init__(
        self, path: StrPath, weight_dir: StrPath | None, file_ids: FileIds, allow_outside: bool
    ) -> None:
        self.manifest = saving.manifest_path(find_manifest(path))
        self.references = read_manifest(self.manifest)
        self._locator = Locator(self.manifest.parent, weight_dir, file_ids, allow_outside)
        self.files = {
            name: self._locator.locate(reference, f"{self.manifest}: tensor {name!r}")
            for name, reference in self.references.items()
        }

    def tensors(self) -> TensorMap:
        return TensorMap(str(self.manifest), self._locator.map(self.references, self.manifest), {})

    def verify(self) -> int:
        spans = {
            name: (self.files[name], reference.offset, reference.spec.nbytes)
            for name, reference in self.references.items()
            if reference.sha256
        }
        digests = in_threads(lambda span: file_digest(*span), set(spans.values()), "Verifying")
        if changed := [name for name, span in spans.items() if digests[span] != self.references[name].sha256]:
            listed = ", ".join(f"{name!r} in {self.files[name]}" for name in changed[:_NAMED_TENSORS])
            raise FormatError(
                f"{self.manifest}: {len(changed):,} of {len(spans):,} tensors do not match their sha256 "
                f"hash: {listed}. Restore the files, or save the model again"
            )
        return len(spans)


def _holds(manifest: Path, references: Mapping[str, Reference]) -> bool:
    """Whether a file is a manifest of the same tensors, as after a move that was interrupted."""
    try:
        found = read_manifest(manifest)
    except FormatError:
        return False
    return found.keys() == references.keys() and all(
        each.sha256 and (each.spec, each.sha256) == (references[name].spec, references[name].sha256)
        for name, each in found.items()
    )


def _mode(files: set[Path]) -> saving.Mode:
    if len(files) == 1 and next(iter(files)).suffix == ".safetensors":
        return "embedded"
    return "combined" if any(file.name.endswith(saving.COMBINED_SUFFIX) for file in files) else "separate"
