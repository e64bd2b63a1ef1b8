"""Finding the tensors of a source: one safetensors or `.bin` file, shards with an index, or a manifest."""

import re
import reprlib
from pathlib import Path

from torch_lm_utils.errors import FormatError, UnsupportedError
from torch_lm_utils.progress import progress
from torch_lm_utils.storage.formats.json_file import read_json
from torch_lm_utils.storage.formats.manifest import USUAL_NAME, read_manifest
from torch_lm_utils.storage.formats.pickle_file import is_pickle, map_pickle
from torch_lm_utils.storage.formats.safetensors_file import map_safetensors
from torch_lm_utils.storage.sources.locator import Locator, map_references
from torch_lm_utils.storage.sources.source import Source
from torch_lm_utils.storage.system.paths import StrPath
from torch_lm_utils.storage.tensor_map import StoredTensor, TensorMap

UNFINISHED = (".incomplete", ".part", "-partial", ".crdownload")
"""The suffixes of downloads that are still in progress."""

_USUAL_NAMES = ("model.safetensors", "model.safetensors.index.json", USUAL_NAME)
_PICKLED_NAMES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_SHARD = re.compile(r".*-\d+-of-\d+\.(safetensors|bin)")
_PICKLES = (".bin", ".pt", ".pth")


def open_tensors(
    source: StrPath | Source,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    weight_dir: StrPath | None = None,
    allow_outside: bool = False,
) -> TensorMap:
    """Memory-map a checkpoint's tensors. Their values are read from disk only when they are used.

    Args:
        source: A safetensors file, a `torch.save` state dict, a shard index, a manifest from `external.save`,
            a folder, or a hub id such as `"owner/name"`. In a folder or on the hub, the first of these is
            opened: `model.safetensors`, its shard index, `model.weights.json`, the only other safetensors
            index or file, `pytorch_model.bin`, its shard index.
        revision: A branch, tag or commit on the hub.
        subfolder: A folder inside the source.
        weight_dir: For a manifest, the folder with its weights, as in `external.load`.
        allow_outside: For a manifest, whether it may read files anywhere, as in `external.load`.

    Returns:
        A read-only mapping from names to CPU tensors.

    Raises:
        FileNotFoundError: The source is missing or has no weights, or the hub does not have it, denies access
            or cannot be reached. A missing shard is both this and a `FormatError`.
        FormatError: A file is damaged, incomplete, over a limit, a Git LFS pointer, or a pickle that would
            run code. Or the folder has several checkpoints.
        UnsupportedError: The folder has only GGUF weights or a pickle of another name, or a tensor's dtype
            does not exist in torch, as with 6-bit floats.
        OSError: The file system cannot map files.
    """
    if not isinstance(source, Source):
        source = Source(source, revision=revision, subfolder=subfolder)
    with source.reading():
        return _open(source, weight_dir, allow_outside)


def is_weights_name(name: str) -> bool:
    """Whether `open_tensors` would treat a file of this name as a folder's weights, or a shard of them."""
    is_safetensors = name.endswith((".safetensors", ".safetensors.index.json")) and not name.startswith(".")
    return is_safetensors or name in (USUAL_NAME, *_PICKLED_NAMES)


def _open(source: Source, weight_dir: StrPath | None, allow_outside: bool) -> TensorMap:
    path = source.file or _weights_file(source)
    if path.suffix.lower() not in (".json", ".pt2"):
        return TensorMap(str(source), [path], *_map_file(path))
    index = read_json(path) if path.suffix.lower() == ".json" else {}
    if "weight_map" in index:
        return _open_shards(source, path, index["weight_map"])
    references, metadata = read_manifest(path)
    if source.is_on_hub and weight_dir is None:
        for location in progress(sorted({entry.location or "" for entry in references.values()}), "Finding"):
            source.find(location)  # This downloads it.
    files = Locator(path.parent, weight_dir, allow_outside=allow_outside).locate_all(references, path)
    return TensorMap(str(source), [path, *files.values()], map_references(references, files), metadata)


def _map_file(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    return map_pickle(path) if is_pickle(path) else map_safetensors(path)


def _weights_file(source: Source) -> Path:
    for name in _USUAL_NAMES:
        if path := source.find(name):
            return path
    # macOS leaves a hidden "._" twin of each file on some drives.
    names = [name for name in source.names() if not name.startswith(".")]
    indexes = [name for name in names if name.endswith(".safetensors.index.json")]
    candidates = indexes or [name for name in names if name.endswith(".safetensors")]
    if any(map(_SHARD.fullmatch, candidates)):
        raise FileNotFoundError(f"{source} has shards but no {_USUAL_NAMES[1]}; download that file too")
    if len(candidates) > 1:
        raise FormatError(f"{source} has several checkpoints, {reprlib.repr(candidates)}; give one's path")
    for name in (*candidates, *_PICKLED_NAMES):
        if path := source.find(name):
            return path
    raise _no_weights(source, names)


def _no_weights(source: Source, names: list[str]) -> Exception:
    for name in names:
        if name.endswith(UNFINISHED):
            return FileNotFoundError(f"{source} has no weights, and the download of {name!r} is incomplete")
    for name in names:
        if _SHARD.fullmatch(name):
            return FileNotFoundError(f"{source} has shards but no {_PICKLED_NAMES[1]}; download that too")
        if name.endswith(".gguf"):
            return UnsupportedError(f"{source} has only GGUF weights; give {name!r} to load_model")
        if name.endswith(_PICKLES) and name != "training_args.bin":
            return UnsupportedError(
                f"{source} has {name!r}, but no safetensors file or {_PICKLED_NAMES[0]}; give the file's path"
            )
    expected = ", ".join((*_USUAL_NAMES, _PICKLED_NAMES[0]))
    return FileNotFoundError(f"{source} has no weights: expected one of {expected}, or a GGUF file")


def _open_shards(source: Source, index: Path, weight_map: object) -> TensorMap:
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise FormatError(f"{index}: weight_map must give a file name for each tensor name")
    shards, paths = {}, [index]
    metadata: dict[str, str] = {}
    for file in sorted(set(weight_map.values())):
        if Path(file).anchor or ".." in Path(file).parts:
            raise FormatError(f"{index} names the shard {file!r}, which is outside its folder")
        if (path := source.find(file)) is None:
            raise MissingShardError(f"{index} names the shard {file!r}, which is missing; download it")
        shards[file], shard_metadata = _map_file(path)
        metadata |= shard_metadata
        paths.append(path)
    for name, file in weight_map.items():
        if name not in shards[file]:
            raise FormatError(f"{index} puts tensor {name!r} in {file!r}, which lacks it; get both again")
    # transformers loads every tensor of a shard, listed or not. Where two shards have one, the index decides.
    stored = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    stored |= {name: shards[file][name] for name, file in weight_map.items()}
    return TensorMap(str(source), paths, dict(sorted(stored.items())), metadata)


class MissingShardError(FormatError, FileNotFoundError):
    """A checkpoint is incomplete because a file is missing, so it can be caught as either."""
