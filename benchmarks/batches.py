"""`model.batch()` as it grows: against `feed_batch`, against llama.cpp's own batching, and with adapters."""

import time
from collections.abc import Iterator, Sequence
from functools import partial

import torch

import torch_lm_utils as tlu
from benchmarks.checkpoints import checkpoint, prose_ids, random_adapter
from benchmarks.engines import interleaved_medians, load_ours
from benchmarks.gguf_files import gguf_file
from benchmarks.llama_cpp_peer import LlamaCpp
from benchmarks.report import PEER, Table, verdict
from benchmarks.settings import FORMATS, Settings

SIZES = (1, 8, 32)
ADAPTERS = 8
BATCH, FED, ADAPTED = "`model.batch()`", "`feed_batch`", "with adapters"


def growing_batches(settings: Settings) -> Iterator[Table]:
    """Each engine decodes the tokens that the batch chose, after the same prompts."""
    folder, length = checkpoint(settings.model), settings.short_prompt + settings.decode
    model = load_ours(folder, FORMATS["int8"])
    adapters = [random_adapter(folder, seed) for seed in range(ADAPTERS)]
    all_prompts = torch.tensor(prose_ids(max(SIZES) * settings.short_prompt)).view(max(SIZES), -1).tolist()
    rows = []
    for size in SIZES:
        prompts = all_prompts[:size]
        texts = _generate(model, prompts, [None] * size, settings.decode)[0]
        peers = [
            LlamaCpp(gguf_file(folder, "Q8_0"), context=size * length, sequences=size, flash_attention=flash)
            for flash in (False, True)
        ]
        trials = {
            BATCH: partial(_batch_rate, model, prompts, [None] * size, settings.decode),
            FED: partial(_fed_rate, model, prompts, texts),
            ADAPTED: partial(_batch_rate, model, prompts, (adapters * size)[:size], settings.decode),
        } | {peer: partial(_peer_rate, peer, prompts, texts) for peer in peers}
        rates = {key: value["rate"] for key, value in interleaved_medians(trials, settings.repeats).items()}
        ours, theirs = rates[BATCH], max(rates[peer] for peer in peers)
        last_alone = _generate(model, prompts[-1:], [None], settings.decode)[0][0]
        of_fed, of_plain, wanted = ours / rates[FED], rates[ADAPTED] / ours, 0.93 if size == 1 else 0.8
        rows.append(
            {"sequences": str(size), BATCH: f"{ours:,.0f}", FED: f"{rates[FED]:,.0f} ({of_fed:.0%})"}
            | {PEER: f"{theirs:,.0f} ({ours / theirs:.2f}x)"}
            | {ADAPTED: f"{rates[ADAPTED]:,.0f} ({of_plain:.0%})"}
            | verdict(
                f"the text made alone, 85% of {FED}, and {wanted:.0%} {ADAPTED}",
                last_alone == texts[-1] and of_fed >= 0.85 and of_plain >= wanted,
            )
        )
    note = (
        f"Decoded tokens/s in all, of {settings.model} in int8 and in Q8_0. Only {BATCH} samples and makes "
        f"text. Sequences take turns with {ADAPTERS} unmerged rank-16 adapters on all seven projections."
    )
    yield Table("Batches", note, rows)


def _generate(
    model: tlu.Model, prompts: list[list[int]], adapters: Sequence[tlu.Adapter | None], count: int
) -> tuple[list[list[int]], float]:
    """Greedy texts of `count` tokens, and tokens/s from when all have their first."""
    batch = model.batch()
    options = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True, "draft": False}
    generations = [
        batch.add(model.generate(prompt, adapter=adapter, **options))
        for prompt, adapter in zip(prompts, adapters, strict=True)
    ]
    for generation in generations:
        next(generation)
    early, start = sum(generation.stats.new_tokens for generation in generations), time.perf_counter()
    texts = [generation.token_ids for generation in generations]
    return texts, (len(texts) * count - early) / (time.perf_counter() - start)


def _batch_rate(
    model: tlu.Model, prompts: list[list[int]], adapters: Sequence[tlu.Adapter | None], count: int
) -> dict[str, float]:
    return {"rate": _generate(model, prompts, adapters, count)[1]}


def _fed_rate(model: tlu.Model, prompts: list[list[int]], texts: list[list[int]]) -> dict[str, float]:
    sessions = [model.session() for _ in prompts]
    model.feed_batch(sessions, prompts)
    steps = [[[token] for token in tokens] for tokens in zip(*texts, strict=True)]
    start = time.perf_counter()
    for step in steps:
        model.feed_batch(sessions, step)
    return {"rate": len(steps) * len(sessions) / (time.perf_counter() - start)}


def _peer_rate(peer: LlamaCpp, prompts: list[list[int]], texts: list[list[int]]) -> dict[str, float]:
    peer.reset()
    peer.batch_seconds(prompts, 0)
    steps = [[[token] for token in tokens] for tokens in zip(*texts, strict=True)]
    seconds = sum(peer.batch_seconds(step, len(prompts[0]) + i) for i, step in enumerate(steps))
    return {"rate": len(steps) * len(prompts) / seconds}
