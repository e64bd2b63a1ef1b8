"""`expand_buffer`: grow one axis of a tensor, as a KV cache does."""

from collections.abc import Sequence
from math import prod
from operator import sub

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torch_lm_utils.ops.join import (
    LARGE_BYTES,
    PLAIN_DTYPES,
    check_dense,
    check_writable,
    joined,
    materialize,
    overwrite,
)
from torch_lm_utils.ops.library import define, define_differentiable, needs_derivative, require_tensors


def expand_buffer(src: Tensor, shape: Sequence[int], *, out: Tensor | None = None) -> Tensor:
    """Grow a tensor along one axis and fill the new part with zeros, as when a KV cache grows.

    Args:
        src: A dense tensor of any dtype. Its values stay at the start of the axis.
        shape: The new shape. It must be larger than `src.shape` on exactly one axis, and equal on the others.
        out: A contiguous tensor of that shape, with the dtype and device of `src`, to write to. It may
            overlap `src`. With `out`, there is no gradient.

    Returns:
        A new tensor of that shape, or `out`. Called through `torch.ops`, the `out` form returns nothing.

    Raises:
        ValueError: `shape` or `out` is not as described, or `out` is given where a gradient is needed.
            Nothing has been written.
        TypeError: `src` or `out` is not a tensor.
    """
    if out is None:
        # The dispatcher and the full checks would take longer than copying a megabyte.
        if padding := _small_padding(src, shape):
            return torch.constant_pad_nd(src, padding).contiguous()
        require_tensors(src)
        return _EXPAND(src, shape)
    require_tensors(src, out)
    _EXPAND_OUT(src, shape, out=out)
    return out


def _small_padding(src: Tensor, shape: Sequence[int]) -> list[int] | None:
    """The argument of `F.pad`, if this is a sound call on a plain tensor, with a small result."""
    if type(src) is not Tensor or src.dtype not in PLAIN_DTYPES or is_compiling():
        return None
    try:
        growth = list(map(sub, shape, src.shape))
        extra = max(growth)
        grows_one_axis = extra > 0 and growth.count(0) + 1 == len(shape) == src.ndim
        # A sparse tensor has no `nbytes`.
        if grows_one_axis and src.nbytes and src.itemsize * prod(shape) < LARGE_BYTES:
            return [0, 0] * (len(growth) - 1 - growth.index(extra)) + [0, extra]
    except (RuntimeError, TypeError, ValueError):
        pass  # The op names the cause.
    return None


def _growing_axis(src: Tensor, shape: Sequence[int]) -> int:
    check_dense(src, "src")
    sizes = src.shape
    axes = [axis for axis, (old, new) in enumerate(zip(sizes, shape, strict=False)) if old != new]
    if len(shape) != len(sizes):
        problem = f"the rank differs ({len(sizes)} and {len(shape)})"
    elif len(axes) > 1:
        problem = f"more than one axis differs (axes {axes})"
    elif not axes:
        problem = "no axis grows"
    elif shape[axes[0]] < sizes[axes[0]]:
        problem = f"axis {axes[0]} would shrink"
    else:
        return axes[0]
    raise ValueError(f"cannot expand {list(sizes)} to {list(shape)}: {problem}")


def _kernel(src: Tensor, shape: Sequence[int]) -> Tensor:
    return joined([src], shape, prod(shape[: _growing_axis(src, shape)]))


def _in_torch(src: Tensor, shape: Sequence[int]) -> Tensor:
    axis, padding = _growing_axis(src, shape), list(shape)
    padding[axis] -= src.shape[axis]
    return torch.cat([src, src.new_zeros(padding)], axis).contiguous()


def _fake_out(src: Tensor, shape: Sequence[int], *, out: Tensor) -> None:
    _growing_axis(src, shape)
    check_writable(out, "out")
    if (list(out.shape), out.dtype, out.device) != (list(shape), src.dtype, src.device):
        raise ValueError(
            f"out must be {list(shape)} {src.dtype} on {src.device}, "
            f"but is {list(out.shape)} {out.dtype} on {out.device}"
        )
    if needs_derivative(src):
        raise ValueError("src requires a gradient, which out= cannot carry; leave out= out, or detach src")


def _kernel_out(src: Tensor, shape: Sequence[int], *, out: Tensor) -> None:
    _fake_out(src, shape, out=out)
    overwrite(out, materialize(src), prod(shape[: _growing_axis(src, shape)]))
    torch.autograd.graph.increment_version(out)


_EXPAND = define_differentiable("expand_buffer(Tensor src, SymInt[] shape) -> Tensor", _kernel, _in_torch)
_EXPAND_OUT = define(
    "expand_buffer.out(Tensor src, SymInt[] shape, *, Tensor(a!) out) -> ()", _kernel_out, _fake_out
)
