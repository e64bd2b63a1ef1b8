"""A model's speed, beside the most that this machine could give."""

from statistics import median
from time import perf_counter

import torch

from torch_lm_utils import native
from torch_lm_utils.arguments import count_of
from torch_lm_utils.diagnostics.limits import measure_limits, step_cost
from torch_lm_utils.display import Summary
from torch_lm_utils.lora import Adapter
from torch_lm_utils.runtime.exported import ExportedModel
from torch_lm_utils.runtime.model import Model
from torch_lm_utils.runtime.session import Session

_PROMPT_TOKENS, _NEW_TOKENS = 512, 64
_COLUMNS = ("phase", "tokens/s", "GB/s", "GOP/s", "share of the limit")


def bench(
    model: Model,
    adapter: Adapter | None = None,
    *,
    prompt_tokens: int | None = None,
    new_tokens: int | None = None,
    repeats: int = 3,
) -> Summary:
    """The median times to feed a prompt of random ids, and then each of `new_tokens` more.

    The default lengths, 512 and 64, shrink to fit a model with a short context.
    """
    half = model.config.max_length // 2
    if prompt_tokens is None:
        prompt_tokens = min(_PROMPT_TOKENS, half)
    if new_tokens is None:
        new_tokens = min(_NEW_TOKENS, half)
    prompt, new = count_of("prompt_tokens", prompt_tokens, 1), count_of("new_tokens", new_tokens, 1)
    repeats = count_of("repeats", repeats, 1)
    session = model.session(adapter=adapter)
    session._sequence.check_room(0, prompt + new)
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (prompt + new,), generator=generator).tolist()

    _seconds(session, ids[:1])  # The first step reads the weights from disk.
    prefills, decodes = [], []
    for _ in range(repeats):
        session.reset()
        prefills.append(_seconds(session, ids[:prompt]))
        decodes.append(sum(_seconds(session, [token]) for token in ids[prompt:]) / new)
    # For each phase: a step's tokens, the tokens before them, and its seconds.
    phases = {
        f"prefill {prompt:,}": (prompt, 0, median(prefills)),
        "decode": (1, prompt + new // 2, median(decodes)),
    }
    return _report(model, phases)


def _report(model: Model, phases: dict[str, tuple[int, int, float]]) -> Summary:
    facts = {name: model._summary().facts[name] for name in ("source", "weights", "backend")}
    rows = {phase: [phase, f"{tokens / seconds:,.1f}"] for phase, (tokens, _, seconds) in phases.items()}
    if isinstance(model, ExportedModel):  # Its runtime decides what is read and computed.
        facts["threads"] = model._engine.backend.plan.runtime.threads
        return Summary("Speed", facts, _COLUMNS[:2], list(rows.values()))
    facts["threads"] = native.threads()
    facts["limits"] = "not measured: that needs the native kernels and the CPU"
    limits = measure_limits() if native.module and model.device.type == "cpu" else None
    if limits:
        reading, floats, integers = (rate / 1e9 for rate in limits)
        facts["limits"] = f"{reading:.1f} GB/s, {floats:,.0f} GOP/s in float32, {integers:,.0f} in int8"
    for phase, (tokens, context, seconds) in phases.items():
        cost, share = step_cost(model, tokens, context), "unknown"
        if limits:
            least, bound = limits.least_seconds(cost)
            share = f"{least / seconds:.0%} ({bound})"
        rates = [f"{amount / seconds / 1e9:,.1f}" for amount in (cost.bytes, cost.float_ops + cost.int8_ops)]
        rows[phase] += [*rates, share]
    return Summary("Speed", facts, _COLUMNS, list(rows.values()))


def _seconds(session: Session, ids: list[int]) -> float:
    started = perf_counter()
    session.feed(ids).cpu()  # The copy waits for a GPU.
    return perf_counter() - started
