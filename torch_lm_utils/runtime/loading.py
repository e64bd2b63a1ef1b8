"""From a folder or a hub id to a `Model`."""

import re
import warnings
from functools import cache
from pathlib import Path

import torch

from torch_lm_utils import native
from torch_lm_utils.decoder.backends.base import Backend
from torch_lm_utils.decoder.backends.cuda_graphs import GraphBackend
from torch_lm_utils.decoder.backends.eager import TorchBackend
from torch_lm_utils.decoder.backends.native import NativeBackend
from torch_lm_utils.errors import FormatError, UnsupportedError
from torch_lm_utils.models.checkpoint import read_weights
from torch_lm_utils.models.config_file import parse_config
from torch_lm_utils.models.weights import Weights, check_quantize
from torch_lm_utils.runtime.base_model import BaseModel
from torch_lm_utils.runtime.model import Model
from torch_lm_utils.storage import open_tensors
from torch_lm_utils.storage.json_file import read_json
from torch_lm_utils.storage.source import Source, StrPath
from torch_lm_utils.storage.tokenizer_files import (
    SLOW_VOCABULARY_FILES,
    TOKENIZER_FILES,
    read_tokenizer_files,
)
from torch_lm_utils.text.assets import TextAssets

# Any of these may be given in place of its folder. Any other file is taken to hold all the weights.
_SIDE_FILES = ("config.json", *TOKENIZER_FILES, *SLOW_VOCABULARY_FILES)
_SHARD_OR_TEXT = re.compile(r".*(-\d+-of-\d+\.safetensors|\.md|\.txt)")


def load_model(
    source: StrPath,
    *,
    quantize: str | None = None,
    device: str | torch.device = "cpu",
    backend: str = "auto",
    cuda_graphs: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    weight_dir: StrPath | None = None,
) -> Model:
    """Map a Hugging Face checkpoint as it is. No weight is read until it is used, quantised or moved.

    Args:
        source: A hub id, a folder, one of the folder's files, or a manifest with `config.json` beside it.
        quantize: `"int8"` or `"int4"`, to quantise the weights while loading.
        device: `"cpu"`, `"cuda"` or `"mps"`.
        backend: `"native"`, `"torch"`, or `"auto"` for the first of those that can run on `device`.
        cuda_graphs: Replay each decode step as a CUDA graph.
        revision, subfolder: A branch, tag or commit on the hub, and a folder inside the source.
        weight_dir: Where a manifest's weights are, if not beside it.

    Raises:
        FileNotFoundError: The source, or a file that it needs, is missing.
        FormatError: A file is damaged, or the config disagrees with the weights.
        UnsupportedError: The model cannot be run exactly, or the device or backend is not available.
    """
    check_quantize(quantize)
    device = _checked_device(device)
    backend_type = _backend_type(backend, device, cuda_graphs)
    files = Source(source, revision=revision, subfolder=subfolder)
    with files.reading():
        weights, assets = _read_checkpoint(files, weight_dir)
    runner = backend_type(weights.config)
    return Model(str(source), BaseModel(weights.quantized(quantize).to(device), assets, runner))


def _read_checkpoint(files: Source, weight_dir: StrPath | None) -> tuple[Weights, TextAssets]:
    config_path = _find_config(files)
    fields = read_json(config_path)
    config = parse_config(fields, str(config_path))
    if files.file and (files.file.name in _SIDE_FILES or _SHARD_OR_TEXT.fullmatch(files.file.name)):
        files = Source(files.file.parent)
    tensors = open_tensors(files, weight_dir=weight_dir)
    if any(".lora_" in name for name in tensors):
        raise _not_a_model(files)
    if files.find("adapter_config.json"):
        warnings.warn(
            f"{files} also holds an adapter, which is not applied. Pass adapter=load_adapter(...) to use it.",
            stacklevel=3,
        )
    weights = read_weights(config, tensors, str(files))
    # A multimodal model's tokenizer goes by the wrapper's model_type, not by its text decoder's.
    text_fields = {**config.fields, "model_type": fields["model_type"]}
    return weights, TextAssets(text_fields, read_tokenizer_files(files))


def _find_config(files: Source) -> Path:
    given = files.file.name if files.file else ""
    if given.endswith(".gguf"):
        raise UnsupportedError(
            f"{files} is a GGUF file. Give the model's safetensors folder or hub id instead."
        )
    path = files.find("config.json")
    if given.startswith("adapter") or (path is None and files.find("adapter_config.json")):
        raise _not_a_model(files)
    if path is None:
        raise FileNotFoundError(
            f"{files} has no config.json{' beside it' if given else ''}, so it is not a model."
        )
    return path


def _not_a_model(files: Source) -> FormatError:
    return FormatError(
        f"{files} is an adapter, not a model. Load its base model, and pass adapter=load_adapter(...)."
    )


def _checked_device(name: str | torch.device) -> torch.device:
    kind = str(name).partition(":")[0]
    if kind not in ("cpu", "cuda", "mps"):
        raise UnsupportedError(f"device must be 'cpu', 'cuda' or 'mps', not {str(name)!r}.")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UnsupportedError(f"{name!r} is not a device: {error}") from None
    count = torch.get_device_module(kind).device_count()
    if (device.index or 0) >= count:
        raise UnsupportedError(
            f"device is {str(name)!r}, but torch {torch.__version__} finds {count} {kind} devices."
        )
    return device


def _backend_type(backend: str, device: torch.device, cuda_graphs: bool) -> type[Backend]:
    if backend not in ("auto", "native", "torch"):
        raise ValueError(f"backend must be 'auto', 'native' or 'torch', not {backend!r}.")
    if backend == "native" and device.type != "cpu":
        raise UnsupportedError(f"backend='native' runs on the CPU. Leave backend out for {device}.")
    if cuda_graphs and device.type != "cuda":
        raise UnsupportedError(f"cuda_graphs=True needs device='cuda'. Leave it out for {device}.")
    if cuda_graphs:
        return GraphBackend
    if backend == "torch" or device.type != "cpu":
        return TorchBackend
    if native.module:
        return NativeBackend
    if backend == "native":
        raise UnsupportedError(f"backend='native' is not available: {native.why_missing}.")
    _warn_of_fallback()
    return TorchBackend


@cache
def _warn_of_fallback() -> None:
    warnings.warn(f"Using the slower torch backend, because {native.why_missing}.", stacklevel=4)
