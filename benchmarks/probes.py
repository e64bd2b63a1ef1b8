"""Measurements that need a process in which nothing else has run. They read Linux's /proc."""

import gc
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Imports are no part of any figure here, so they all come first.
import tokenizers
import torch

from torch_lm_utils import extract_adapter, load_model, native, open_tensors


def in_fresh_process(probe: Callable[..., dict[str, float]], *arguments: Any) -> dict[str, float]:
    """Call one of this file's functions in a new interpreter."""
    command = [sys.executable, "-m", __name__, probe.__name__, json.dumps(arguments, default=str)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def load_ours(folder: str, collect: bool) -> dict[str, float]:
    if collect:
        gc.collect()
    start = time.perf_counter()
    model = load_model(folder, backend="native")
    seconds = time.perf_counter() - start
    del model  # Only now, so that unmapping is not timed.
    return {"seconds": seconds}


def load_llama_cpp(path: str) -> dict[str, float]:
    from benchmarks.llama_cpp_peer import LlamaCpp

    return {"seconds": LlamaCpp(Path(path)).load_seconds}


def first_token_ours(path: str, prompt: list[int]) -> dict[str, float]:
    return _cost(lambda: load_model(path, backend="native").generate(prompt, max_new_tokens=1).text)


def first_token_llama_cpp(path: str, prompt: list[int]) -> dict[str, float]:
    from benchmarks.llama_cpp_peer import LlamaCpp

    return _cost(lambda: LlamaCpp(Path(path)).feed(prompt))


def tokenizer_memory(folder: str) -> dict[str, float]:
    before = status_bytes("RssAnon")
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.encode("A first text.")
    return {"bytes": status_bytes("RssAnon") - before}


def generation_memory(folder: str, prompt: list[int], count: int) -> dict[str, float]:
    before = status_bytes("RssAnon")
    session = load_model(folder, backend="native").session()
    tokens = len(session.generate(prompt, max_new_tokens=count, temperature=0, draft=False).token_ids)
    return {"bytes": status_bytes("RssAnon") - before, "tokens": tokens}


def peak_memory(folder: str, prompt: list[int]) -> dict[str, float]:
    session = load_model(folder, backend="native").session()
    Path("/proc/self/clear_refs").write_text("5", encoding="utf-8")  # Forgets the peak so far.
    session.feed(prompt)
    return {"bytes": status_bytes("VmHWM")}


def cache_memory(folder: str, length: int) -> dict[str, float]:
    model = load_model(folder, quantize="int8", backend="native")
    model.session().feed([5] * 512)  # The kernels' working memory, which all sessions share.
    before, session = status_bytes("RssAnon"), model.session()
    session.feed([5] * length)
    return {"bytes": status_bytes("RssAnon") - before}


def time_outside_kernels(
    folder: str, prompt: list[int], count: int, options: dict[str, Any]
) -> dict[str, float]:
    """Seconds for each token of `generate` after its first piece: in all, and outside native calls."""
    inside = 0.0

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal inside
            start = time.perf_counter()
            result = function(*args, **kwargs)
            inside += time.perf_counter() - start
            return result

        return call

    classes = [value for value in vars(native.module).values() if isinstance(value, type)]
    for owner in (native.module, *classes):
        for name, value in list(vars(owner).items()):
            if type(value).__name__ in ("nb_func", "nb_method") and not name.startswith("__"):
                setattr(owner, name, timed(value))

    session = load_model(folder, quantize="int8", backend="native").session()
    pieces = iter(session.generate(prompt, max_new_tokens=count, draft=False, **options))
    next(pieces)
    inside, position, start = 0.0, len(session.tokens), time.perf_counter()
    for _ in pieces:
        pass
    total, steps = time.perf_counter() - start, len(session.tokens) - position
    return {"step": total / steps, "outside": (total - inside) / steps, "share": 1 - inside / total}


def extract_ours(tuned: str, base: str, rank: int) -> dict[str, float]:
    adapters = []
    cost = _cost(lambda: adapters.append(extract_adapter(tuned, base, rank=rank)))
    return cost | {"kept": adapters[0]["proj"].norm ** 2}


def extract_torch(tuned: str, base: str, rank: int) -> dict[str, float]:
    """With twice the rank, and torch's default of two iterations."""
    after, before = (open_tensors(file)["proj.weight"] for file in (tuned, base))
    factors: list[torch.Tensor] = []
    cost = _cost(lambda: factors.extend(torch.svd_lowrank(after.float() - before, q=2 * rank)))
    return cost | {"kept": float(factors[1][:rank].square().sum())}


def _cost(work: Callable[[], object]) -> dict[str, float]:
    """The time that `work` takes, and how far it raises the peak of resident memory."""
    before, start = status_bytes("VmRSS"), time.perf_counter()
    work()
    return {"seconds": time.perf_counter() - start, "bytes": status_bytes("VmHWM") - before}


def status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text(encoding="utf-8").splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
