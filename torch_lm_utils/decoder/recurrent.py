"""The mixers that sum up all earlier tokens in a state of a fixed size."""

from collections.abc import Sequence
from functools import reduce
from operator import add

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.decoder.history import History
from torch_lm_utils.decoder.modules import Modules
from torch_lm_utils.models.blocks import DeltaRule, ShortConvolution

# The delta rule takes this many tokens at once. Its work for each grows with their number.
_TILE_TOKENS = 64


def run_convolution(
    block: ShortConvolution, modules: Modules, layer: int, histories: Sequence[History], x: Tensor
) -> Tensor:
    """The block's output `[tokens, hidden]`: a convolution with a gate before it and a gate after it."""
    before, after, values = modules.linear("in_proj", x).chunk(3, dim=1)
    outputs = []
    gated = modules.split(before * values)
    for sequence, history, rows in zip(modules.sequences(), histories, gated, strict=True):
        convolved, recent = _convolve(sequence.parameter("conv.weight"), history.recall(layer), rows, history)
        history.remember(layer, recent)
        outputs.append(convolved + sequence.parameter("conv.bias") if block.has_bias else convolved)
    return modules.linear("out_proj", after * modules.join(outputs))


def run_delta_rule(
    block: DeltaRule, modules: Modules, layer: int, histories: Sequence[History], x: Tensor
) -> Tensor:
    """The block's output `[tokens, hidden]`. The projections run on the whole batch, the rest by sequence."""
    projected = [modules.split(modules.linear(f"in_proj_{name}", x)) for name in ("qkv", "b", "a")]
    sequences = zip(modules.sequences(), histories, *projected, strict=True)
    recalled = modules.join([_run_sequence(block, layer, *sequence) for sequence in sequences])
    return modules.linear("out_proj", recalled * F.silu(modules.linear("in_proj_z", x)))


def _run_sequence(
    block: DeltaRule, layer: int, modules: Modules, history: History, qkv: Tensor, b: Tensor, a: Tensor
) -> Tensor:
    """From one sequence's projections to its normalised `[tokens, value_heads * value_dim]`."""
    recent, memory = history.recall(layer).tensor_split([(block.kernel_size - 1) * qkv.shape[1]])
    qkv, recent = _convolve(modules.parameter("conv1d.weight"), recent, qkv, history)
    query, key, value = F.silu(qkv).split(block.widths, dim=1)

    def unit_heads(rows: Tensor) -> Tensor:
        heads = torch.unflatten(rows, 1, (block.key_heads, -1))
        heads = heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        return heads.repeat_interleave(block.value_heads // block.key_heads, dim=1)

    log_decay = -modules.parameter("A_log").exp() * F.softplus(a + modules.parameter("dt_bias"))
    rate, value = b.sigmoid(), torch.unflatten(value, 1, (block.value_heads, -1))
    real = history.token_mask()
    if real is not None:
        rate, log_decay = rate * real, log_decay * real  # Padding neither corrects the memory nor fades it.
    inputs = (unit_heads(query) * block.key_dim**-0.5, unit_heads(key), value, rate, log_decay)
    memory, outputs = memory.view(block.value_heads, block.value_dim, block.key_dim), []
    for tile in zip(*(rows.transpose(0, 1).split(_TILE_TOKENS, dim=1) for rows in inputs), strict=True):
        output, memory = _delta_tile(memory, *tile)
        outputs.append(output.transpose(0, 1))
    history.remember(layer, torch.cat([recent, memory.flatten()]))
    gain, epsilon = modules.parameter("norm.weight"), modules.config.rms_norm_eps
    return F.rms_norm(torch.cat(outputs), [block.value_dim], gain, epsilon).flatten(1)


def _convolve(weight: Tensor, recent: Tensor, x: Tensor, history: History) -> tuple[Tensor, Tensor]:
    """Convolve each channel of `x` `[tokens, channels]`, which follows the flattened rows `recent`.

    Gives the result, and the rows that are recent afterwards.
    """
    real, size = history.token_mask(), weight.shape[2]
    # Padding on the left comes only before the first token, where zeros are right.
    rows = torch.cat([recent.view(-1, x.shape[1]), x if real is None else x * real])
    convolved = reduce(add, (rows[i : i + len(x)] * weight[:, 0, i] for i in range(size)))
    if real is None:
        return convolved, rows[len(x) :].flatten()
    end = (real[:, 0] * torch.arange(1, len(x) + 1, device=x.device).float()).amax(0, keepdim=True).long()
    return convolved, rows.index_select(0, end + torch.arange(size - 1, device=x.device)).flatten()


def _delta_tile(
    memory: Tensor, query: Tensor, key: Tensor, value: Tensor, rate: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs for some tokens, and the memory after them. All but `memory` are `[heads, tokens, ...]`.

    For one token after another, the rule is:

        memory = exp(log_decay) * memory
        correction = rate * (value - memory @ key)
        memory = memory + outer(correction, key)
        output = memory @ query

    Each correction depends on the earlier ones, and so they solve a triangular system of equations.
    """
    total, rate = log_decay.cumsum(1)[..., None], rate[..., None]
    since_start = total.exp()
    between = (total - total.mT).tril().exp().tril()  # [i, j]: how much of token j is left at token i
    surprises = rate * (value - since_start * key @ memory.mT)
    coupling = rate * between * (key @ key.mT)
    corrections = _solve(coupling, surprises)
    output = since_start * query @ memory.mT + between * (query @ key.mT) @ corrections
    return output, since_start[:, -1:] * memory + (between[:, -1:].mT * corrections).mT @ key


def _solve(lower: Tensor, right: Tensor) -> Tensor:
    """`x` in `x + lower.tril(-1) @ x = right`."""
    if not torch.compiler.is_exporting():
        return torch.linalg.solve_triangular(lower, right, upper=False, unitriangular=True)  # type: ignore[no-any-return]
    # Runtimes have no solver. So invert the blocks along the diagonal, whose size doubles in each round.
    places = range(lower.shape[1])
    inverse = lower.new_tensor([[i == j for j in places] for i in places]).expand_as(lower)
    for size in (2**power for power in range((len(places) - 1).bit_length())):
        joins = lower.new_tensor([[i > j and (i ^ j) // size == 1 for j in places] for i in places])
        inverse = inverse - inverse.bmm(lower * joins).bmm(inverse)
    return inverse.bmm(right)
