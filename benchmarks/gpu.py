"""Decode on a GPU beside transformers, with random weights in Llama-3.2-1B's shape. Nothing is downloaded."""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM, DynamicCache, StaticCache

import torch_lm_utils as tlu
from benchmarks.checkpoints import LARGE, checkpoint
from benchmarks.report import Table, verdict
from torch_lm_utils.diagnostics.limits import step_cost

PROMPT, DECODE = 16, 96
EAGER, COMPILED = "transformers, eager", "transformers, static cache and torch.compile"
TARGETS = {EAGER: 4, COMPILED: 1}

# Far more than a card's caches hold.
_PROBE_BYTES = 2**30


class Transformers:
    """The bfloat16 forward pass, with none of `generate`'s work."""

    def __init__(self, folder: Path, device: torch.device, *, compiled: bool) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
        self._device, self._step, self._cache = device, self._model, None
        if compiled:
            self._cache = StaticCache(self._model.config, PROMPT + DECODE)
            self._step = torch.compile(self._model, mode="reduce-overhead", fullgraph=True)

    @torch.no_grad()
    def reset(self) -> None:
        if isinstance(self._cache, StaticCache):
            self._cache.reset()
        else:
            self._cache = DynamicCache(config=self._model.config)

    @torch.no_grad()
    def feed(self, ids: Sequence[int]) -> torch.Tensor:
        forward = self._step if len(ids) == 1 else self._model
        tokens = torch.tensor([ids], device=self._device)
        return forward(tokens, cache=self._cache, logits_to_keep=1).logits[0, -1]


def decode_trial(engine: tlu.Session | Transformers) -> Callable[[], float]:
    """Greedy tokens/s. Each token is read back, as it is when text is streamed."""

    def trial() -> float:
        engine.reset()
        token = int(engine.feed(list(range(PROMPT))).argmax())
        start = time.perf_counter()
        for _ in range(DECODE):
            token = int(engine.feed([token]).argmax())
        return DECODE / (time.perf_counter() - start)

    trial()  # Compiles, or captures.
    return trial


def reading_rate(data: torch.Tensor, passes: int = 10) -> float:
    """Bytes/s of a reduction, which does little but read."""
    float(data.sum())
    start = time.perf_counter()
    float(sum(data.sum() for _ in range(passes)))
    return passes * data.nbytes / (time.perf_counter() - start)


def compare(folder: Path, device: torch.device, repeats: int) -> Table:
    load = partial(tlu.load_model, folder, device=device, backend="torch")
    models = {"16-bit": load()}
    graphs = device.type == "cuda"
    for kind in (None, "int8", "int4") if graphs else ("int8", "int4"):
        name = f"{kind or '16-bit'}{', CUDA graphs' * graphs}"
        models[name] = load(quantize=kind, cuda_graphs=graphs)
    engines = {name: Transformers(folder, device, compiled=name == COMPILED) for name in TARGETS}
    trials = {name: decode_trial(engine) for name, engine in engines.items()}
    trials |= {name: decode_trial(model.session()) for name, model in models.items()}
    trials["reading"] = partial(reading_rate, torch.ones(_PROBE_BYTES // 4, device=device))
    rounds = [{name: trial() for name, trial in trials.items()} for _ in range(repeats)]
    rates = {name: median(found[name] for found in rounds) for name in trials}

    bandwidth = rates.pop("reading")
    where = torch.cuda.get_device_name(device) if graphs else device.type
    note = (
        f"Greedy decode of {DECODE} tokens after {PROMPT}. Reading alone ran at {bandwidth / 1e9:,.0f} GB/s."
    )
    table = Table(f"{folder.name} on {where}", note)
    for name, rate in rates.items():
        step_bytes = step_cost(models.get(name, models["16-bit"]), 1, PROMPT + DECODE // 2).bytes
        row = {
            "engine": name,
            "tokens/s": f"{rate:,.1f}",
            "of the bandwidth": f"{rate * step_bytes / bandwidth:.0%}",
            "to eager": f"{rate / rates[EAGER]:.2f}x",
            "to compiled": f"{rate / rates[COMPILED]:.2f}x",
        }
        if name == "16-bit, CUDA graphs":
            met = all(rate >= ratio * rates[peer] for peer, ratio in TARGETS.items())
            row |= verdict(f"{TARGETS[EAGER]}x eager, {TARGETS[COMPILED]}x compiled", met)
        table.rows.append(row)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a checkpoint's folder, in the place of the random one")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if not torch.get_device_module(options.device).is_available():
        parser.error(f"torch finds no {options.device.type} device")
    print(compare(options.model or checkpoint(LARGE), options.device, options.repeats).markdown())


if __name__ == "__main__":
    main()
