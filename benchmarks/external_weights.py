"""What saving and opening weights cost: memory beyond the input, and time against the tensor count.

Run as `python -m benchmarks.external_weights`. Memory is read from /proc, so this needs Linux.
"""

import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

import torch
from safetensors.torch import load_file

import torch_lm_utils as tlu
from torch_lm_utils import external
from torch_lm_utils.external.saving import Mode

MEMORY_LIMIT_MB = 128
LINEARITY_LIMIT = 1.5
"""How much longer each of 10,000 tensors may take than each of 1,000."""


def status_mb(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text(encoding="utf-8"))
    assert found
    return int(found[1]) * 1024 / 1e6


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def save_memory() -> bool:
    """Every tensor is larger than the limit, and half are transposed, so one whole copy would fail."""
    weights = {f"w{at}": torch.randn(6000, 6000) for at in range(4)}
    weights |= {name: weights[name].t() for name in ("w0", "w1")}
    print(
        f"Saving {sum(each.nbytes for each in weights.values()) / 1e6:.0f} MB: peak memory beyond the input"
    )
    savers = {mode: partial(external.save, mode=mode) for mode in get_args(Mode)}
    # One baseline for all, so that what the allocator keeps from one save counts against the next.
    baseline, peaks = status_mb("VmRSS"), []
    for name, save in {**savers, "save_tensors": tlu.save_tensors}.items():
        with TemporaryDirectory() as folder:
            Path("/proc/self/clear_refs").write_text("5", encoding="utf-8")  # Resets the peak.
            elapsed = seconds(partial(save, weights, Path(folder, "model")))
            peaks.append(status_mb("VmHWM") - baseline)
        print(f"  {name:12} {peaks[-1]:5.0f} MB  {elapsed:5.2f} s")
    return max(peaks) < MEMORY_LIMIT_MB


def save_scaling() -> bool:
    print("Saving 1,000 and 10,000 tensors of 1 kB: median of 3 interleaved runs")
    models = [{f"layers.{at}.weight": torch.randn(256) for at in range(count)} for count in (1000, 10_000)]
    ratios = []
    for mode in get_args(Mode):
        times: list[list[float]] = [[], []]
        for _ in range(3):
            for weights, taken in zip(models, times, strict=True):
                with TemporaryDirectory() as folder:
                    taken.append(seconds(partial(external.save, weights, Path(folder, "model"), mode=mode)))
        few, many = map(statistics.median, times)
        ratios.append(many / few / 10)
        print(f"  {mode:12} {few:5.2f} s  {many:5.2f} s  {ratios[-1]:.2f}x the time per tensor")
    return max(ratios) < LINEARITY_LIMIT


def open_cost() -> None:
    print("Opening 300 tensors of 1 MB and taking every view: median of 15 interleaved runs")
    with TemporaryDirectory() as folder:
        file, manifest = Path(folder, "model.safetensors"), Path(folder, "model.weights.json")
        tlu.save_tensors({f"layers.{at}.weight": torch.randn(500, 500) for at in range(300)}, file)
        external.save(tlu.open_tensors(file), manifest)
        openers: dict[str, Callable[[], object]] = {
            "open_tensors": lambda: dict(tlu.open_tensors(file)),
            "external.load": lambda: dict(external.load(manifest)),
            "safetensors": lambda: load_file(file),
        }
        runs = [[seconds(opener) for opener in openers.values()] for _ in range(15)]
        for name, times in zip(openers, zip(*runs, strict=True), strict=True):
            print(f"  {name:13} {statistics.median(times) * 1e3:5.1f} ms")

        tensors, before = tlu.open_tensors(file), status_mb("VmRSS")
        for tensor in tensors.values():
            tensor.sum()
        used = status_mb("VmRSS") - before
        tensors.release()
        print(f"Resident after use: {used:.0f} MB; after release(): {status_mb('VmRSS') - before:.0f} MB")


def main() -> None:
    checks = {f"under {MEMORY_LIMIT_MB} MB": save_memory(), "linear time": save_scaling()}
    open_cost()
    if missed := [name for name, passed in checks.items() if not passed]:
        raise SystemExit(f"Missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
