"""From a folder, a file or a hub id to a `Model`."""

import warnings
from functools import cache

import torch

from torch_lm_utils import native
from torch_lm_utils.decoder.backends.base import Backend
from torch_lm_utils.decoder.backends.cuda_graphs import GraphBackend
from torch_lm_utils.decoder.backends.eager import TorchBackend
from torch_lm_utils.decoder.backends.native import NativeBackend
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.runtime.base_model import BaseModel
from torch_lm_utils.runtime.calibration import Calibration, calibrated, check_calibration
from torch_lm_utils.runtime.exported import is_export, load_export
from torch_lm_utils.runtime.model import Model
from torch_lm_utils.runtime.reading import read_model
from torch_lm_utils.storage.model_source import ModelSource
from torch_lm_utils.storage.source import StrPath, local_path


def load_model(
    source: StrPath,
    *,
    quantize: str | None = None,
    calibration: Calibration = None,
    device: str | torch.device = "cpu",
    backend: str = "auto",
    cuda_graphs: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    weight_dir: StrPath | None = None,
) -> Model:
    """Load a Hugging Face checkpoint, an mlx folder or a GGUF model, with the values that its files have.

    Float weights are mapped, and none is read until it is used, quantised or moved. The quantised weights
    of GGUF and mlx are repacked into memory; `Model.save` then writes a folder that is mapped.

    Args:
        source: A hub id, a folder with safetensors or `pytorch_model.bin`, one of the folder's files, or a
            manifest with `config.json` beside it. Or a GGUF file under any name, any part of a split one, or
            a folder or hub id with one. Where there are several, choose as in `"owner/name:Q4_K_M"`. Or a
            folder from `Model.export`, which runs on the runtime that it was written for.
        quantize: `"int8"` or `"int4"`, to quantise the weights while loading.
        calibration: Text that guides `quantize`, which cuts its error to about a third but takes minutes.
            `"auto"` has the model write its own; a list of strings gives yours.
        device: `"cpu"`, `"cuda"` or `"mps"`.
        backend: `"native"`, `"torch"`, or `"auto"` for the first of those that can run on `device`.
        cuda_graphs: Replay each decode step as a CUDA graph.
        revision, subfolder: A branch, tag or commit on the hub, and a folder inside the source.
        weight_dir: Where a manifest's weights are, if not beside it.

    Raises:
        FileNotFoundError: The source, or a file that it needs, is missing.
        FormatError: A file is damaged or is no model, the config disagrees with the weights, or the source
            has several models and none is chosen.
        UnsupportedError: The model cannot be run exactly, or the device or backend is not available.
    """
    check_calibration(quantize, calibration)
    device = _checked_device(device)
    files = ModelSource(source, revision=revision, subfolder=subfolder)
    if is_export(files):
        unused = {"quantize": quantize, "cuda_graphs": cuda_graphs, "weight_dir": weight_dir}
        return load_export(str(source), files, backend, **unused, device=device.type != "cpu")
    backend_type = _backend_type(backend, device, cuda_graphs)
    weights, assets = read_model(files, weight_dir)
    runner = backend_type(weights.config)
    weights = (
        calibrated(weights, assets, quantize, calibration)
        if quantize and calibration
        else weights.quantized(quantize)
    )
    given = {
        "revision": revision,
        "subfolder": subfolder,
        "weight_dir": weight_dir and local_path(weight_dir).absolute(),
    }
    origin = {"source": files.absolute} | {name: str(value) for name, value in given.items() if value}
    return Model(str(source), BaseModel(weights.to(device), assets, runner), origin)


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
