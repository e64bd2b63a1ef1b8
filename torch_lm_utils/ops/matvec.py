"""The CUDA matrix-vector product of a decode step, over float and quantised matrices."""

from collections.abc import Sequence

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


def matvec(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    rows: int,
    multipliers: Tensor | None = None,
    layout: Sequence[int] = (),
) -> Tensor:
    """Float32 `x` `[tokens, columns]` times a matrix of `rows` rows, as float32 `[tokens, rows]`.

    `weight` is the matrix `[rows, columns]`. Or it is the codes of a `Quantized`, with its `scales`, its
    `multipliers` and its layout's `numbers`. The result is the same on every run. The call neither waits for
    the card nor has a gradient.
    """
    result: Tensor = _MATVEC(x, weight, scales, rows, multipliers, list(layout))
    return result


def _fake(
    x: Tensor, weight: Tensor, scales: Tensor | None, rows: int, multipliers: Tensor | None, layout: list[int]
) -> Tensor:
    devices = [tensor.device for tensor in (x, weight, scales, multipliers) if tensor is not None]
    if not x.is_cuda or len(set(devices)) > 1:
        raise ValueError(f"matvec needs its tensors on one CUDA device, but they are on {devices}")
    if x.dtype != torch.float32 or x.ndim != 2 or x.shape[0] > MAX_TOKENS:
        raise ValueError(f"x must be float32 [at most {MAX_TOKENS}, columns], not {x.dtype} {list(x.shape)}")
    tokens, columns = x.shape
    if scales is None:
        fits = weight.dtype in _FLOATS and weight.shape == (rows, columns)
    else:  # The native module checks the rest.
        fits = weight.dtype == torch.uint8 and weight.shape[:2] == (-(-rows // 16), -(-columns // 32))
    if not fits:
        raise ValueError(f"{weight.dtype} {list(weight.shape)} is not a matrix of {rows} x {columns}")
    return x.new_empty([tokens, rows])


def _kernel(
    x: Tensor, weight: Tensor, scales: Tensor | None, rows: int, multipliers: Tensor | None, layout: list[int]
) -> Tensor:
    out = _fake(x, weight, scales, rows, multipliers, layout)
    tensors = (out, x, weight, scales, multipliers)
    capsules = [None if tensor is None else to_dlpack(tensor.contiguous()) for tensor in tensors]
    cuda.launch(native.module.cuda_matvec, x.device, *capsules, layout)
    return out


_MATVEC = define(
    "matvec(Tensor x, Tensor weight, Tensor? scales, SymInt rows, Tensor? multipliers, "
    "int[] layout) -> Tensor",
    _kernel,
    _fake,
)
