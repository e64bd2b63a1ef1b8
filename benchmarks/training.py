"""A training step beside PEFT's: its speed, and its peak memory over the imports.

Each trainer has a process of its own, so that its memory is its own. They take their steps in turn.
"""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch

import torch_lm_utils as tlu
from benchmarks.checkpoints import SPARSE, checkpoint, prose_ids
from benchmarks.engines import interleaved_medians
from benchmarks.probes import status_bytes
from benchmarks.report import Table, verdict
from benchmarks.settings import Settings
from torch_lm_utils.training.scoring import Scored, score

RANK = 16
Step = Callable[[Sequence[list[int]]], None]


class Case(NamedTuple):
    """A step of `examples` sequences of `tokens` each, all of which are scored."""

    model: str
    tokens: int
    examples: int = 1
    peft_recomputes: bool = False
    """Gradient checkpointing, without which PEFT would need more memory than most laptops have."""


def training_steps(settings: Settings) -> list[Table]:
    main = Case(settings.model, settings.prefill)
    cases = [
        main,
        Case(settings.model, 64),
        Case(settings.model, 64, 8),
        Case(settings.model, settings.long_prompt, peft_recomputes=True),
        Case(SPARSE, settings.prefill),
    ]
    table = Table(
        "Training",
        f"Forward, backward and AdamW, with rank {RANK} on every linear layer but the head. Ours is in "
        "int4, and PEFT in float32. Memory is the peak over the imports, weights included.",
    )
    for case in cases:
        is_slow = case.peft_recomputes or case.model == SPARSE
        ours, peft = measure(case, 1 if is_slow else settings.repeats)
        speedup, share = ours["rate"] / peft["rate"], ours["memory"] / peft["memory"]
        row = {
            "model": case.model,
            "step": f"{case.examples} x {case.tokens:,}" + ", PEFT checkpointed" * case.peft_recomputes,
            "tokens/s": f"{ours['rate']:.0f}",
            "PEFT's": f"{peft['rate']:.0f}",
            "ratio": f"{speedup:.2f}x",
            "MB": f"{ours['memory'] / 1e6:,.0f}",
            "PEFT's MB": f"{peft['memory'] / 1e6:,.0f}",
            "share": f"{share:.2f}",
        }
        if case is main:
            target = 2.0 if "vnni" in str(tlu.info()["instruction_set"]) else 1.7
            row |= verdict(f"{target}x, in 0.2", speedup >= target and share <= 0.2)
        table.rows.append(row)
    return [table]


def measure(case: Case, repeats: int) -> list[dict[str, float]]:
    """Ours and PEFT's."""
    with ExitStack() as stack:
        trials = {}
        for make_step in (_our_step, _peft_step):
            context = multiprocessing.get_context("spawn")
            process = stack.enter_context(ProcessPoolExecutor(1, context))
            process.submit(_start, make_step, case).result()
            trials[make_step] = partial(lambda process: process.submit(_time_step, case).result(), process)
        return list(interleaved_medians(trials, repeats).values())


def _our_step(case: Case) -> Step:
    model = tlu.load_model(checkpoint(case.model), quantize="int4", backend="native")
    adapter = tlu.new_adapter(model, rank=RANK)
    optimizer = torch.optim.AdamW(adapter.parameters(), 1e-4)

    def step(examples: Sequence[list[int]]) -> None:
        if len(examples) == 1:
            scores = model.score(examples[0], adapter=adapter)
        else:  # As `finetune` packs them.
            scores = score(model._engine, adapter, [Scored(ids, range(1, len(ids))) for ids in examples])
        (-scores.mean()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _peft_step(case: Case) -> Step:
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(case.model), dtype=torch.float32)
    if case.peft_recomputes:
        base.activation_checkpointing_enable({"use_reentrant": False})
    experts = ["gate_up_proj", "down_proj", "router.weight"] if case.model == SPARSE else None
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear", target_parameters=experts)
    model = peft.get_peft_model(base, config).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)

    def step(examples: Sequence[list[int]]) -> None:
        ids = torch.tensor(examples)
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


_step: Step
_imports_bytes = 0


def _start(make_step: Callable[[Case], Step], case: Case) -> None:
    """In a trainer's process: load its model, and take a short step that makes the optimiser's state."""
    global _step, _imports_bytes
    import peft  # noqa: F401
    from transformers import GraniteMoeForCausalLM, LlamaForCausalLM  # noqa: F401

    _imports_bytes = status_bytes("VmRSS")
    _step = make_step(case)
    _step([prose_ids(8, case.model)])


def _time_step(case: Case) -> dict[str, float]:
    ids = prose_ids(case.examples * case.tokens, case.model)
    start = time.perf_counter()
    _step([ids[first : first + case.tokens] for first in range(0, len(ids), case.tokens)])
    return {
        "rate": len(ids) / (time.perf_counter() - start),
        "memory": status_bytes("VmHWM") - _imports_bytes,
    }
