"""From a folder or a hub id to a `Model`."""

import re
import warnings
from functools import cache
from pathlib import Path

import torch

from torch_lm_utils import native
from torch_lm_utils.decoder.checkpoint import read_weights
from torch_lm_utils.decoder.engine import Engine
from torch_lm_utils.decoder.families import parse_config
from torch_lm_utils.decoder.native_engine import NativeEngine
from torch_lm_utils.decoder.quantize import check_kind, quantize_weights
from torch_lm_utils.decoder.weights import moved
from torch_lm_utils.errors import FormatError, UnsupportedError
from torch_lm_utils.runtime.model import Model
from torch_lm_utils.runtime.text_assets import TextAssets
from torch_lm_utils.runtime.tokenizer import TOKENIZER_FILES
from torch_lm_utils.storage import open_tensors
from torch_lm_utils.storage.json_file import read_json
from torch_lm_utils.storage.source import Source, StrPath

_WHOLE_CHECKPOINT = re.compile(
    r"(?!.*-of-\d+\.).*\.safetensors|(?!.*(config|tokenizer|tokens|vocab|template)).*\.json"
)


def load_model(
    source: StrPath,
    *,
    quantize: str | None = None,
    device: str | torch.device = "cpu",
    backend: str = "auto",
    revision: str | None = None,
    subfolder: str | None = None,
    weight_dir: StrPath | None = None,
) -> Model:
    """Map a Hugging Face checkpoint as it is. No weight is read until it is used, quantised or moved.

    `quantize` is `"int8"` or `"int4"`. `backend` is `"native"`, `"torch"`, or `"auto"` for the first that
    can run on `device`.
    """
    check_kind(quantize)
    device = _checked_device(device)
    engine = _engine_type(backend, device)
    files = Source(source, revision=revision, subfolder=subfolder)
    config_path = _find_config(files)
    config = parse_config(read_json(config_path), str(config_path))
    # Any of a folder's files may be given in its place. Only one that holds all the weights picks them.
    if files.file and not _WHOLE_CHECKPOINT.fullmatch(files.file.name):
        files = Source(files.file.parent)
    weights = read_weights(config, open_tensors(files, weight_dir=weight_dir), str(files))
    weights = moved(quantize_weights(weights, quantize), device)
    text_files = {name: path for name in TOKENIZER_FILES if (path := files.find(name))}
    return Model(str(source), engine(weights), TextAssets(config, text_files))


def _find_config(files: Source) -> Path:
    given = files.file.name if files.file else ""
    if given.endswith(".gguf"):
        raise UnsupportedError(
            f"{files} is a GGUF file. Give the model's safetensors folder or hub id instead."
        )
    path = files.find("config.json")
    if given.startswith("adapter") or (path is None and files.find("adapter_config.json")):
        raise FormatError(
            f"{files} is an adapter, not a model. Load its base model, and pass adapter=load_adapter(...)."
        )
    if path is None:
        raise FileNotFoundError(
            f"{files} has no config.json{' beside it' if given else ''}, so it is not a model."
        )
    return path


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


def _engine_type(backend: str, device: torch.device) -> type[Engine]:
    if backend not in ("auto", "native", "torch"):
        raise ValueError(f"backend must be 'auto', 'native' or 'torch', not {backend!r}.")
    if backend == "native" and device.type != "cpu":
        raise UnsupportedError(f"backend='native' runs on the CPU. Leave backend out for {device}.")
    if backend == "torch" or device.type != "cpu":
        return Engine
    if native.module:
        return NativeEngine
    if backend == "native":
        raise UnsupportedError(f"backend='native' is not available: {native.why_missing}.")
    _warn_of_fallback()
    return Engine


@cache
def _warn_of_fallback() -> None:
    warnings.warn(f"Using the slower torch backend, because {native.why_missing}.", stacklevel=4)
