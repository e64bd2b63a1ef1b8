"""Launches the native module's CUDA kernels on the tensor's device and torch's current stream."""

import warnings
from collections.abc import Callable
from functools import cache

import torch

from torch_lm_utils import native


@cache
def has_kernels(device: torch.device) -> bool:
    """Whether this build has CUDA kernels that run on `device`. Warns once if it has some that do not."""
    if device.type != "cuda" or native.module is None or native.module.cuda_version is None:
        return False
    if not torch.cuda.is_available():
        return True  # Only a fake tensor can be on such a device, and it never reaches a kernel.
    try:
        with torch.cuda.device(device):
            native.module.cuda_load(torch.cuda.current_device())
    except RuntimeError as error:
        warnings.warn(
            f"the kernels built with CUDA {native.module.cuda_version} do not run on {device} ({error}), so "
            "torch's own are used; reinstall with an nvcc that suits this driver and card",
            stacklevel=2,
        )
        return False
    return True


def launch(kernel: Callable[..., None], device: torch.device, *arguments: object) -> None:
    """Queues `kernel`, whose last argument is a stream, and does not wait for it."""
    with torch.cuda.device(device):
        kernel(*arguments, torch.cuda.current_stream().cuda_stream)
