"""Linear layers and embeddings with their LoRA, in float32 whatever the weights are stored as."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.models.weights import Linear
from torch_lm_utils.ops.matvec import matvec, matvec_applies
from torch_lm_utils.quant.layout import BLOCK_ROWS
from torch_lm_utils.quant.matrix import Matrix, to_float32
from torch_lm_utils.quant.quantized import Quantized
from torch_lm_utils.quant.turning import turn_input

# Weights upcast at once. On the CPU they should stay in cache; on a GPU, only the head exceeds the limit.
_CPU_BLOCK = 2**20
_GPU_BLOCK = 2**26


def multiply(x: Tensor, weight: Matrix) -> Tensor:
    """`x @ weight.T`, with no float32 copy of more than a block of the weight."""
    rows, columns = weight.shape
    if isinstance(weight, Quantized) and weight.input_scales is not None:
        x = turn_input(x, weight.input_scales)
        weight = replace(weight, shape=(rows, x.shape[1]), input_scales=None)
    if isinstance(weight, Tensor) and matvec_applies(x, weight):
        return matvec(x, weight, None, rows)
    if isinstance(weight, Quantized) and matvec_applies(x, weight.codes):
        return matvec(x, weight.codes, weight.scales, rows, weight.multipliers, weight.layout.numbers)
    step = max(1, (_CPU_BLOCK if x.is_cpu else _GPU_BLOCK) // columns // BLOCK_ROWS) * BLOCK_ROWS
    blocks = [F.linear(x, to_float32(weight, first, first + step)) for first in range(0, rows, step)]
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=1)


def adapt(linear: Linear, x: Tensor, y: Tensor) -> Tensor:
    """The layer's output for `x`, given the product `y` with its base weight: the adapter, then the bias."""
    if linear.token_rows is not None:
        replaced, replacements = linear.token_rows
        y = y.index_copy(1, replaced, F.linear(x, replacements.float()))
    if linear.a is not None and linear.b is not None:
        y = y + F.linear(F.linear(x, linear.a.float()) * linear.scale, linear.b.float())
    if linear.gain is not None:
        y = y * linear.gain
    return y if linear.bias is None else y + linear.bias


def look_up(embedding: Linear, ids: Tensor) -> Tensor:
    """The rows `[n, features]` of an embedding, with its adapter."""
    weight = embedding.weight
    rows = weight.index_select(0, ids).float() if isinstance(weight, Tensor) else weight.take(ids)
    if embedding.token_rows is not None:
        replaced, replacements = embedding.token_rows
        found, index = (ids[:, None] == replaced).max(dim=1)
        rows = torch.where(found[:, None], replacements.index_select(0, index).float(), rows)
    if embedding.a is not None and embedding.b is not None:
        reduced = embedding.a.index_select(1, ids).float().T
        rows = rows + F.linear(reduced * embedding.scale, embedding.b.float())
    return rows if embedding.gain is None else rows * embedding.gain
