"""`copy_buffer`: copy a range of bytes between tensors of any dtypes and devices."""

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from torch_lm_utils.ops.join import check_dense, check_writable, materialize, overwrite
from torch_lm_utils.ops.library import define, require_tensors
from torch_lm_utils.storage.transfer import flat_bytes


def copy_buffer(src: Tensor, dst: Tensor, src_offset: int = 0, dst_offset: int = 0, size: int = -1) -> None:
    """Copy a range of bytes from one tensor into another, whatever their dtypes and devices.

    Bytes are counted in row-major order. Overlapping ranges and a non-contiguous `src` go through a temporary
    copy. As with `detach`, no gradient flows back to `src`.

    Args:
        src: A dense tensor of any shape.
        dst: A contiguous tensor of any shape, which is changed in place.
        src_offset: The first byte to read.
        dst_offset: The first byte to write.
        size: The number of bytes, or -1 for the rest of `src`.

    Raises:
        ValueError: The range runs outside either tensor, or `dst` is not contiguous or needs a gradient.
            Nothing has been written.
        TypeError: `src` or `dst` is not a tensor.
    """
    require_tensors(src, dst)
    _checked_size(src, dst, src_offset, dst_offset, size)  # The dispatcher takes only 64-bit integers.
    _COPY(src, dst, src_offset, dst_offset, size)


def _checked_size(src: Tensor, dst: Tensor, src_offset: int, dst_offset: int, size: int) -> int:
    if size < -1:
        raise ValueError(f"size must be a number of bytes, or -1 for the rest of src, but is {size}")
    if size == -1:
        size = src.numel() * src.element_size() - src_offset
    for name, tensor, offset in (("src", src, src_offset), ("dst", dst, dst_offset)):
        length = tensor.numel() * tensor.element_size()
        if offset < 0 or offset > length:
            raise ValueError(f"{name}_offset {offset} is outside {name}, which has {length} bytes")
        if size > length - offset:
            raise ValueError(f"{size} bytes from offset {offset} overrun {name}, which has {length} bytes")
    return size


def _fake(src: Tensor, dst: Tensor, src_offset: int = 0, dst_offset: int = 0, size: int = -1) -> None:
    check_dense(src, "src")
    if unpack_dual(src).tangent is not None:
        raise ValueError("src requires a gradient in forward mode, which bytes cannot carry; detach it")
    check_writable(dst, "dst")
    if src.is_meta != dst.is_meta:
        raise ValueError(f"cannot copy from {src.device} to {dst.device}: a meta tensor has no bytes")
    _checked_size(src, dst, src_offset, dst_offset, size)


def _kernel(src: Tensor, dst: Tensor, src_offset: int = 0, dst_offset: int = 0, size: int = -1) -> None:
    _fake(src, dst, src_offset, dst_offset, size)
    size = _checked_size(src, dst, src_offset, dst_offset, size)
    source = flat_bytes(materialize(src))[src_offset : src_offset + size]
    overwrite(flat_bytes(dst)[dst_offset : dst_offset + size], source, rows=1)
    torch.autograd.graph.increment_version(dst)


_COPY = define(
    "copy_buffer(Tensor src, Tensor(a!) dst, SymInt src_offset=0, SymInt dst_offset=0, SymInt size=-1) -> ()",
    _kernel,
    _fake,
)
