"""Tokens per second beside llama.cpp and transformers, and as a share of the machine's limits."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

import torch_lm_utils as tlu
from benchmarks.checkpoints import HYBRIDS, LARGE, SMALL, SPARSE, checkpoint, prose_ids
from benchmarks.engines import (
    Ours,
    Transformers,
    interleaved_medians,
    llama_cpp_variants,
    load_ours,
    rates_trial,
)
from benchmarks.report import OURS, PEER, TRANSFORMERS, Table, verdict
from benchmarks.settings import FORMATS, Format, Settings
from torch_lm_utils.diagnostics.limits import Limits, measure_limits, step_cost

PASSING_SHARE = 0.8
"""Being ahead of llama.cpp at this share of the limit meets a target too."""
PASSING_DECODE_SHARE = 0.85
"""The same for the targets of the widths and of GGUF files, where only decode can pass in this way."""


@dataclass
class _Result:
    format: Format
    phase: str
    rates: dict[str, float]
    share: float

    def row(self, target: float, passing_share: float | None = PASSING_SHARE) -> dict[str, str]:
        ratio = self.rates[OURS] / self.rates[PEER]
        wanted, met = f"{target:g}x", ratio >= target
        if target <= 1:
            wanted, met = "ahead", ratio > 1
        elif passing_share:
            wanted += f", or ahead at {passing_share:.0%}"
            met = met or (ratio > 1 and self.share >= passing_share)
        return {
            "format": self.format.title,
            "phase": self.phase,
            **{engine: f"{rate:,.1f}" for engine, rate in self.rates.items()},
            "ratio": f"{ratio:.2f}x",
            "of the limit": f"{self.share:.0%}",
            **verdict(wanted, met),
        }

    @property
    def target(self) -> float:
        return self.format.decode_target if self.phase == "decode" else self.format.prefill_target


def formats(settings: Settings) -> Iterator[Table]:
    """Decode and prefill in each format."""
    results, note = race(settings, settings.formats, settings.prefill, settings.short_prompt)
    rows = [result.row(result.target) for result in results]
    yield Table(f"{settings.model} on {torch.get_num_threads()} threads", note, rows)
    unquantized = [result for result in results if not result.format.quantize]
    if unquantized:
        rows = [result.row(1.15 if result.phase == "decode" else 1.3, 0.7) for result in unquantized]
        yield Table(
            "Straight from the checkpoint", "The same 16-bit figures, against the baseline targets.", rows
        )


def long_context(settings: Settings) -> Iterator[Table]:
    """A long prompt on the small model, where attention is most of the work."""
    settings = replace(settings, model=SMALL, transformers=False)
    int8 = replace(FORMATS["int8"], decode_target=2, prefill_target=1.5)
    results, note = race(settings, [int8], settings.long_prompt, settings.long_prompt)
    title = f"{SMALL} at {settings.long_prompt:,} tokens of context"
    yield Table(title, note, [result.row(result.target) for result in results])


def large_model(settings: Settings) -> Iterator[Table]:
    """Random weights in another model's shape, to show that the tuning does not fit SmolLM2 alone."""
    settings = replace(settings, model=LARGE, transformers=False)
    results, note = race(settings, settings.formats, settings.prefill, settings.short_prompt)
    yield Table(f"Random weights in {LARGE}", note, [result.row(1) for result in results])

    def quantize() -> dict[str, float]:
        folder, start = checkpoint(LARGE), time.perf_counter()
        tlu.load_model(folder, quantize="int4")
        return {"seconds": time.perf_counter() - start}

    seconds = interleaved_medians({OURS: quantize}, min(settings.repeats, 3))[OURS]["seconds"]
    row = {"seconds": f"{seconds:.1f}", **verdict("under 60", seconds < 60)}
    yield Table(f"Quantising {LARGE} to int4", 'The whole of `load_model(folder, quantize="int4")`.', [row])


def experts(settings: Settings) -> Iterator[Table]:
    """A real mixture of experts."""
    settings = replace(settings, model=SPARSE, transformers=False)
    prefill_target = 3 if "vnni" in tlu.info()["instruction_set"] else 1.5
    chosen = [
        replace(form, decode_target=1.5, prefill_target=prefill_target)
        if form.quantize
        else replace(form, decode_target=1, prefill_target=1)
        for form in settings.formats
    ]
    results, note = race(settings, chosen, settings.prefill, settings.short_prompt)
    yield Table(f"{SPARSE}, a mixture of experts", note, [result.row(result.target) for result in results])


def hybrids(settings: Settings) -> Iterator[Table]:
    """Random weights in the shapes of models with recurrent layers, borrowed caches and per-layer inputs."""
    chosen = [
        replace(form, decode_target=1.4, prefill_target=2) for form in settings.formats if form.quantize
    ]
    for model in HYBRIDS:
        for_model = replace(settings, model=model, transformers=False)
        results, note = race(for_model, chosen, settings.prefill, settings.short_prompt)
        yield Table(f"Random weights in {model}", note, [result.row(result.target) for result in results])


def race(
    settings: Settings, chosen: Sequence[Format], prefill: int, context: int
) -> tuple[list[_Result], str]:
    """Every engine in every format, and the machine's limits, in one interleaved run."""
    folder, decode = checkpoint(settings.model), settings.decode
    ids = prose_ids(max(prefill, context + decode), settings.model)
    models = {form: load_ours(folder, form) for form in chosen}
    engines: dict[tuple[Format, str], list[Any]] = {}
    for form, model in models.items():
        engines[form, OURS] = [Ours(model)]
        engines[form, PEER] = llama_cpp_variants(folder, form.gguf, len(ids))
        if settings.transformers and not form.quantize:
            engines[form, TRANSFORMERS] = [Transformers(folder, t) for t in (torch.float32, torch.bfloat16)]
    trials: dict[Any, Any] = {
        engine: rates_trial(engine, ids, prefill=prefill, context=context, decode=decode)
        for variants in engines.values()
        for engine in variants
    }
    medians = interleaved_medians({"limits": lambda: measure_limits()._asdict(), **trials}, settings.repeats)

    results, limits = [], Limits(**medians["limits"])
    for form, model in models.items():
        for phase, tokens, seen in (("decode", 1, context + decode // 2), ("prefill", prefill, 0)):
            rates = {
                name: max(medians[engine][phase] for engine in variants)
                for (owner, name), variants in engines.items()
                if owner == form
            }
            fastest = tokens / limits.least_seconds(step_cost(model, tokens, seen))[0]
            results.append(_Result(form, phase, rates, rates[OURS] / fastest))
    note = (
        f"Tokens/s: prefill of {prefill:,} tokens, and decode of {decode} after {context:,}. "
        f"The limits in this run were {limits.bytes_per_second / 1e9:.1f} GB/s read, "
        f"{limits.float_flops / 1e9:,.0f} GFLOP/s in float32 and {limits.int8_ops / 1e9:,.0f} GOP/s in int8."
    )
    return results, note
