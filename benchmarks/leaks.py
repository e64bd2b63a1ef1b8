"""What a long-lived process pays: for the import, for many models and adapters, and while idle.

Exits with status 1 if a target is missed. Memory is read the way Linux reports it.
"""

import argparse
import gc
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peft
import psutil
import torch
import transformers

import torch_lm_utils as tlu
from benchmarks.report import MISSED, Table, verdict

WARM_UP_ROUNDS = 200
# The allocator keeps a few arenas' worth of freed memory. 200 bytes lost in each round would be more.
ALLOWED_GROWTH = {"anonymous memory, kB": 2000, "descriptors": 0, "mappings": 4, "threads": 0}
IMPORT = """
import sys, time, torch
sys.dont_write_bytecode = False  # pip compiles an installed package; a checkout is compiled by the first run.
start = time.perf_counter()
from torch_lm_utils import load_adapter, load_model
print(time.perf_counter() - start)
"""


def save_model_and_adapters(folder: Path) -> None:
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_attention_heads=4
    )
    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    for rank in (4, 8):
        settings = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
        peft.get_peft_model(transformers.LlamaForCausalLM(config), settings).save_pretrained(
            folder / f"rank{rank}"
        )


def one_round(folder: Path, index: int) -> None:
    model = tlu.load_model(folder / "model", quantize="int8" if index % 10 == 0 else None, backend="native")
    session = model.session(adapter=tlu.load_adapter(folder / "rank4"))
    session.feed(list(range(1 + index % 20)))
    session.set_adapter(tlu.load_adapter(folder / "rank8"))
    session.fork().feed([1])


def usage() -> dict[str, int]:
    gc.collect()
    process = psutil.Process()
    memory = process.memory_info()
    mappings = process.memory_maps(grouped=False)
    counts = (memory.rss - memory.shared) // 1000, process.num_fds(), len(mappings), process.num_threads()
    return dict(zip(ALLOWED_GROWTH, counts, strict=True))


def growth(folder: Path, rounds: int) -> Table:
    readings = []
    for count in (WARM_UP_ROUNDS, rounds // 2, rounds - rounds // 2):
        for index in range(count):
            one_round(folder, index)
        usage()  # Reading the mappings takes memory itself.
        readings.append(usage())
    first, _, last = readings
    rows = [
        {"what": name}
        | {
            when: f"{found[name]:,}"
            for when, found in zip(("start", "halfway", "end"), readings, strict=True)
        }
        | verdict(f"grows by at most {allowed:,}", last[name] - first[name] <= allowed)
        for name, allowed in ALLOWED_GROWTH.items()
    ]
    note = f"{rounds:,} rounds of loading a tiny model and two adapters, feeding, swapping and dropping them."
    return Table("Leaks", note, rows)


def fixed_costs(folder: Path) -> Table:
    importing = statistics.median(
        float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(5)
    )
    session = tlu.load_model(folder / "model", backend="native").session()
    session.feed(list(range(100)))
    start = time.process_time()
    time.sleep(2)
    idle = time.process_time() - start
    rows = [
        {"what": "import, after torch's", "ms": f"{importing * 1e3:.0f}"}
        | verdict("under 200", importing < 0.2),
        {"what": "CPU time in 2 s after a step", "ms": f"{idle * 1e3:.1f}"}
        | verdict("under 20", idle < 0.02),
    ]
    return Table("Import and idle threads", f"On {torch.get_num_threads()} threads.", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10_000)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name:
        save_model_and_adapters(Path(name))
        text = "\n".join(table.markdown() for table in (fixed_costs(Path(name)), growth(Path(name), rounds)))
    print(text)
    sys.exit(MISSED in text)


if __name__ == "__main__":
    main()
