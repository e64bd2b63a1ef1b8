"""`combine_embeddings`: join tensors along their token axis."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from torch_lm_utils.ops.join import check_dense, join_rows
from torch_lm_utils.ops.library import call, define, require_tensors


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
    require_tensors(*items)
    return call(_COMBINE, items, packed)


def _fake(tensors: Sequence[Tensor], packed: bool = False) -> Tensor:
    if not tensors:
        raise ValueError("there are no tensors to combine: the list is empty")
    expected, total = None, 0
    for index, tensor in enumerate(tensors):
        check_dense(tensor, f"item {index}")
        shape = list(tensor.shape)
        if len(shape) < 2:
            raise ValueError(f"item {index} has shape {shape}, but needs [..., tokens, hidden]")
        total += shape.pop(-2)
        found = (shape, tensor.dtype, tensor.device)
        expected = expected or found
        if found != expected:
            raise ValueError(
                f"item {index} is {_describe(tensor)}, but the first is {_describe(tensors[0])}: "
                "only the token axis, the second from last, may differ"
            )
    return tensor.new_empty([*shape[:-1], total, shape[-1]])


def _describe(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} {tensor.dtype} on {tensor.device}"


def _kernel(tensors: Sequence[Tensor], packed: bool = False) -> Tensor:
    out = _fake(tensors)
    join_rows(out, tensors, 1 if packed else prod(tuple(out.shape)[:-2]))
    return out


def _save_shapes(ctx: Any, inputs: tuple[Sequence[Tensor], bool], output: Tensor) -> None:
    tensors, ctx.packed = inputs
    ctx.shapes = [tensor.shape for tensor in tensors]


def _backward(ctx: Any, grad: Tensor) -> tuple[list[Tensor] | None, ...]:
    if ctx.packed:
        parts = grad.flatten().split([prod(shape) for shape in ctx.shapes])
        grads = [part.view(shape) for part, shape in zip(parts, ctx.shapes, strict=True)]
    else:
        grads = list(grad.split([shape[-2] for shape in ctx.shapes], dim=-2))
    return (grads, None)[: len(ctx.needs_input_grad)]  # The dispatcher drops `packed` when it is False.


_COMBINE = define("combine_embeddings(Tensor[] tensors, bool packed=False) -> Tensor", _kernel, _fake)
torch.library.register_autograd(_COMBINE, _backward, setup_context=_save_shapes)
