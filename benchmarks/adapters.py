"""Loading, binding and swapping an adapter, beside `PeftModel.from_pretrained`."""

import gc
import statistics
import tempfile
import time
from pathlib import Path

import peft
import torch
import transformers

import torch_lm_utils as tlu
from benchmarks.checkpoints import MEDIUM, checkpoint, random_adapter
from benchmarks.report import Table, verdict

ROUNDS = 7
SWAPS = 1000


def time_peft(base: transformers.PreTrainedModel, folder: Path) -> float:
    gc.collect()
    start = time.perf_counter()
    adapted = peft.PeftModel.from_pretrained(base, folder)
    seconds = time.perf_counter() - start
    adapted.unload()
    vars(base).pop("peft_config", None)
    return seconds


def time_ours(model: "tlu.Model", folder: Path) -> tuple[float, float]:
    """Load plus bind, and how much longer the first token then takes than the second."""
    gc.collect()
    start = time.perf_counter()
    session = model.session(adapter=tlu.load_adapter(folder))
    bound = time.perf_counter()
    session.feed([1])
    first = time.perf_counter()
    session.feed([1])
    return bound - start, (first - bound) - (time.perf_counter() - first)


def time_swap(model: "tlu.Model", adapters: list["tlu.Adapter"]) -> float:
    session = model.session()
    for adapter in adapters:
        session.set_adapter(adapter)
        session.feed([1, 2, 3])
    start = time.perf_counter()
    for index in range(SWAPS):
        session.set_adapter(adapters[index % len(adapters)])
    return (time.perf_counter() - start) / SWAPS


def main() -> None:
    source = checkpoint(MEDIUM)
    base = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    model, adapters = tlu.load_model(source), [random_adapter(source, seed) for seed in range(2)]
    with tempfile.TemporaryDirectory() as name:
        adapters[0].save(name)
        # Listing modules by their last name, as people do, is also PEFT's fastest way to find them.
        targets = sorted({path.rpartition(".")[2] for path in adapters[0]})
        peft.LoraConfig(r=16, lora_alpha=32, target_modules=targets).save_pretrained(name)
        rounds = [(time_peft(base, Path(name)), *time_ours(model, Path(name))) for _ in range(ROUNDS + 1)]
    theirs, ours, deferred = map(statistics.median, zip(*rounds[1:], strict=True))
    swap = time_swap(model, adapters)
    rows = [
        {"step": "`PeftModel.from_pretrained`", "ms": f"{theirs * 1e3:.1f}"},
        {
            "step": "`load_adapter` and binding",
            "ms": f"{ours * 1e3:.1f} ({theirs / ours:.1f}x)",
            **verdict("10x", theirs >= 10 * ours),
        },
        {"step": "extra time in the first token", "ms": f"{deferred * 1e3:.1f}"},
        {"step": "swap to a bound adapter", "ms": f"{swap * 1e3:.3f}", **verdict("under 1", swap < 1e-3)},
    ]
    note = f"{MEDIUM}, rank 16 on all projections, cached files. Medians of {ROUNDS} interleaved rounds."
    print(Table("Adapters", note, rows).markdown())


if __name__ == "__main__":
    main()
