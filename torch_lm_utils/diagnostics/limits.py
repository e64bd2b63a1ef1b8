"""What this machine can do at best, and what a step asks of it."""

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import torch

from torch_lm_utils import native
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.models.blocks import Attention, DeltaRule, Experts
from torch_lm_utils.models.weights import HEAD, PER_LAYER_PROJECTION, layer_prefix
from torch_lm_utils.quant.matrix import Matrix
from torch_lm_utils.quant.quantized import Quantized
from torch_lm_utils.runtime.model import Model

# Far more than any processor's caches hold.
_PROBE_BYTES = 2**30
_FEED_STATE = ("k_proj", "v_proj", "in_proj")


class Limits(NamedTuple):
    """Peak rates per second, on torch's thread count. A multiply-add is two operations."""

    bytes_per_second: float
    float_flops: float
    int8_ops: float

    def least_seconds(self, cost: "StepCost") -> tuple[float, str]:
        """A step can be no faster than its reading, nor than its arithmetic. Says which is slower."""
        arithmetic = cost.float_ops / self.float_flops + cost.int8_ops / self.int8_ops
        return max((cost.bytes / self.bytes_per_second, "memory"), (arithmetic, "arithmetic"))


class StepCost(NamedTuple):
    bytes: int
    """Of the weights, and of the default cache, that must be read."""
    float_ops: int
    int8_ops: int


def measure_limits() -> Limits:
    """Time loops that only read or only multiply, and keep each one's best run. Takes about a second."""
    if not native.module:
        raise UnsupportedError(f"The machine's limits cannot be measured: {native.why_missing}.")
    probes, threads = native.kernels(), native.threads()
    data = torch.empty(_PROBE_BYTES, dtype=torch.uint8, device="cpu")
    native.module.prefer_huge_pages(data)
    data.numpy().fill(1)  # Pages that were never written are all the same one.
    return Limits(
        max(_best_rate(probes.probe_reading, threads, data, streams) for streams in (1, 2, 4, 8)),
        2 * _best_rate(probes.probe_arithmetic, threads, False),
        2 * _best_rate(probes.probe_arithmetic, threads, True),
    )


def step_cost(model: Model, tokens: int, context: int) -> StepCost:
    """The least work to feed `tokens` tokens after `context` others, and get the last one's logits.

    The other tokens go only as far as the last layer that keeps a state, and there they need only add to it.
    Tokens are taken to choose their experts evenly.
    """
    config, weights = model.config, model._engine.weights
    costs = [_product_cost(weights.linears[HEAD].weight, 1)]
    if config.per_layer_inputs:
        costs.append(_product_cost(weights.linears[PER_LAYER_PROJECTION].weight, tokens))
    sharing = [index for index, block in config.attention_layers.items() if block.kv_source is not None]
    last = min(sharing, default=config.num_hidden_layers) - 1
    for index, layer in enumerate(config.layers):
        wanted = tokens if index < last else 1
        for block in (branch.block for branch in layer.walk()):
            for name in block.projections(config.hidden_size):
                matrix = weights.linears[layer_prefix(index) + block.prefix + name].weight
                share = 1.0
                if isinstance(block, Experts) and name != block.router:
                    share = block.chosen / block.count
                costs.append(_product_cost(matrix, tokens if name.startswith(_FEED_STATE) else wanted, share))
        mixer = layer.mixer.block
        if isinstance(mixer, Attention):
            costs.append(_attention_cost(mixer, wanted, context + tokens, model._engine.cache_dtype))
        else:
            # Each number of the state is read and written, and a delta rule has 7 operations for it.
            size = mixer.state_size(config.hidden_size)
            costs.append(StepCost(8 * size, (7 if isinstance(mixer, DeltaRule) else 2) * size * tokens, 0))
    return StepCost(*map(sum, zip(*costs, strict=True)))


def _product_cost(matrix: Matrix, tokens: int, share: float = 1.0) -> StepCost:
    """For a matrix that each token takes with a chance of `share`."""
    read = round(matrix.nbytes * (1 - (1 - share) ** tokens))
    operations = round(2 * matrix.shape[0] * matrix.shape[1] * tokens * share)
    return StepCost(read, 0, operations) if isinstance(matrix, Quantized) else StepCost(read, operations, 0)


def _attention_cost(block: Attention, queries: int, length: int, dtype: torch.dtype) -> StepCost:
    """For the last `queries` of `length` tokens."""
    reach = block.window or length
    pairs = sum(min(reach, length - i) for i in range(queries))
    entries = min(reach + queries - 1, length)
    read = 2 * entries * block.kv_heads * block.head_dim * dtype.itemsize
    return StepCost(read, 4 * pairs * block.heads * block.head_dim, 0)


def _best_rate(probe: Callable[..., int], *arguments: object) -> float:
    rates = []
    for _ in range(4):
        started = perf_counter()
        rates.append(probe(*arguments) / (perf_counter() - started))
    return max(rates)
