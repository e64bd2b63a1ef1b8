"""What unmerged adapters cost, alone and eight at a time."""

import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import torch

import torch_lm_utils as tlu
from benchmarks.accuracy import mean_kl
from benchmarks.checkpoints import checkpoint, prose_ids, random_adapter
from benchmarks.engines import Ours, interleaved_medians
from benchmarks.report import Table, verdict
from benchmarks.settings import Settings

BATCH = 8


def adapter_cost(settings: Settings) -> Iterator[Table]:
    """int8 with and without an adapter."""
    folder = checkpoint(settings.model)
    model = tlu.load_model(folder, quantize="int8", backend="native")
    ids = prose_ids(settings.prefill + settings.decode)
    engines = {"without": Ours(model), "with": Ours(model, random_adapter(folder, seed=0))}
    times = {(name, phase): [] for name in engines for phase in ("prefill", "decode")}
    # The difference is smaller than a shared machine's drift over a second, so they alternate each step.
    for _ in range(settings.repeats):
        for name, engine in engines.items():
            engine.reset()
            times[name, "prefill"].append(engine.seconds([ids[: settings.prefill]]) / settings.prefill)
            engine.reset()
            engine.feed(ids[: settings.short_prompt])
        for token in ids[settings.short_prompt :][: settings.decode]:
            for name, engine in engines.items():
                times[name, "decode"].append(engine.seconds([[token]]))
    rates = {
        name: {phase: 1 / median(times[name, phase]) for phase in ("prefill", "decode")} for name in engines
    }
    note = f"Tokens/s of {settings.model} in int8, and an unmerged rank-16 adapter on all seven projections."
    table = Table("The cost of an adapter", note)
    for phase in ("decode", "prefill"):
        cost = 1 - rates["with"][phase] / rates["without"][phase]
        row = {"phase": phase} | {name: f"{rates[name][phase]:,.1f}" for name in engines}
        table.rows.append(row | {"cost": f"{cost:.1%}"} | verdict("at most 12%", cost <= 0.12))
    yield table


def batched_adapters(settings: Settings) -> Iterator[Table]:
    """Eight sessions, each with its own adapter and text, in one pass over the weights."""
    folder, length = checkpoint(settings.model), settings.short_prompt + settings.decode
    model = tlu.load_model(folder, quantize="int8", backend="native")
    adapters = [random_adapter(folder, seed) for seed in range(BATCH)]
    texts = torch.tensor(prose_ids(BATCH * length)).view(BATCH, length).tolist()

    def decode(model: Any, members: range) -> tuple[torch.Tensor, float]:
        """Logits `[members, steps, vocab]` and total tokens/s. A lone session takes the plain path."""
        sessions = [model.session(adapter=adapters[member]) for member in members]
        for session, member in zip(sessions, members, strict=True):
            session.feed(texts[member][: settings.short_prompt])
        steps = [[[texts[member][i]] for member in members] for i in range(settings.short_prompt, length)]
        start = time.perf_counter()
        if len(sessions) == 1:
            logits = [sessions[0].feed(step[0]) for step in steps]
        else:
            logits = [model.feed_batch(sessions, step) for step in steps]
        rate = len(members) * len(steps) / (time.perf_counter() - start)
        return torch.stack(logits, dim=-2).view(len(members), len(steps), -1), rate

    batched = decode(model, range(BATCH))[0].flatten(0, 1)
    alone = torch.cat([decode(model, range(i, i + 1))[0] for i in range(BATCH)]).flatten(0, 1)
    unquantized = decode(tlu.load_model(folder), range(BATCH))[0].flatten(0, 1)
    path_kl, format_kl = mean_kl(alone, batched), mean_kl(unquantized, alone)

    trials = {n: lambda n=n: {"rate": decode(model, range(n))[1]} for n in (1, BATCH)}
    one, eight = (found["rate"] for found in interleaved_medians(trials, settings.repeats).values())
    rows = [
        {"figure": "one session, tokens/s", "value": f"{one:,.1f}"},
        {"figure": "eight sessions, tokens/s in all", "value": f"{eight:,.1f} ({eight / one:.2f}x)"}
        | verdict("2.2x", eight >= 2.2 * one),
        {"figure": "mean KL against running alone", "value": f"{path_kl:.3g}"}
        | verdict(f"under int8's own {format_kl:.3g}", path_kl < format_kl),
    ]
    yield Table("Eight adapters in one batch", f"Decode of {settings.model} in int8, at rank 16.", rows)
