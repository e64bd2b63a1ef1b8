"""The one primitive under all three buffer ops: join rows of bytes, and fill what is left with zeros."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from torch_lm_utils import native
from torch_lm_utils.ops import cuda
from torch_lm_utils.ops.library import define, needs_derivative

# DLPack and torch's own kernels each lack some dtypes, but both know one of every size.
_DTYPE_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_KNOWN_DTYPES = {*_DTYPE_OF_SIZE.values(), torch.bfloat16, torch.float16, torch.float32}


def join_rows(dst: Tensor, sources: Sequence[Tensor], rows: int) -> None:
    """Cuts each tensor into `rows` equal rows, and sets each row of `dst` to the sources' rows, then zeros.

    All have one dtype. `dst` is contiguous and overlaps no source. Each of its bytes is written once.
    """
    if dst.numel() == 0:
        return
    if dst.dtype not in _KNOWN_DTYPES:
        dtype = _DTYPE_OF_SIZE[dst.itemsize]
        dst, sources = dst.view(dtype), [source.view(dtype) for source in sources]
    device = dst.device
    # Torch's copy gathers a strided source, or fetches one from another device, with no copy in between.
    plain = all(source.is_contiguous() and source.device == device for source in sources)
    if plain and dst.is_cpu and native.module is not None:
        native.module.join_rows(to_dlpack(dst), list(map(to_dlpack, sources)), rows, torch.get_num_threads())
    elif plain and cuda.has_kernels(device):
        cuda.launch(native.module.cuda_join_rows, device, to_dlpack(dst), list(map(to_dlpack, sources)), rows)
    else:
        _join_rows_in_torch(dst, sources, rows)


@torch.inference_mode()  # Like the kernels, it may then write to any tensor, whichever mode made it.
def _join_rows_in_torch(dst: Tensor, sources: Sequence[Tensor], rows: int) -> None:
    table, start = dst.view(rows, -1), 0
    for source in sources:
        stop = start + source.numel() // rows
        table[:, start:stop].view(source.shape).copy_(source)
        start = stop
    table[:, start:].zero_()


def check_dense(tensor: Tensor, name: str) -> None:
    """Refuses a tensor whose elements are not simply bytes in memory."""
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise ValueError(f"{name} must be a dense tensor, not a sparse, nested or torch-quantised one")


def check_writable(tensor: Tensor, name: str) -> None:
    """Refuses a tensor that is not contiguous plain bytes, or that autograd is tracking."""
    check_dense(tensor, name)
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous, but has strides {tensor.stride()}")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(f"{name} is a lazily conjugated or negated view; pass a plain tensor")
    if needs_derivative(tensor):
        raise ValueError(f"{name} requires a gradient; detach it, or write to it under torch.no_grad()")


def overwrite(dst: Tensor, src: Tensor, rows: int) -> None:
    """`join_rows` into a tensor of the caller's, which may overlap the contiguous `src`."""
    if -src.nbytes < src.data_ptr() - dst.data_ptr() < dst.nbytes:
        src = src.clone()
    join_rows(dst, [src], rows)


def materialize(tensor: Tensor) -> Tensor:
    """The tensor with its values in memory, in row-major order."""
    return tensor.resolve_conj().resolve_neg().contiguous()


def _allocate(sources: Sequence[Tensor], shape: Sequence[int], rows: int) -> Tensor:
    return sources[0].new_empty(shape)


def _joined(sources: Sequence[Tensor], shape: Sequence[int], rows: int) -> Tensor:
    out = _allocate(sources, shape, rows)
    join_rows(out, sources, rows)
    return out


joined: Callable[[Sequence[Tensor], Sequence[int], int], Tensor] = define(
    "_joined(Tensor[] sources, SymInt[] shape, SymInt rows) -> Tensor", _joined, _allocate
)
"""`join_rows` into a new tensor. It is an op, because a tracer cannot see what a kernel writes."""
