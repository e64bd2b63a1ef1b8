"""What drafts gain, and what sampling costs."""

from collections.abc import Iterator, Mapping
from functools import partial
from statistics import geometric_mean, median
from time import perf_counter
from typing import Any
from unittest import mock

import torch_lm_utils as tlu
from benchmarks.checkpoints import SMALL, WINDOWED, checkpoint, prose_ids
from benchmarks.draft_prompts import EDITING, FREE
from benchmarks.engines import interleaved_medians, load_ours
from benchmarks.report import Table, verdict
from benchmarks.settings import Settings
from torch_lm_utils.sampling.sampler import Sampler

# Two generations take turns of this many tokens, so that the machine's drift touches both alike.
_TURN = 16
# The temperatures and top-k that each model samples with.
_SAMPLINGS = {SMALL: [(0.8, 50), (0.8, 0)], WINDOWED: [(0.8, 50), (0.1, 0), (0.8, 0)]}


def speedups(settings: Settings) -> Iterator[Table]:
    """Greedy chats with a draft, beside the same chats with none."""
    rows = []
    for form in settings.formats:
        model = load_ours(checkpoint(settings.model), form)
        cases = [("lookup", "lookup", EDITING, min, 2.5), ("lookup", "lookup", FREE, min, 0.97)]
        if not form.quantize:
            small = tlu.load_model(checkpoint(SMALL), quantize="int8", backend="native")
            cases.append((f"{SMALL} in int8", small, FREE, geometric_mean, 1.6))
        for name, draft, prompts, summary, target in cases:
            ratios, kept = _ratios(model, draft, prompts, settings)
            rows.append(
                {
                    "format": form.name,
                    "draft": name,
                    "speed": ", ".join(f"{prompt} {ratio:.2f}x" for prompt, ratio in ratios.items()),
                    "mean": f"{geometric_mean(ratios.values()):.2f}x",
                    "guesses kept": f"{kept:.0%}",
                    **verdict(
                        f"{target}x {'for each' if summary is min else 'as the mean'}",
                        summary(ratios.values()) >= target,
                    ),
                }
            )
    note = (
        f"Decode speed of {settings.model} over its speed with `draft=False`, for greedy replies of up to "
        f"{2 * settings.decode} tokens. The two take turns of {_TURN} tokens, and give the same tokens in "
        "every run. The time leaves out the model's pass over the prompt, but not the draft's. The mean is "
        "geometric. A prompt gains less where the model adds words, or rewrites what it should copy."
    )
    yield Table("Drafts", note, rows)


def sampling_share(settings: Settings) -> Iterator[Table]:
    """The part of a step that it takes to choose a token with temperature and top-p."""
    rows = []
    for name, cases in _SAMPLINGS.items():
        model = tlu.load_model(checkpoint(name), quantize="int8", backend="native")
        trials = {case: partial(_time_sampling, model, *case, settings) for case in cases}
        for (temperature, top_k), found in interleaved_medians(trials, settings.repeats).items():
            row = {
                "model": name,
                "vocabulary": f"{model.config.vocab_size:,}",
                "temperature": str(temperature),
                "top-k": str(top_k or "none"),
                "step, µs": f"{found['step'] * 1e6:,.0f}",
                "sampling, µs": f"{found['sampling'] * 1e6:,.0f}",
                "share": f"{found['share']:.1%}",
            }
            rows.append(row | verdict("under 5%", found["share"] < 0.05))
    note = (
        "Top-p 0.9, in int8 with no draft. The default top-k is 50. The large vocabulary has random weights, "
        "whose logits are nearly flat until the temperature is low. The last row is thus the worst case, "
        "with most tokens in the nucleus."
    )
    yield Table("Sampling", note, rows)


def _ratios(
    model: tlu.Model, draft: Any, prompts: Mapping[str, str], settings: Settings
) -> tuple[dict[str, float], float]:
    """The median speedup on each prompt, and the share of all guesses that were kept."""
    str(model.chat("Hello", draft=draft, max_new_tokens=3))  # Faults the weights in.
    ratios, guesses, kept = {name: [] for name in prompts}, 0, 0
    for name in list(prompts) * min(settings.repeats, 3):
        chat = partial(model.chat, prompts[name], temperature=0, max_new_tokens=2 * settings.decode)
        plain, drafted = chat(draft=False), chat(draft=draft)
        seconds = _race(plain, drafted)
        if plain.token_ids != drafted.token_ids:
            raise AssertionError(f"A draft changed the reply to {prompts[name]!r}.")
        ratios[name].append(seconds[plain] / seconds[drafted])
        guesses, kept = guesses + drafted.stats.guesses, kept + drafted.stats.kept_guesses
    return {name: median(found) for name, found in ratios.items()}, kept / max(guesses, 1)


def _race(*generations: tlu.Generation) -> dict[tlu.Generation, float]:
    """The time that it takes to read each, after its first piece."""
    seconds, running = dict.fromkeys(generations, 0.0), list(generations)
    for generation in generations:
        next(generation)
    while running:
        generation = min(running, key=lambda each: each.stats.new_tokens)
        end, start = generation.stats.new_tokens + _TURN, perf_counter()
        if not any(generation.stats.new_tokens >= end for _ in generation):
            running.remove(generation)
        seconds[generation] += perf_counter() - start
    return seconds


def _time_sampling(model: tlu.Model, temperature: float, top_k: int, settings: Settings) -> dict[str, float]:
    times, choose = [], Sampler.__call__

    def timed(*arguments: Any) -> int:
        start = perf_counter()
        token = choose(*arguments)
        times.append(perf_counter() - start)
        return token

    options = {"temperature": temperature, "top_p": 0.9, "top_k": top_k, "seed": 0, "draft": False}
    generation = model.generate(prose_ids(settings.short_prompt), max_new_tokens=settings.decode, **options)
    with mock.patch.object(Sampler, "__call__", timed):
        _ = generation.token_ids
    step, sampling = 1 / generation.stats.tokens_per_second, sum(times[1:]) / len(times[1:])
    return {"step": step, "sampling": sampling, "share": sampling / step}
