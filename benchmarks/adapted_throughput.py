"""What an unmerged adapter costs one sequence."""

from collections.abc import Iterator
from statistics import median

import torch_lm_utils as tlu
from benchmarks.checkpoints import checkpoint, prose_ids, random_adapter
from benchmarks.engines import Ours
from benchmarks.report import Table, verdict
from benchmarks.settings import Settings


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
        table.rows.append(row | {"cost": f"{cost:.1%}"} | verdict("at most 7%", cost <= 0.07))
    yield table
