"""What this machine can do at best, and what a step asks of it."""

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import torch

from torch_lm_utils import native
from torch_lm_utils.decoder.native_engine import kernels
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.models.weights import HEAD, Matrix
from torch_lm_utils.quant.matrix import Quantized
from torch_lm_utils.runtime.model import Model

# Far more than any processor's caches hold.
_PROBE_BYTES = 2**30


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
    """Of the weights, and of a float16 cache, that must be read."""
    float_ops: int
    int8_ops: int


def measure_limits() -> Limits:
    """Time loops that only read or only multiply, and keep each one's best run. Takes about a second."""
    if not native.module:
        raise UnsupportedError(f"The machine's limits cannot be measured: {native.why_missing}.")
    probes, threads = kernels(), torch.get_num_threads()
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

    In the last layer, the other tokens need only their keys and values.
    """
    config, weights = model.config, model._engine.weights
    uses: list[tuple[Matrix, int]] = [(weights.linears[HEAD].weight, 1)]
    pairs = entries = 0
    for index, window in enumerate(config.windows):
        wanted = 1 if index == config.num_hidden_layers - 1 else tokens
        for name, linear in weights.layer(index).linears.items():
            uses.append((linear.weight, tokens if name in ("k_proj", "v_proj") else wanted))
        reach = window or context + tokens
        pairs += sum(min(reach, context + tokens - i) for i in range(wanted))
        entries += min(reach + wanted - 1, context + tokens)

    def operations(*, quantized: bool) -> int:
        return sum(2 * m.shape[0] * m.shape[1] * n for m, n in uses if isinstance(m, Quantized) == quantized)

    return StepCost(
        sum(matrix.nbytes for matrix, _ in uses) + 4 * entries * config.num_key_value_heads * config.head_dim,
        operations(quantized=False) + 4 * pairs * config.num_attention_heads * config.head_dim,
        operations(quantized=True),
    )


def _best_rate(probe: Callable[..., int], *arguments: object) -> float:
    rates = []
    for _ in range(4):
        started = perf_counter()
        rates.append(probe(*arguments) / (perf_counter() - started))
    return max(rates)
