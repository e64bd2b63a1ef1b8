"""Reading a state dict that `torch.save` wrote, such as `pytorch_model.bin`, without running code from it."""

import reprlib
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from torch_lm_utils.errors import FormatError
from torch_lm_utils.storage.formats.json_file import check_not_lfs_pointer
from torch_lm_utils.storage.spec import TensorSpec
from torch_lm_utils.storage.system.paths import leading_bytes
from torch_lm_utils.storage.system.region import MappedFile
from torch_lm_utils.storage.tensor_map import StoredTensor
from torch_lm_utils.storage.transfer import flat_bytes

PICKLED = "pickled"
"""A key in the metadata of tensors that came from such a file."""

_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
_MODEL_KEYS = {"model", "module", "state_dict", "model_state_dict"}


def is_pickle(path: Path) -> bool:
    """Whether the file starts as those of `torch.save` do: as a zip archive or, in old ones, a pickle."""
    check_not_lfs_pointer(path)
    start = leading_bytes(path, 9)
    # A safetensors file starts with a length, which can be any bytes, and then JSON.
    return start.startswith((_ZIP, _PICKLE)) and start[8:] != b"{"


def unpickle(path: Path, *, mapped: bool = False) -> Mapping[Any, Any]:
    """The mapping in the file. With `mapped`, its tensors are views of the file if its format allows."""
    check_not_lfs_pointer(path)
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped and _can_map(path))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise FormatError(
            f"{path} is an incomplete or damaged file of torch.save, or holds more than tensors, which could "
            f"run code if loaded ({type(error).__name__}). Get the file again, or save it as safetensors."
        ) from error
    if not isinstance(contents, Mapping):
        raise FormatError(f"{path} holds a {type(contents).__name__}; expected a state dict.")
    return contents


def map_pickle(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """A file's tensors, sorted by name, and metadata. Tensors that share bytes in the file still do."""
    file = MappedFile(path)
    contents, metadata = _model_state(unpickle(path, mapped=True), path)
    is_mapped = _can_map(path)
    for name, value in contents.items():
        if not isinstance(name, str) or not isinstance(value, torch.Tensor) or value.is_meta:
            raise FormatError(f"{path} is not a state dict: {reprlib.repr(name)} is no tensor with values.")
    specs = {name: TensorSpec.of(name, tensor) for name, tensor in sorted(contents.items())}
    # Non-contiguous tensors are copied. With a stride of 0, a tiny file could demand any amount of memory.
    copied = sum(tensor.nbytes for tensor in contents.values() if not tensor.is_contiguous())
    if copied > 2 * path.stat().st_size:
        raise FormatError(f"{path} claims {copied:,} bytes of strided tensors, over twice its own size.")
    stored = {}
    for name, spec in specs.items():
        plain = contents[name].resolve_conj().resolve_neg().contiguous()
        stored[name] = StoredTensor(spec, flat_bytes(plain).numpy(), file if is_mapped else None)
    return stored, metadata | {PICKLED: "by torch.save"}


def _model_state(contents: Mapping[Any, Any], path: Path) -> tuple[Mapping[Any, Any], dict[str, str]]:
    """Of a training checkpoint, the model's state dict, and as metadata the numbers and strings beside it."""
    nested = [key for key, value in contents.items() if _is_state_dict(value)]
    keys = [key for key in nested if key in _MODEL_KEYS]
    if not keys and not any(isinstance(value, torch.Tensor) and value.ndim for value in contents.values()):
        keys = nested
    if not keys:
        return contents, {}
    if len(keys) > 1:
        raise FormatError(f"{path} has several state dicts, {reprlib.repr(keys)}. Save one of them alone.")
    metadata = {
        str(key): str(value) for key, value in contents.items() if isinstance(value, str | int | float)
    }
    return contents[keys[0]], metadata


def _is_state_dict(value: object) -> bool:
    return isinstance(value, Mapping) and any(isinstance(item, torch.Tensor) for item in value.values())


def _can_map(path: Path) -> bool:
    """Whether it is an uncompressed zip. torch would map compressed bytes as if they were the values."""
    if leading_bytes(path, len(_ZIP)) != _ZIP:
        return False
    with zipfile.ZipFile(path) as archive:
        return all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())
