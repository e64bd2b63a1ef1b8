"""`model.batch()` as it grows: against `feed_batch`, against llama.cpp's own batching, and with adapters."""

import time
from collections.abc import Iterator, Sequence
from statistics import median

import torch

import torch_lm_utils as tlu
from benchmarks.checkpoints import checkpoint, prose_ids, random_adapter
from benchmarks.engines import load_ours
from benchmarks.gguf_files import gguf_file
from benchmarks.llama_cpp_peer import LlamaCpp
from benchmarks.report import PEER, Table, verdict
from benchmarks.settings import FORMATS, Settings

SIZES = (1, 8, 32)
ADAPTERS = 8
# A shared machine drifts within a second, so the engines take turns of a few steps each.
TURNS, TURN_STEPS = 9, 3
PAUSE_SECONDS = 0.03
OPTIONS = {"max_new_tokens": 128, "temperature": 0, "ignore_eos": True, "draft": False}
BATCH, FED, ADAPTED = "`model.batch()`", "`feed_batch`", "with adapters"

Tokens = list[list[int]]
Turns = Iterator[float]
"""The tokens/s of each turn."""


def growing_batches(settings: Settings) -> Iterator[Table]:
    """`feed_batch` and llama.cpp are fed the tokens that the batch chooses, after the same prompts."""
    folder, length = checkpoint(settings.model), settings.short_prompt + TURNS * TURN_STEPS
    model, path = load_ours(folder, FORMATS["int8"]), gguf_file(folder, "Q8_0")
    adapters = [random_adapter(folder, seed) for seed in range(ADAPTERS)]
    all_prompts = torch.tensor(prose_ids(max(SIZES) * settings.short_prompt)).view(max(SIZES), -1).tolist()
    rows = []
    for size in SIZES:
        prompts, batch = all_prompts[:size], model.batch()
        options = OPTIONS | {"max_new_tokens": TURNS * TURN_STEPS}
        generations = [batch.add(model.generate(prompt, **options)) for prompt in prompts]
        texts = [generation.token_ids for generation in generations]
        is_as_alone = texts[-1] == model.generate(prompts[-1], **options).token_ids
        peers = [
            LlamaCpp(path, context=size * length, sequences=size, flash_attention=flash)
            for flash in (False, True)
        ]
        ours, fed, adapted, *theirs = _median_rates(
            _batch_turns(model, prompts, [None] * size),
            _fed_turns(model, prompts, texts),
            _batch_turns(model, prompts, (adapters * size)[:size]),
            *(_peer_turns(peer, prompts, texts) for peer in peers),
        )
        wanted = 0.93 if size == 1 else 0.8
        rows.append(
            {"sequences": str(size), BATCH: f"{ours:,.0f}", FED: f"{fed:,.0f} ({ours / fed:.0%})"}
            | {PEER: f"{max(theirs):,.0f} ({ours / max(theirs):.2f}x)"}
            | {ADAPTED: f"{adapted:,.0f} ({adapted / ours:.0%})", "the text made alone": str(is_as_alone)}
            | verdict(
                f"85% of {FED}, and {wanted:.0%} {ADAPTED}",
                is_as_alone and ours >= 0.85 * fed and adapted >= wanted * ours,
            )
        )
    note = (
        f"Decoded tokens/s in all, of {settings.model} in int8 and in Q8_0. Only {BATCH} samples and makes "
        f"text. The sequences share {ADAPTERS} unmerged rank-16 adapters on all seven projections."
    )
    yield Table("Batches", note, rows)


def _median_rates(*engines: Turns) -> list[float]:
    rates: list[list[float]] = [[] for _ in engines]
    for _ in range(TURNS):
        for engine, samples in zip(engines, rates, strict=True):
            time.sleep(PAUSE_SECONDS)
            samples.append(next(engine))
    return list(map(median, rates))


def _batch_turns(model: tlu.Model, prompts: Tokens, adapters: Sequence[tlu.Adapter | None]) -> Turns:
    batch = model.batch()
    generations = [
        batch.add(model.generate(prompt, adapter=adapter, **OPTIONS))
        for prompt, adapter in zip(prompts, adapters, strict=True)
    ]
    for generation in generations:
        next(generation)
    first = generations[0]
    while True:
        before, start = first.stats.new_tokens, time.perf_counter()
        while first.stats.new_tokens < before + TURN_STEPS:
            next(first)
        yield (first.stats.new_tokens - before) * len(prompts) / (time.perf_counter() - start)


def _fed_turns(model: tlu.Model, prompts: Tokens, texts: Tokens) -> Turns:
    sessions = [model.session() for _ in prompts]
    model.feed_batch(sessions, prompts)
    for turn in range(TURNS):
        start = time.perf_counter()
        for step in range(turn * TURN_STEPS, (turn + 1) * TURN_STEPS):
            model.feed_batch(sessions, [[text[step]] for text in texts])
        yield TURN_STEPS * len(prompts) / (time.perf_counter() - start)


def _peer_turns(peer: LlamaCpp, prompts: Tokens, texts: Tokens) -> Turns:
    peer.batch_seconds(prompts, 0)
    for turn in range(TURNS):
        steps = range(turn * TURN_STEPS, (turn + 1) * TURN_STEPS)
        seconds = sum(peer.batch_seconds([[text[i]] for text in texts], len(prompts[0]) + i) for i in steps)
        yield TURN_STEPS * len(prompts) / seconds
