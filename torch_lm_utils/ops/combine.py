"""`combine_embeddings`: join tensors along their token axis."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torch_lm_utils.ops.join import LARGE_BYTES, PLAIN_DTYPES, check_dense, joined
from torch_lm_utils.ops.library import define_differentiable, require_tensors


def combine_embeddings(tensors: Sequence[Tensor], packed: bool = False) -> Tensor:
    """Concatenate embeddings along the token axis, the second from last. This has a gradient.

    Args:
        tensors: Tensors `[..., tokens, hidden]`, with the same dtype, device and other sizes.
        packed: Lay the items out one after another in memory, as LiteRT-LM does. The shape is the same, and
            the values differ from `torch.cat` only if a leading dimension is larger than 1.

    Returns:
        A new tensor `[..., total tokens, hidden]`.

    Raises:
        ValueError: The list is empty, or the items differ in more than their token counts.
        TypeError: An item is not a tensor.
    """
    items = list(tensors)
    if not (packed or is_compiling()):
        try:  # The dispatcher and the full checks would take longer than copying a megabyte.
            dtype, size = items[0].dtype, 0
            for item in items:
                size += item.nbytes if item.dtype is dtype and item.ndim > 1 else LARGE_BYTES
            if size < LARGE_BYTES and dtype in PLAIN_DTYPES:
                return torch.cat(items, -2).contiguous()
        except (AttributeError, IndexError, RuntimeError, TypeError):
            pass  # The op names the cause.
    require_tensors(*items)
    return _COMBINE(items, packed)


def _combined_shape(tensors: Sequence[Tensor]) -> list[int]:
    if not tensors:
        raise ValueError("there are no tensors to combine: the list is empty")
    expected, total = None, 0
    for index, tensor in enumerate(tensors):
        check_dense(tensor, f"item {index}")
        shape = list(tensor.shape)
        if len(shape) < 2:
            raise ValueError(f"item {index} has shape {shape}, but needs [..., tokens, hidden]")
        total += shape.pop(-2)
        layout = (shape, tensor.dtype, tensor.device)
        expected = expected or layout
        if layout != expected:
            raise ValueError(
                f"item {index} is {_describe(tensor)}, but the first is {_describe(tensors[0])}: "
                "only the token axis, the second from last, may differ"
            )
    return [*shape[:-1], total, shape[-1]]


def _describe(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} {tensor.dtype} on {tensor.device}"


def _kernel(tensors: Sequence[Tensor], packed: bool = False) -> Tensor:
    shape = _combined_shape(tensors)
    return joined(tensors, shape, 1 if packed else prod(shape[:-2]))


def _in_torch(tensors: Sequence[Tensor], packed: bool = False) -> Tensor:
    shape = _combined_shape(tensors)
    if packed:
        return torch.cat([tensor.flatten() for tensor in tensors]).view(shape)
    return torch.cat(list(tensors), -2).contiguous()


_COMBINE = define_differentiable(
    "combine_embeddings(Tensor[] tensors, bool packed=False) -> Tensor", _kernel, _in_torch
)
