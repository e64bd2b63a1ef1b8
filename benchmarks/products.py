"""The native product of each type that runs packed, apart from any model."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import torch

from benchmarks.report import Table
from benchmarks.settings import Settings
from torch_lm_utils import native
from torch_lm_utils.quant.encodings import ENCODINGS, mlx_encoding
from torch_lm_utils.quant.layout import PLAIN_LAYOUTS, Layout
from torch_lm_utils.quant.matrix import native_matrix
from torch_lm_utils.quant.quantized import Quantized, allocate

_SHAPE = ROWS, COLUMNS = 4096, 2048
_TOTAL_BYTES = 2**29
"""Far more than a processor's caches hold."""
_MLX_TYPES = (*((bits, 64) for bits in (8, 6, 5, 4, 3, 2)), (4, 32), (4, 128))
"""Bits, and columns in a group."""
_LAYOUTS = {
    **PLAIN_LAYOUTS,
    **{name: encoding.layout for name, encoding in ENCODINGS.items()},
    **{
        f"mlx {bits}-bit, {group}": mlx_encoding(bits, group, "bfloat16").layout for bits, group in _MLX_TYPES
    },
}


def packed_types(settings: Settings) -> Iterator[Table]:
    """Steps of one token, of eight, and of a whole prompt."""
    kernels, threads = native.kernels(), torch.get_num_threads()
    total_bytes = _TOTAL_BYTES * settings.prefill // Settings.prefill  # A smoke run takes less.
    plain_bytes = torch.empty(total_bytes, dtype=torch.uint8)
    native.module.prefer_huge_pages(plain_bytes)
    plain_bytes.fill_(1)
    note = (
        f"Matrices of {ROWS:,} x {COLUMNS:,}, with the rounding of their input, on {threads} threads. "
        f"Steps of 1 and 8 tokens go through {total_bytes / 2**20:,.0f} MiB of them. The limit is a loop "
        f"that only reads, timed in turn with each type. Each time is the best of {settings.repeats}. "
        "`TORCH_LM_ISA` chooses another instruction set."
    )
    table = Table(f"Products of each packed type, on {kernels.name}", note)
    for name, layout in _LAYOUTS.items():
        matrices = _filled_matrices(layout, total_bytes)
        linears = [native.module.linear(native_matrix(m), None, None, 1.0, None, None) for m in matrices]
        steps = [(1, linears), (8, linears), (settings.prefill, linears[:2])]
        readers = [partial(kernels.probe_reading, threads, plain_bytes, streams) for streams in (1, 2, 4, 8)]
        products = [_products(tokens, chosen) for tokens, chosen in steps]
        seconds = _best_seconds(products + readers, settings.repeats)
        rate = sum(matrix.nbytes for matrix in matrices) / seconds[0]
        row = {
            "type": name,
            "bits a weight": f"{8 * matrices[0].nbytes / (ROWS * COLUMNS):.2f}",
            "1 token, GB/s": f"{rate / 1e9:.1f}",
            "of the limit": f"{rate * min(seconds[len(steps) :]) / total_bytes:.0%}",
        }
        for (tokens, chosen), elapsed in zip(steps[1:], seconds[1:], strict=False):
            row[f"{tokens} tokens, GMAC/s"] = f"{tokens * len(chosen) * ROWS * COLUMNS / elapsed / 1e9:,.0f}"
        table.rows.append(row)
    yield table


def _filled_matrices(layout: Layout, total_bytes: int) -> list[Quantized]:
    """The values of the weights do not change the time, as long as none is denormal."""
    cpu = torch.device("cpu")
    count = total_bytes // allocate([(layout, _SHAPE)], cpu)[0].nbytes
    matrices = allocate([(layout, _SHAPE)] * count, cpu)
    for matrix in matrices:
        for tensor in matrix.tensors.values():
            tensor.fill_(1)
    return matrices


def _products(tokens: int, linears: Sequence[Any]) -> Callable[[], None]:
    project, threads = native.kernels().project, torch.get_num_threads()
    x, out = torch.randn(tokens, COLUMNS).numpy(), torch.zeros(tokens, ROWS).numpy()

    def run() -> None:
        for linear in linears:
            project(threads, linear, x, out)

    return run


def _best_seconds(jobs: Sequence[Callable[[], object]], repeats: int) -> list[float]:
    """Each job's least time, with the jobs run in turn."""
    best = [float("inf")] * len(jobs)
    for _ in range(repeats):
        for index, job in enumerate(jobs):
            start = perf_counter()
            job()
            best[index] = min(best[index], perf_counter() - start)
    return best
