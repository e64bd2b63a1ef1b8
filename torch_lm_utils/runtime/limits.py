"""What this machine can do at best, and what a step asks of it."""

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import torch

from torch_lm_utils import native
from torch_lm_utils.decoder.native_engine import kernels
from torch_lm_utils.decoder.weights import EMBEDDING, HEAD
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.runtime.model import Model

# Far more than any processor's caches hold.
_PROBE_BYTES = 2**30


class Limits(NamedTuple):
    """Peak rates per second, on torch's thread count. A multiply-add is two operations."""

    bytes_per_second: float
    float_flops: float
    int8_ops: float


class StepCost(NamedTuple):
    bytes: int
    """Of the weights, and of a float16 cache, that must be read."""
    matrix_ops: int
    attention_ops: int


def measure_limits() -> Limits:
    """Time loops that only read or only multiply, and keep each one's best run. Takes about a second."""
    if not native.module:
        raise UnsupportedError(f"The machine's limits cannot be measured: {native.why_missing}.")
    probes, threads = kernels(), torch.get_num_threads()
    data = torch.ones(_PROBE_BYTES, dtype=torch.uint8, device="cpu")
    return Limits(
        max(_best_rate(probes.probe_reading, threads, data, streams) for streams in (1, 2, 4, 8)),
        2 * _best_rate(probes.probe_arithmetic, threads, False),
        2 * _best_rate(probes.probe_arithmetic, threads, True),
    )


def step_cost(model: Model, tokens: int, context: int) -> StepCost:
    """The least work to feed `tokens` tokens after `context` others, and get the last one's logits."""
    config, linears = model.config, model._engine.weights.linears
    head = linears[HEAD].weight
    matrices = [linear.weight for path, linear in linears.items() if path not in (EMBEDDING, HEAD)]
    windows = [window or context + tokens for window in config.windows]
    pairs = sum(min(window, context + i + 1) for window in windows for i in range(tokens))
    entries = sum(min(window + tokens - 1, context + tokens) for window in windows)
    return StepCost(
        sum(matrix.nbytes for matrix in [*matrices, head])
        + entries * 2 * config.num_key_value_heads * config.head_dim * 2,
        2
        * (
            tokens * sum(rows * columns for rows, columns in (m.shape for m in matrices))
            + head.shape[0] * head.shape[1]
        ),
        4 * pairs * config.num_attention_heads * config.head_dim,
    )


def _best_rate(probe: Callable[..., int], *arguments: object) -> float:
    rates = []
    for _ in range(4):
        started = perf_counter()
        rates.append(probe(*arguments) / (perf_counter() - started))
    return max(rates)
