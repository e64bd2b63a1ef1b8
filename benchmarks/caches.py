"""The int8 KV cache against the float16 one: its speed in a long context, and its error."""

from collections.abc import Iterator
from functools import partial
from time import perf_counter

import torch

import torch_lm_utils as tlu
from benchmarks.accuracy import mean_kl
from benchmarks.checkpoints import SMALL, checkpoint, prose_ids
from benchmarks.engines import Transformers, interleaved_medians
from benchmarks.report import Table, verdict
from benchmarks.settings import Settings

_DTYPES = (torch.float16, torch.int8)


def int8_cache(settings: Settings) -> Iterator[Table]:
    yield _speed(settings)
    yield _error(settings)


def _speed(settings: Settings) -> Table:
    model = tlu.load_model(checkpoint(settings.model), quantize="int8", backend="native")
    depth, ids = settings.depth, prose_ids(settings.depth + settings.decode, settings.model)
    sessions = {dtype: model.session(cache_dtype=dtype) for dtype in _DTYPES}

    def rates(start: int, steps: list[list[int]], repeats: int) -> list[float]:
        trials = {dtype: partial(_timed, session, start, steps) for dtype, session in sessions.items()}
        return [medians["rate"] for medians in interleaved_medians(trials, repeats).values()]

    model.session().feed(ids[:16])  # Faults the weights in.
    last = depth - settings.prefill
    prefill_target = 1.4 if "vnni" in tlu.info()["instruction_set"] else 1
    # Each leaves the sessions as long as the next needs them.
    phases = [
        (f"prefill of all {depth:,}", 0, [ids[:depth]], min(settings.repeats, 3), prefill_target),
        (
            f"prefill of the last {settings.prefill}",
            last,
            [ids[last:depth]],
            settings.repeats,
            prefill_target,
        ),
        ("decode", depth, [[token] for token in ids[depth:]], 3 * settings.repeats, 1.2),
    ]
    note = f"Tokens/s of {settings.model} in int8, at a depth of {depth:,} tokens."
    table = Table("Speed with an int8 cache", note)
    for phase, start, steps, repeats, target in phases:
        float16, int8 = rates(start, steps, repeats)
        table.rows.append(
            {
                "phase": phase,
                "float16": f"{float16:,.1f}",
                "int8": f"{int8:,.1f}",
                "ratio": f"{int8 / float16:.2f}x",
            }
            | verdict(f"{target:g}x", int8 >= target * float16)
        )
    return table


def _timed(session: tlu.Session, start: int, steps: list[list[int]]) -> dict[str, float]:
    session.rollback(session.position - start)
    started = perf_counter()
    for ids in steps:
        session.feed(ids)
    return {"rate": sum(map(len, steps)) / (perf_counter() - started)}


def _error(settings: Settings) -> Table:
    folder, ids = checkpoint(SMALL), prose_ids(settings.prose)
    model = tlu.load_model(folder, backend="native")
    reference = Transformers(folder, torch.float32).feed(ids, all_logits=True)
    note = (
        f"Mean KL of {SMALL} in 16 bits against transformers in float32, over {len(ids):,} tokens of prose."
    )
    table = Table("Error of an int8 cache", note)
    for path, size in (("prefill", len(ids)), ("token by token", 1)):
        session = model.session(cache_dtype=torch.int8)
        logits = [session.feed(step, all_logits=True) for step in torch.tensor(ids).split(size)]
        kl = mean_kl(reference, torch.cat(logits))
        table.rows.append({"path": path, "KL": f"{kl:.2g}"} | verdict("under 0.001", kl < 0.001))
    return table
