"""Reading and writing one safetensors file: a little-endian u64 N, N bytes of JSON, then the data.

We pad the JSON with at least eight spaces, to the end of a page. The safetensors library pads it with fewer,
so the padding also tells our files from others, without a mark in the user's metadata.
"""

import json
import mmap
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from torch_lm_utils.errors import Error, FormatError
from torch_lm_utils.progress import progress
from torch_lm_utils.storage.formats.json_file import check_not_lfs_pointer
from torch_lm_utils.storage.hashing import tensor_digest
from torch_lm_utils.storage.overwriting import Target, stamps
from torch_lm_utils.storage.spec import TensorSpec
from torch_lm_utils.storage.system.paths import StrPath
from torch_lm_utils.storage.system.region import MappedFile, Region, map_bytes
from torch_lm_utils.storage.system.staging import file_names
from torch_lm_utils.storage.tensor_map import StoredTensor, TensorMap
from torch_lm_utils.storage.transfer import byte_blocks

MAX_HEADER_BYTES = 100_000_000
"""The format's own limit."""

_METADATA = "__metadata__"
_OUR_KEYS, _FILES = "torch_lm_utils.", "torch_lm_utils.files"
_PADDING = b" " * 8
_CACHE_LINE = 64
_OTHER_FORMATS = {
    b"GGUF": "a GGUF file; open it with load_model or load_adapter",
    b'{"version"': "JSON; to open a manifest, end its name in .json",
    b"<!DOCTYPE": "a web page; download the file itself",
    b"<!doctype": "a web page; download the file itself",
}


def map_safetensors(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """A file's tensors, sorted by name, and its metadata."""
    file, region = MappedFile(path), map_bytes(path)
    data_start = 8 + int.from_bytes(region[:8].tobytes(), "little")
    try:
        with safe_open(path, "numpy"):  # The library validates the file, but gives no offsets.
            header = json.loads(region[8:data_start].tobytes())
    except (SafetensorError, ValueError, RecursionError) as error:
        check_not_lfs_pointer(path)
        raise FormatError(f"{path} {_diagnose(region, data_start, error)}") from None
    metadata = header.pop(_METADATA, None) or {}
    stored = {}
    for name, entry in sorted(header.items()):
        where = f"{path}: tensor {name!r}"
        if not isinstance(entry, dict):
            raise FormatError(f"{where} must be a JSON object")
        spec, (begin, end) = TensorSpec.parse(entry, where), entry["data_offsets"]
        stored[name] = StoredTensor(spec, region[data_start + begin : data_start + end], file)
    return stored, metadata


def _diagnose(region: Region, data_start: int, error: Exception) -> str:
    start = region[:16].tobytes()
    for magic, description in _OTHER_FORMATS.items():
        if start.startswith(magic):
            return f"is not a safetensors file but {description}"
    has_header = start[8:9] == b"{"
    if has_header and data_start - 8 > MAX_HEADER_BYTES:
        return f"has a header of {data_start - 8:,} bytes, and the limit is {MAX_HEADER_BYTES:,}"
    if len(region) <= 8 or (has_header and data_start > len(region)) or "not fully covered" in str(error):
        return (
            f"is incomplete or damaged: its {len(region):,} bytes are not what its header calls for. "
            "If a download or copy was cut short, delete the file and get it again"
        )
    return f"is not a valid safetensors file: {str(error)[:300]}"


def save_tensors(
    tensors: Mapping[str, torch.Tensor],
    path: StrPath,
    *,
    metadata: Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> None:
    """Write tensors to an ordinary safetensors file, atomically.

    The data starts on a page boundary, and each tensor whose size is a multiple of 64 bytes is aligned to 64.

    Args:
        tensors: Names and tensors, which may be non-contiguous or on any device. They are copied 10 MiB at a
            time. Tied tensors are written once for each name, because the format cannot share bytes.
        path: The file to write. Replacing one that is mapped is safe, or on Windows refused.
        metadata: Strings to store in the header. By default those of `tensors`, if that is a `TensorMap`.
        overwrite: Replace any file. By default only one from `save_tensors` is replaced, or a safetensors
            file whose tensors are all saved again unchanged.

    Raises:
        FileExistsError: Another file is at `path`.
        TypeError: `tensors` is not a mapping of names to tensors, or `metadata` is not all strings.
        UnsupportedError: A tensor is sparse, or has a dtype that safetensors lacks, such as complex128.
        ValueError: A tensor is on the meta device, or the header would exceed 100 MB.
        OSError: The file cannot be written. An existing one is left as it was.
    """
    metadata = metadata_of(tensors) if metadata is None else metadata
    with tensors_file(tensors, path, metadata, overwrite) as staged:
        write_safetensors(tensors, staged, metadata)


def tensors_file(
    tensors: Mapping[str, torch.Tensor], path: StrPath, metadata: Mapping[str, str], overwrite: bool
) -> AbstractContextManager[Path]:
    """Check `path` as `save_tensors` does, and give the place at which to write the file."""
    return target_for(tensors, path, overwrite).file(partial(_may_replace, tensors, metadata))


def metadata_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """What a copy of an opened file has to keep. Quantised and mlx weights are misread without it."""
    metadata = tensors.metadata if isinstance(tensors, TensorMap) else {}
    return {key: value for key, value in metadata.items() if key != _FILES}


def target_for(tensors: Mapping[str, torch.Tensor], path: StrPath, overwrite: bool) -> Target:
    """Where to save tensors. The files that a `TensorMap` was opened from are not replaced unasked."""
    sources = tensors._paths if isinstance(tensors, TensorMap) else ()
    return Target(path, overwrite, stamps(*sources))


def _may_replace(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str], path: Path) -> bool:
    """Whether we wrote the file with the same kind of metadata, or nothing in it would be lost."""
    try:
        stored, old_metadata = map_safetensors(path)
    except Error:
        return False
    if _kind(old_metadata) != _kind(metadata):
        return False
    return is_ours(path) or all(
        name in tensors and tensor_digest(tensors[name]) == tensor_digest(old.tensor())
        for name, old in stored.items()
    )


def _kind(metadata: Mapping[str, str]) -> set[str]:
    """Sessions, models and adapters have keys of their own."""
    return {key for key in metadata if key.startswith(_OUR_KEYS)}


def is_ours(path: Path) -> bool:
    """Whether a safetensors file has our padding."""
    region = map_bytes(path)
    data_start = 8 + int.from_bytes(region[:8].tobytes(), "little")
    return data_start % 4096 == 0 and region[data_start - len(_PADDING) : data_start].tobytes() == _PADDING


def folder_metadata(weights: Path) -> dict[str, str]:
    """For the weights of a model or an adapter, which are written last. It lists the files of the save."""
    return {"format": "pt", _FILES: json.dumps([weights.name, *file_names(weights.parent)])}


def saved_files(weights_name: str, folder: Path) -> list[str]:
    """The files that `folder_metadata` listed, or none if the folder's weights are not ours."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        _, metadata = map_safetensors(folder / weights_name)
        if is_ours(folder / weights_name):
            return list(map(str, json.loads(metadata[_FILES])))
    return []


def write_safetensors(
    tensors: Mapping[str, torch.Tensor], path: Path, metadata: Mapping[str, str] | None = None
) -> dict[str, int]:
    """Write the file, and give each tensor's offset from its start."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"expected a mapping from names to tensors, got a {type(tensors).__name__}")
    specs = {name: TensorSpec.of(name, tensor) for name, tensor in tensors.items()}
    # The format allows no padding between tensors, so those that keep the alignment go first.
    order = sorted(specs, key=lambda name: (-_alignment(specs[name].nbytes), name))
    header = _header({name: specs[name] for name in order}, metadata)
    offsets = {}
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in progress(order, "Writing"):
            offsets[name] = file.tell()
            file.writelines(byte_blocks(tensors[name]))
    return offsets


def _alignment(nbytes: int) -> int:
    """The largest power of two, up to a cache line, that divides `nbytes`."""
    return min(nbytes & -nbytes, _CACHE_LINE) or _CACHE_LINE


def _header(specs: Mapping[str, TensorSpec], metadata: Mapping[str, str] | None) -> bytes:
    """The JSON, padded so that the data starts on a page."""
    if _METADATA in specs:
        raise ValueError(f"safetensors reserves the name {_METADATA!r}; rename that tensor")
    for key, value in (metadata or {}).items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"metadata must map strings to strings, got {key!r}: {value!r}")
    entries: dict[str, object] = {_METADATA: dict(metadata)} if metadata else {}
    offset = 0
    for name, spec in specs.items():
        entries[name] = {**spec.fields(), "data_offsets": [offset, offset + spec.nbytes]}
        offset += spec.nbytes
    header = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode() + _PADDING
    header += b" " * (-(8 + len(header)) % mmap.PAGESIZE)
    if len(header) > MAX_HEADER_BYTES:
        raise ValueError(f"names and metadata take {len(header):,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    return header
