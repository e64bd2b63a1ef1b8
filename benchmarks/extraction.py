"""The time, memory and accuracy of `extract_adapter`, beside `torch.svd_lowrank` of the whole difference."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

import torch_lm_utils as tlu
from benchmarks import probes
from benchmarks.report import OURS, Table
from benchmarks.settings import Settings
from torch_lm_utils.display import format_bytes

RANK = 16
SHAPE = (14336, 4096)


def extraction(settings: Settings) -> Iterator[Table]:
    generator = torch.Generator().manual_seed(0)
    base = torch.empty(SHAPE, dtype=torch.bfloat16).normal_(std=0.02, generator=generator)
    tuned = base + torch.empty_like(base).normal_(std=0.002, generator=generator)
    change = tuned.float() - base
    best = float(torch.linalg.eigvalsh(change.T @ change)[-RANK:].sum())
    table = Table(
        "Extracting an adapter",
        f"Rank {RANK} from one {SHAPE[0]:,} x {SHAPE[1]:,} matrix, the largest in a layer of an 8B model. "
        "The change is random, which is the hardest kind. Memory includes the pages of both files.",
    )
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("tuned.safetensors", "base.safetensors")]
        for weight, file in zip((tuned, base), files, strict=True):
            tlu.save_tensors({"proj.weight": weight}, file)
        for engine, probe in ((OURS, probes.extract_ours), ("torch.svd_lowrank", probes.extract_torch)):
            cost = probes.in_fresh_process(probe, *files, RANK)
            row = {
                "engine": engine,
                "time": f"{cost['seconds']:.1f} s",
                "memory": format_bytes(cost["bytes"]),
            }
            table.rows.append(row | {"of what the exact SVD keeps": f"{cost['kept'] / best:.1%}"})
    yield table
