"""Finding an adapter's files, and telling from their contents which reader they need."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError, FormatError
from torch_lm_utils.lora.base_facts import BaseFacts
from torch_lm_utils.lora.formats import gguf, litert, mlx, peft, tflite, torchtune
from torch_lm_utils.lora.formats.peft_config import CONFIG_FILE, PeftConfig
from torch_lm_utils.lora.raw_adapter import RawAdapter
from torch_lm_utils.storage.formats.json_file import check_not_lfs_pointer, read_json
from torch_lm_utils.storage.formats.pickle_file import is_pickle, unpickle
from torch_lm_utils.storage.sources.checkpoint import open_tensors
from torch_lm_utils.storage.sources.source import Source
from torch_lm_utils.storage.sources.tokenizer_files import read_tokenizer_files

MAX_TENSORS = 100_000
MAX_EXPANSION = 64
"""How many values a file may claim for each of its bytes. Pickles and flatbuffers can share their data."""

_PEFT_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
_USUAL_NAMES = (*_PEFT_NAMES, "adapters.safetensors", "adapter_model.pt")
_TORCHTUNE_NAME = re.compile(r"adapter_(model|[0-9]+)\.pt")


def read_source(source: Source, base: BaseFacts) -> tuple[RawAdapter, BaseFacts]:
    """The adapter in a file or folder of any format, and `base` or else what the folder says of the model."""
    with source.reading():
        settings = source.find(CONFIG_FILE)
        # PEFT and `Adapter.save` write more fields than torchtune, which also copies the model's config.
        is_torchtune = settings is not None and not read_json(settings).keys() & {"bias", "lora_parameters"}
        model_config = source.find("config.json") if is_torchtune else None
        if model_config and not base.given:
            fields = read_json(model_config)
            base = BaseFacts.read(fields if "model_type" in fields else None)

        # torchtune's original goes before its copy in PEFT's layout.
        path = source.file
        if path is None or path.name in (CONFIG_FILE, *_PEFT_NAMES):
            path = _torchtune_file(source) if is_torchtune else None
        raw = _read_file(path or _weights_file(source), settings, base)
        if model_config and path is None:
            torchtune.refuse_wrong_rows_of_copy(raw, base)
        if settings:  # Tokenizer files beside a loose weights file are not the adapter's.
            raw.tokenizer_files = {name: file.content for name, file in read_tokenizer_files(source).items()}
        return raw, base


def _read_file(path: Path, settings: Path | None, base: BaseFacts) -> RawAdapter:
    check_not_lfs_pointer(path)
    with path.open("rb") as file:
        start = file.read(8)
    if start[:4] == b"GGUF":
        raw = gguf.read(path, base)
    elif start[4:8] == b"TFL3" or path.suffix == ".tflite":  # litert-torch leaves the identifier out.
        named, modules = tflite.read(path)
        raw = (
            litert.read(named, str(path), modules) if modules else read_tensors(named, str(path), None, base)
        )
    else:
        tensors = unpickle(path) if is_pickle(path) else open_tensors(path)
        raw = read_tensors(tensors, str(path), settings, base)
    values = sum(tensor.numel() for parts in raw.modules.values() for tensor in parts.values())
    if values > MAX_EXPANSION * path.stat().st_size:
        raise FormatError(
            f"{path} claims {values:,} values, past the limit of {MAX_EXPANSION} for each byte."
        )
    return raw


def read_tensors(named: Mapping[Any, Any], origin: str, settings: Path | None, base: BaseFacts) -> RawAdapter:
    """A state dict in any layout. `settings` is the `adapter_config.json` beside it."""
    if len(named) > MAX_TENSORS:
        raise FormatError(f"{origin} has {len(named):,} tensors, and the limit is {MAX_TENSORS:,}.")
    tensors: dict[str, Tensor] = dict(named)
    if others := [repr(k) for k, v in tensors.items() if not (isinstance(k, str) and isinstance(v, Tensor))]:
        raise FormatError(f"{origin} is not a state dict: {listing(others)} are not named tensors.")
    if not tensors:
        raise AdapterError(f"{origin} has no tensors. Was it saved before the weights were gathered?")
    if any(map(litert.is_name, tensors)):
        return litert.read(tensors, origin, {})
    fields = read_json(settings) if settings else None
    if any(map(mlx.is_name, tensors)) or (fields and "fine_tune_type" in fields):
        return mlx.read(tensors, origin, fields, base)
    config = PeftConfig(fields or {}, str(settings))
    if any(map(torchtune.is_name, tensors)):
        return torchtune.read(tensors, origin, config, base)
    if fields is None and not any("lora" in name for name in tensors):
        raise AdapterError(
            f"{origin} has no LoRA tensors, only {listing(tensors)}. "
            "If it is a model, not an adapter, open it with load_model."
        )
    return peft.read(tensors, origin, config, base)


def _torchtune_file(source: Source) -> Path | None:
    """The last epoch's `.pt`, if it has torchtune's own names."""
    names = filter(_TORCHTUNE_NAME.fullmatch, source.names())
    latest = max(names, key=lambda name: (len(name), name), default=None)
    path = source.find(latest) if latest else None
    return path if path and any(torchtune.is_name(str(name)) for name in unpickle(path)) else None


def _weights_file(source: Source) -> Path:
    if source.file and source.file.name != CONFIG_FILE:
        return source.file
    for name in _USUAL_NAMES:
        if path := source.find(name):
            return path
    names = [name for name in source.names() if not name.startswith(".")]
    if "config.json" in names and CONFIG_FILE not in names:
        raise AdapterError(f"{source} is a model, not an adapter: open it with load_model.")
    candidates = [name for name in names if name.endswith((".safetensors", ".gguf", ".tflite"))]
    if len(candidates) > 1:
        raise AdapterError(
            f"{source} has several files that could be the adapter, {listing(candidates)}; give one."
        )
    if candidates and (path := source.find(candidates[0])):
        return path
    raise FileNotFoundError(
        f"{source} has no adapter weights: expected one of {', '.join(_USUAL_NAMES)}, and found "
        f"{listing(names) or 'no files'}. For a training run's folder, name a checkpoint with subfolder=."
    )
