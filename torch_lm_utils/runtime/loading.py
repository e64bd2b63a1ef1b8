"""From a folder, a file, a hub id or a transformers model to a `Model`."""

import warnings
from functools import cache

import torch
from torch import nn

from torch_lm_utils import native
from torch_lm_utils.decoder.backends.base import Backend
from torch_lm_utils.decoder.backends.cuda_graphs import GraphBackend
from torch_lm_utils.decoder.backends.eager import TorchBackend
from torch_lm_utils.decoder.backends.native import NativeBackend
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.models.weights import layout_for
from torch_lm_utils.runtime.calibration import WIDTHS, Calibration, calibrated, check_calibration
from torch_lm_utils.runtime.exported import is_export, load_export
from torch_lm_utils.runtime.from_transformers import check_changes_are_kept, from_transformers
from torch_lm_utils.runtime.model import Model
from torch_lm_utils.runtime.reading import read_model
from torch_lm_utils.runtime.saving import source_stamps
from torch_lm_utils.sequence.engine import Engine
from torch_lm_utils.storage.overwriting import FileStamp
from torch_lm_utils.storage.sources.model_source import ModelSource
from torch_lm_utils.storage.system.paths import StrPath, local_path


@torch.inference_mode(False)  # No backward pass can go through weights that were made in that mode.
def load_model(
    source: StrPath | nn.Module,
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
    """Load a language model from a Hugging Face checkpoint, a GGUF file, an mlx folder or an export.

    Float weights are memory-mapped, so loading is quick and they are read only when used. The quantised
    weights of GGUF and mlx are repacked into memory; `Model.save` writes a folder that needs no repacking.
    Of a multimodal checkpoint, only the text decoder is loaded. No code from the model's files is run.

    A PEFT adapter that lies beside the weights is used wherever no `adapter=` is given.

    Args:
        source: Where the model is. One of:

            - a hub id or a folder, with safetensors files or `pytorch_model.bin`, or one of its files;
            - a GGUF file, any part of a split one, or a folder or hub id that has one. Among several, choose
              by type or file name, as in `"owner/name:Q4_K_M"`;
            - a manifest from `external.save`, with `config.json` beside it;
            - a folder from `Model.export`, which runs on the runtime that it was written for;
            - a transformers model in memory, also inside PEFT. Its float weights are copied, and its
              tokenizer is read from where it was loaded.
        quantize: `"int8"`, `"int6"`, `"int5"`, `"int4"` or `"int3"`, to quantise float weights while loading.
            `"int3"` needs `calibration`.
        calibration: Text that guides `quantize`, which lowers its error but takes minutes. With `"auto"` the
            model writes its own. A list of strings gives yours, of which 10,000 tokens are enough.
        device: `"cpu"`, `"cuda"` or `"mps"`, or a `torch.device`. Off the CPU, the weights are copied.
        backend: `"native"` for the C++ kernels, which need the CPU, or `"torch"`. `"auto"` takes the native
            one where it can, and warns once if this install lacks it.
        cuda_graphs: Replay each decode step as a CUDA graph. It needs `device="cuda"`.
        revision: A branch, tag or commit on the hub.
        subfolder: The model's folder inside `source`.
        weight_dir: Where a manifest's weights are, if not beside it.

    Returns:
        The `Model`. Start with its `chat`, `generate` or `session`.

    Raises:
        FileNotFoundError: The source or one of its files is missing, or no GGUF file matches the choice.
        FormatError: A file is damaged or is no model, the config disagrees with the weights, or the source
            has several GGUF models and none is chosen.
        UnsupportedError: The model cannot be run exactly, is already quantised in another way, or needs a
            device, backend or extra that is not available.
        AdapterError: The adapter beside the weights cannot be applied.
        ValueError: `quantize`, `calibration` or `backend` has a wrong value.
    """
    check_calibration(quantize, calibration)
    device = _checked_device(device)
    given = {
        "revision": revision,
        "subfolder": subfolder,
        "weight_dir": weight_dir and local_path(weight_dir).absolute(),
    }
    place = {name: str(value) for name, value in given.items() if value}
    if isinstance(source, nn.Module):
        if place:
            raise ValueError(f"{min(place)} is for files, and this model is in memory. Leave it out.")
        backend_type = _backend_type(backend, device, cuda_graphs)
        weights, assets, vision, adapter = from_transformers(source)
        name, origin, sources = type(source).__name__, None, frozenset[FileStamp]()
    else:
        files = ModelSource(source, revision=revision, subfolder=subfolder)
        if is_export(files):
            unused = {"quantize": quantize, "cuda_graphs": cuda_graphs, "weight_dir": weight_dir}
            return load_export(str(source), files, backend, **unused, device=device.type != "cpu")
        backend_type = _backend_type(backend, device, cuda_graphs)
        weights, assets, vision, adapter = read_model(files, weight_dir, quantize)
        name, origin = str(source), {"source": files.absolute} | place
        sources = source_stamps(local_path(source) / (subfolder or ""))
    runner = backend_type(weights.config)
    weights = (
        calibrated(weights, assets, WIDTHS[quantize], calibration)
        if quantize and calibration
        else weights.quantized(layout_for(quantize))
    )
    if quantize and isinstance(source, nn.Module):
        check_changes_are_kept(source, weights)
    return Model(name, Engine(weights.to(device), assets, runner, vision, adapter), origin, sources)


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
    warnings.warn(f"Using the slower torch backend, because {native.why_missing}.", stacklevel=5)
