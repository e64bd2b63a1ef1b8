"""What surrounds the kernels: load time, memory, extra threads, and the Python in a step."""

from collections.abc import Iterator, Mapping
from functools import partial

import torch
from transformers import AutoConfig, LlamaConfig

from benchmarks import probes
from benchmarks.checkpoints import SMALL, WINDOWED, checkpoint, prose_ids
from benchmarks.engines import Ours, interleaved_medians, rates_trial
from benchmarks.gguf_files import gguf_file
from benchmarks.probes import in_fresh_process
from benchmarks.report import OURS, PEER, Table, verdict
from benchmarks.settings import Settings
from torch_lm_utils import load_model


def load_time(settings: Settings) -> Iterator[Table]:
    """`load_model` beside `llama_model_load_from_file`."""
    folder = checkpoint(settings.model)
    starts = {"straight after the imports": False, "after `gc.collect()`": True}
    trials = {name: partial(in_fresh_process, probes.load_ours, folder, starts[name]) for name in starts}
    trials[PEER] = partial(in_fresh_process, probes.load_llama_cpp, gguf_file(folder))
    found = {name: times["seconds"] for name, times in interleaved_medians(trials, settings.repeats).items()}
    rows = [
        {"when": name, OURS: f"{found[name] * 1e3:.0f}", PEER: f"{found[PEER] * 1e3:.0f}"}
        | verdict("no longer", found[name] <= found[PEER])
        for name in starts
    ]
    note = (
        f"Milliseconds to load {settings.model} in 16 bits from the page cache, in a fresh process. "
        "llama.cpp's time leaves out making a context, and ours parsing the tokenizer. Importing torch can "
        "leave a full garbage collection due, which then falls in whatever runs next."
    )
    yield Table("Load time", note, rows)


def memory(settings: Settings) -> Iterator[Table]:
    """Memory after a short generation, and its growth with the prompt."""
    folder = checkpoint(settings.model)
    tokenizer = in_fresh_process(probes.tokenizer_memory, folder)["bytes"]
    run = in_fresh_process(
        probes.generation_memory, folder, prose_ids(settings.short_prompt), settings.decode
    )
    held = run["bytes"] - tokenizer

    short, long = settings.prefill, 10 * settings.prefill
    low, high = (in_fresh_process(probes.peak_memory, folder, prose_ids(n))["bytes"] for n in (short, long))
    config = LlamaConfig.from_pretrained(folder)
    cache = (long - short) * config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 2
    rows = [
        {
            "figure": f"anonymous, after {settings.short_prompt} + {run['tokens']} tokens, "
            f"beyond imports and the tokenizer's {tokenizer / 1e6:.0f} MB",
            "MB": f"{held / 1e6:.1f}",
            **verdict("under 64", held < 64e6),
        },
        {
            "figure": f"growth of the resident peak from {short:,} to {long:,} tokens of prompt",
            "MB": f"{(high - low) / 1e6:.1f}",
            **verdict(f"the KV cache's {cache / 1e6:.1f}, within 5%", high - low <= 1.05 * cache),
        },
    ]
    yield Table("Memory", f"{settings.model} in 16 bits, each figure from a fresh process.", rows)


def window_memory(settings: Settings) -> Iterator[Table]:
    """The memory that a long prompt leaves in use, in a model whose layers mostly slide."""
    folder, length = checkpoint(WINDOWED), min(16_000, 4 * settings.long_prompt)
    config = AutoConfig.from_pretrained(folder)
    entries = [
        min(length, config.sliding_window) if "sliding" in kind else length for kind in config.layer_types
    ]
    needed = sum(entries) * 2 * config.num_key_value_heads * config.head_dim * 2
    held = in_fresh_process(probes.cache_memory, folder, length)["bytes"]
    row = {
        "held, MB": f"{held / 1e6:.1f}",
        "needed, MB": f"{needed / 1e6:.1f}",
        "ratio": f"{held / needed:.2f}x",
    }
    note = (
        f"Growth of anonymous memory over {length:,} tokens on random weights in {WINDOWED}, beside the "
        "float16 cache that its windows and full layers need."
    )
    yield Table("Sliding layers", note, [row | verdict("under 1.3x", held < 1.3 * needed)])


def extra_threads(settings: Settings) -> Iterator[Table]:
    """More threads than there are cores for them."""
    cores = torch.get_num_threads()
    engine = Ours(load_model(checkpoint(SMALL), quantize="int8", backend="native"))
    ids = prose_ids(settings.prefill + settings.decode)
    rates = rates_trial(
        engine, ids, prefill=settings.prefill, context=settings.short_prompt, decode=settings.decode
    )

    def on(threads: int) -> Mapping[str, float]:
        torch.set_num_threads(threads)
        try:
            return rates()
        finally:
            torch.set_num_threads(cores)

    found = interleaved_medians(
        {n: partial(on, n) for n in (1, cores, 2 * cores, 4 * cores)}, settings.repeats
    )
    rows = [
        {"threads": str(n)} | {phase: f"{rate:,.1f}" for phase, rate in each.items()}
        for n, each in found.items()
    ]
    yield Table("Threads", f"Tokens/s of {SMALL} in int8, on {cores} cores.", rows)


def python_share(settings: Settings) -> Iterator[Table]:
    """The part of a `generate` step that is spent outside native calls."""
    run = partial(
        in_fresh_process,
        probes.time_outside_kernels,
        checkpoint(SMALL),
        prose_ids(settings.short_prompt),
        2 * settings.decode,
    )
    trials = {
        "greedy": partial(run, {"temperature": 0}),
        "temperature 0.8, top-p 0.9": partial(run, {"temperature": 0.8, "top_p": 0.9, "seed": 0}),
    }
    note = f"Python, sampling and detokenising in a step of `generate` on {SMALL} in int8."
    rows = [
        {
            "sampling": name,
            "step, µs": f"{found['step'] * 1e6:,.0f}",
            "outside, µs": f"{found['outside'] * 1e6:,.0f}",
        }
        | {"share": f"{found['share']:.1%}"}
        | verdict("under 5%", found["share"] < 0.05)
        for name, found in interleaved_medians(trials, settings.repeats).items()
    ]
    yield Table("Around the kernels", note, rows)
