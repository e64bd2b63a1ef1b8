"""A model's speed, beside the most that this machine could give."""

from dataclasses import dataclass
from statistics import median
from time import perf_counter

import torch

from torch_lm_utils import native
from torch_lm_utils.arguments import count_of
from torch_lm_utils.diagnostics.limits import Limits, StepCost, measure_limits, step_cost
from torch_lm_utils.display import Summarized, Summary
from torch_lm_utils.lora import Adapter
from torch_lm_utils.runtime.exported import ExportedModel
from torch_lm_utils.runtime.model import Model
from torch_lm_utils.runtime.session import Session

_PROMPT_TOKENS, _NEW_TOKENS = 512, 64


@dataclass(frozen=True)
class Step:
    """One timed step of `tokens` tokens."""

    tokens: int
    seconds: float
    cost: StepCost | None
    """None for an export, whose runtime decides what is read and computed."""


@dataclass(frozen=True, repr=False)
class Speed(Summarized):
    model: Model
    prefill: Step
    decode: Step
    limits: Limits | None
    """None off the CPU, and without the native kernels."""

    def _summary(self) -> Summary:
        facts = {name: self.model._summary().facts[name] for name in ("source", "weights", "backend")}
        phases = {f"prefill {self.prefill.tokens:,}": self.prefill, "decode": self.decode}
        rows = [(phase, *self._rates(step)) for phase, step in phases.items()]
        if isinstance(self.model, ExportedModel):
            facts["threads"] = self.model._engine.backend.plan.runtime.threads
            return Summary("Speed", facts, ("phase", "tokens/s"), rows)
        facts["threads"] = torch.get_num_threads()
        facts["limits"] = "not measured: that needs the native kernels and the CPU"
        if self.limits:
            reading, floats, integers = (rate / 1e9 for rate in self.limits)
            facts["limits"] = f"{reading:.1f} GB/s, {floats:,.0f} GOP/s in float32, {integers:,.0f} in int8"
        return Summary("Speed", facts, ("phase", "tokens/s", "GB/s", "GOP/s", "share of the limit"), rows)

    def _rates(self, step: Step) -> list[str]:
        if (cost := step.cost) is None:
            return [f"{step.tokens / step.seconds:,.1f}"]
        amounts = (step.tokens, cost.bytes / 1e9, (cost.float_ops + cost.int8_ops) / 1e9)
        rates = [f"{amount / step.seconds:,.1f}" for amount in amounts]
        if not self.limits:
            return [*rates, "unknown"]
        least, bound = self.limits.least_seconds(cost)
        return [*rates, f"{least / step.seconds:.0%} ({bound})"]


def bench(
    model: Model,
    adapter: Adapter | None = None,
    *,
    prompt_tokens: int | None = None,
    new_tokens: int | None = None,
    repeats: int = 3,
) -> Speed:
    """The median times to feed a prompt of random ids, and then each of `new_tokens` more.

    The default lengths, 512 and 64, shrink to fit a model with a short context.
    """
    half = model.config.max_length // 2
    prompt = count_of(
        "prompt_tokens", min(_PROMPT_TOKENS, half) if prompt_tokens is None else prompt_tokens, 1
    )
    new = count_of("new_tokens", min(_NEW_TOKENS, half) if new_tokens is None else new_tokens, 1)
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
    if isinstance(model, ExportedModel):
        return Speed(model, Step(prompt, median(prefills), None), Step(1, median(decodes), None), None)
    return Speed(
        model,
        Step(prompt, median(prefills), step_cost(model, prompt, 0)),
        Step(1, median(decodes), step_cost(model, 1, prompt + new // 2)),
        measure_limits() if native.module and model.device.type == "cpu" else None,
    )


def _seconds(session: Session, ids: list[int]) -> float:
    started = perf_counter()
    session.feed(ids).cpu()  # The copy waits for a GPU.
    return perf_counter() - started
