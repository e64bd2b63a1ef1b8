"""The CUDA matrix-vector product of a decode step, over float, int8 and int4 matrices."""

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from torch_lm_utils import native
from torch_lm_utils.ops import cuda
from torch_lm_utils.ops.library import define

MAX_TOKENS = 8
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def matvec_applies(x: Tensor, weight: Tensor) -> bool:
    """Whether `matvec` can multiply `x` by this matrix, or by the quantised matrix with these codes."""
    return (
        x.is_cuda
        and x.ndim == 2
        and x.shape[0] <= MAX_TOKENS
        and x.dtype == torch.float32
        and not (x.requires_grad and torch.is_grad_enabled())
        and weight.is_contiguous()
        and (weight.dtype in _FLOATS or weight.dtype == torch.uint8)
        and cuda.has_kernels(x.device)
    )


def matvec(x: Tensor, weight: Tensor, scales: Tensor | None, rows: int) -> Tensor:
    """Float32 `x` `[tokens, columns]` times a matrix of `rows` rows, as float32 `[tokens, rows]`.

    `weight` is the matrix `[rows, columns]`, or with `scales` the codes of a `Quantized`. The result is
    the same on every run. The call neither waits for the card nor has a gradient.
    """
    result: Tensor = _MATVEC(x, weight, scales, rows)
    return result


def _fake(x: Tensor, weight: Tensor, scales: Tensor | None, rows: int) -> Tensor:
    devices = [tensor.device for tensor in (x, weight, scales) if tensor is not None]
    if not x.is_cuda or len(set(devices)) > 1:
        raise ValueError(f"matvec needs its tensors on one CUDA device, but they are on {devices}")
    if x.dtype != torch.float32 or x.ndim != 2 or x.shape[0] > MAX_TOKENS:
        raise ValueError(f"x must be float32 [at most {MAX_TOKENS}, columns], not {x.dtype} {list(x.shape)}")
    tokens, columns = x.shape
    if scales is None:
        fits = weight.dtype in _FLOATS and weight.shape == (rows, columns)
    else:
        tiles = (-(-rows // 16), -(-columns // 32))
        fits = (
            (weight.dtype, scales.dtype) == (torch.uint8, torch.float16)
            and weight.shape in ((*tiles, 4, 16, 4), (*tiles, 8, 16, 4))
            and scales.shape == (*tiles, 16)
        )
    if not fits:
        raise ValueError(f"{weight.dtype} {list(weight.shape)} is not a matrix of {rows} x {columns}")
    return x.new_empty([tokens, rows])


def _kernel(x: Tensor, weight: Tensor, scales: Tensor | None, rows: int) -> Tensor:
    out = _fake(x, weight, scales, rows)
    tensors = (out, x, weight, scales)
    capsules = [None if tensor is None else to_dlpack(tensor.contiguous()) for tensor in tensors]
    cuda.launch(native.module.cuda_matvec, x.device, *capsules)
    return out


_MATVEC = define("matvec(Tensor x, Tensor weight, Tensor? scales, SymInt rows) -> Tensor", _kernel, _fake)
