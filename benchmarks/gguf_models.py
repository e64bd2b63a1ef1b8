"""Both engines on the very same GGUF files: speed, accuracy, the first token, and memory."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from transformers import AutoConfig

import torch_lm_utils as tlu
from benchmarks import probes
from benchmarks.accuracy import divergence_rows
from benchmarks.checkpoints import SPARSE, checkpoint, prose_ids
from benchmarks.engines import interleaved_medians
from benchmarks.gguf_files import gguf_file
from benchmarks.probes import in_fresh_process
from benchmarks.report import OURS, PEER, Table, verdict
from benchmarks.settings import Format, Settings
from benchmarks.throughput import PASSING_DECODE_SHARE, race

KINDS = ("Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")


def same_files(settings: Settings) -> Iterator[Table]:
    """A real mixture of experts, as llama.cpp's converter and quantiser write it."""
    settings = replace(settings, model=SPARSE, transformers=False)
    prefill_target = 2.5 if "vnni" in tlu.info()["instruction_set"] else 2.3
    chosen = [Format(kind, None, kind, prefill_target, 1.5) for kind in KINDS]
    results, note = race(settings, chosen, settings.prefill, settings.short_prompt)
    passing_shares = {"decode": PASSING_DECODE_SHARE, "prefill": None}
    rows = [result.row(result.target, passing_shares[result.phase]) for result in results]
    yield Table(f"{SPARSE} from GGUF files", note, rows)
    note = f"Mean KL against transformers in float32, over {settings.prose:,} tokens."
    yield Table("Accuracy from GGUF files", note, list(divergence_rows(SPARSE, chosen, settings.prose)))


def first_tokens(settings: Settings) -> Iterator[Table]:
    """The time and memory that it takes to start from a file."""
    folder, prompt = checkpoint(SPARSE), prose_ids(settings.short_prompt, SPARSE)
    config = AutoConfig.from_pretrained(folder)
    head_dim = config.hidden_size // config.num_attention_heads
    cache = len(prompt) * config.num_hidden_layers * 2 * config.num_key_value_heads * head_dim * 2
    rows = []
    for kind in KINDS:
        path = gguf_file(folder, kind)
        trials = {
            OURS: partial(in_fresh_process, probes.first_token_ours, path, prompt),
            PEER: partial(in_fresh_process, probes.first_token_llama_cpp, path, prompt),
        }
        medians = interleaved_medians(trials, settings.repeats)
        ours, theirs = (medians[engine]["seconds"] for engine in trials)
        rows.append(
            {"file": kind, "figure": "ms to the first token"}
            | {OURS: f"{ours * 1e3:,.0f}", PEER: f"{theirs * 1e3:,.0f}", "ratio": f"{ours / theirs:.2f}x"}
            | verdict("at most 1.5x", ours <= 1.5 * theirs)
        )
        size, peak = path.stat().st_size, medians[OURS]["bytes"]
        rows.append(
            {"file": kind, "figure": "peak resident MB"}
            | {engine: f"{medians[engine]['bytes'] / 1e6:,.0f}" for engine in trials}
            | {"ratio": f"{peak / size:.2f}x the file"}
            | verdict("under 1.3x, plus the cache", peak < 1.3 * size + cache)
        )
    note = (
        f"From a file in the page cache to the token after a prompt of {len(prompt)}, in a fresh process, "
        "imports aside. It includes building the tokenizer."
    )
    yield Table("Starting from a GGUF file", note, rows)
