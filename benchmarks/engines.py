"""Our engine and transformers behind the interface of `LlamaCpp`, and interleaved timing."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any, Protocol, TypeVar

import torch
from tqdm import tqdm

import torch_lm_utils as tlu
from benchmarks.gguf_files import gguf_file
from benchmarks.llama_cpp_peer import LlamaCpp
from benchmarks.settings import Format

Key = TypeVar("Key")
Trial = Callable[[], Mapping[str, float]]

# Long enough for one engine's threads to stop spinning before the next engine starts.
PAUSE_SECONDS = 0.3


class Engine(Protocol):
    def reset(self) -> None: ...
    def feed(self, ids: Sequence[int], *, all_logits: bool = False) -> torch.Tensor: ...
    def seconds(self, steps: Sequence[Sequence[int]]) -> float: ...


class WallClock:
    feed: Callable[..., torch.Tensor]

    def seconds(self, steps: Sequence[Sequence[int]]) -> float:
        """Feed each list of ids in turn. Python's time counts."""
        start = time.perf_counter()
        for ids in steps:
            self.feed(ids)
        return time.perf_counter() - start


class Ours(WallClock):
    """A `Session` with its default settings."""

    def __init__(self, model: Any, adapter: Any = None) -> None:
        session = model.session(adapter=adapter)
        self.feed, self.reset = session.feed, session.reset


class Transformers(WallClock):
    """transformers' forward pass with its own cache, and none of `generate`'s work."""

    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        from transformers import AutoModelForCausalLM

        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self._cache = None

    def reset(self) -> None:
        self._cache = None

    @torch.inference_mode()
    def feed(self, ids: Sequence[int], *, all_logits: bool = False) -> torch.Tensor:
        kept = 0 if all_logits else 1
        output = self._model(torch.tensor([ids]), cache=self._cache, logits_to_keep=kept)
        self._cache = output.cache
        return output.logits[0] if all_logits else output.logits[0, -1]


def load_ours(folder: Path, form: Format) -> tlu.Model:
    """The checkpoint in one of our formats, on the native backend."""
    source = gguf_file(folder, form.gguf) if form.name == form.gguf else folder
    return tlu.load_model(source, quantize=form.quantize, backend="native")


def llama_cpp_variants(folder: Path, kind: str, context: int) -> list[LlamaCpp]:
    """llama.cpp without and with flash attention. Each figure takes the better of the two."""
    path = gguf_file(folder, kind)
    return [LlamaCpp(path, context=context, flash_attention=flash) for flash in (False, True)]


def rates_trial(engine: Engine, ids: list[int], *, prefill: int, context: int, decode: int) -> Trial:
    """Tokens/s for a prompt of `prefill` tokens, and for `decode` single tokens after `context`."""
    engine.reset()
    engine.seconds([ids[:16], ids[:1]])  # Faults the weights in.

    def trial() -> dict[str, float]:
        engine.reset()
        prefill_seconds = engine.seconds([ids[:prefill]])
        if context != prefill:
            engine.reset()
            engine.feed(ids[:context])
        decode_seconds = engine.seconds([[i] for i in ids[context : context + decode]])
        return {"prefill": prefill / prefill_seconds, "decode": decode / decode_seconds}

    return trial


def interleaved_medians(trials: Mapping[Key, Trial], repeats: int) -> dict[Key, dict[str, float]]:
    """Run the trials in turn, `repeats` times over, so that a drift in speed touches them all alike."""
    samples: dict[Key, dict[str, list[float]]] = {key: defaultdict(list) for key in trials}
    for key in tqdm(list(trials) * repeats, unit="trial", leave=False, disable=None):
        time.sleep(PAUSE_SECONDS)
        for name, value in trials[key]().items():
            samples[key][name].append(value)
    return {key: {name: median(values) for name, values in found.items()} for key, found in samples.items()}
