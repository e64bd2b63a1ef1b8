"""The one primitive under all three buffer ops: join rows of bytes, and fill what is left with zeros."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_lm_utils import native
from torch_lm_utils.ops.library import define, needs_derivative
from torch_lm_utils.storage.transfer import flat_bytes

LARGE_BYTES = 2**25
"""From this size a new tensor is always fresh memory, which costs several times more to fault in than to
fill. So the ops ask for huge pages. Below it, they call `torch.cat` and `F.pad`."""
# Up to here numpy copies. torch's threads would then spin for milliseconds, against a decode step's own.
_ONE_THREAD_BYTES = 2**21

# torch's kernels lack some dtypes, but know one of every size.
_DTYPE_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
PLAIN_DTYPES = {*_DTYPE_OF_SIZE.values(), *_FLOATS, torch.int8, torch.bool, torch.complex64}


@torch.inference_mode()  # It may then write to any tensor, whichever mode made it.
def join_rows(dst: Tensor, sources: Sequence[Tensor], rows: int) -> None:
    """Cuts each tensor into `rows` equal rows, and sets each row of `dst` to the sources' rows, then zeros.

    All have one dtype. `dst` is contiguous and overlaps no source. Each of its bytes is written once.
    """
    if dst.numel() == 0:
        return
    is_small = dst.is_cpu and dst.nbytes <= _ONE_THREAD_BYTES
    if is_small and all(source.is_cpu and source.is_contiguous() for source in sources):
        table, start = flat_bytes(dst).numpy().reshape(rows, -1), 0
        for source in sources:
            stop = start + source.nbytes // rows
            table[:, start:stop] = flat_bytes(source).numpy().reshape(rows, stop - start)
            start = stop
        table[:, start:] = 0
    else:
        _join_rows_in_torch(dst, sources, rows)


def _join_rows_in_torch(dst: Tensor, sources: Sequence[Tensor], rows: int) -> None:
    if dst.dtype not in PLAIN_DTYPES:
        dtype = _DTYPE_OF_SIZE[dst.itemsize]
        dst, sources = dst.view(dtype), [source.view(dtype) for source in sources]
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
    if native.module and out.is_cpu and out.nbytes >= LARGE_BYTES:
        native.module.prefer_huge_pages(out.view(-1).view(torch.uint8))
    join_rows(out, sources, rows)
    return out


joined: Callable[[Sequence[Tensor], Sequence[int], int], Tensor] = define(
    "_joined(Tensor[] sources, SymInt[] shape, SymInt rows) -> Tensor", _joined, _allocate
)
"""`join_rows` into a new tensor. It is an op, so that a tracer sees one call on any size of input."""
