"""Linear layers and embeddings with their LoRA, in float32 or wider whatever the weights are stored as."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.lora.update import Update
from torch_lm_utils.models.weights import Linear
from torch_lm_utils.precision import no_autocast
from torch_lm_utils.quant.matrix import Matrix, to_float32

MAX_ROUNDING = 0.5
"""A merge has lost most of an update if its rounding error has more than this share of the update's norm."""


def with_update(weight: Matrix, bias: Tensor | None, update: Update, *, transposed: bool) -> Linear:
    """A layer under an update, whose `replacement` is the caller's to pass as `weight`.

    `transposed`, here and in `folded`, says that the weight is stored as `[in, out]`.
    """
    gain = token_rows = None
    if update.magnitude is not None:
        directions = folded(Linear(weight, None, update.a, update.b, update.scale), transposed=transposed)
        # As in the DoRA paper and PEFT, no gradient goes through the lengths.
        lengths = directions.detach().norm(dim=-2 if transposed else -1)
        gain = torch.where(update.magnitude.isnan(), lengths, update.magnitude) / lengths
    if update.token_rows is not None:
        token_rows = torch.tensor(update.token_ids, device=update.token_rows.device), update.token_rows
    return Linear(weight, updated_bias(bias, update), update.a, update.b, update.scale, gain, token_rows)


def updated_bias(bias: Tensor | None, update: Update) -> Tensor | None:
    """The layer's `bias` or its replacement, plus LoRA's own."""
    if update.bias is not None:
        bias = update.bias
    if update.b_bias is None:
        return bias
    return update.scale * update.b_bias if bias is None else bias + update.scale * update.b_bias


def adapt(linear: Linear, x: Tensor, y: Tensor) -> Tensor:
    """The layer's output for `x`, given the product `y` with its base weight: the adapter, then the bias."""
    if linear.token_rows is not None:
        replaced, replacements = linear.token_rows
        y = y.index_copy(y.ndim - 1, replaced, F.linear(x, replacements.to(x.dtype)).to(y.dtype))
    y = _add_low_rank(linear, y, lambda a: F.linear(x, a.to(x.dtype)))
    return y if linear.bias is None else y + linear.bias


def look_up(embedding: Linear, ids: Tensor) -> Tensor:
    """The rows `[n, features]` of an embedding, with its adapter."""
    weight = embedding.weight
    rows = weight.index_select(0, ids).float() if isinstance(weight, Tensor) else weight.take(ids)
    return adapt_rows(embedding, ids, rows)


def adapt_rows(embedding: Linear, ids: Tensor, rows: Tensor) -> Tensor:
    """An embedding's output for `ids` `[n]`, given their `rows` in its base weight."""
    if embedding.token_rows is not None:
        replaced, replacements = embedding.token_rows
        is_replaced, index = (ids[:, None] == replaced).max(dim=1)
        rows = torch.where(is_replaced[:, None], replacements.index_select(0, index).to(rows.dtype), rows)
    return _add_low_rank(embedding, rows, lambda a: a.index_select(1, ids).to(rows.dtype).T)


def folded(linear: Linear, *, transposed: bool) -> Tensor:
    """The one matrix that acts as the weight and its adapter do. Do not write to it."""
    matrix = widened(linear.weight) if isinstance(linear.weight, Tensor) else to_float32(linear.weight)
    if hasattr(matrix, "__tensor_flatten__"):  # A quantised tensor subclass, such as torchao's.
        matrix = matrix.dequantize()
    if linear.token_rows is not None:
        replaced, replacements = linear.token_rows
        matrix = matrix.index_copy(0, replaced, replacements.to(matrix.dtype))
    if linear.a is not None and linear.b is not None:
        a, b = linear.a.to(matrix.dtype), linear.b.to(matrix.dtype)
        add_product = torch.addmm if matrix.ndim == 2 else torch.baddbmm
        with no_autocast():
            matrix = add_product(matrix, *((a.mT, b.mT) if transposed else (b, a)), alpha=linear.scale)
    return matrix if linear.gain is None else matrix * linear.gain.unsqueeze(-2 if transposed else -1)


def widened(tensor: Tensor) -> Tensor:
    """In float32, unless it is wider already."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _add_low_rank(linear: Linear, y: Tensor, apply_a: Callable[[Tensor], Tensor]) -> Tensor:
    """LoRA's forward pass, and DoRA's gain. `apply_a(a)` is the product of the layer's input with `a`."""
    if linear.a is not None and linear.b is not None:
        y = y + F.linear(apply_a(linear.a) * linear.scale, linear.b.to(y.dtype))
    return y if linear.gain is None else y * linear.gain
