"""The engine that replays each sequence's decode step as a CUDA graph."""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_lm_utils.decoder.cache import KVCache
from torch_lm_utils.decoder.engine import Engine, Placement, Segment
from torch_lm_utils.models.weights import Weights

# torch allows a process one capture at a time.
_capturing = threading.Lock()


class GraphEngine(Engine):
    """Prompts and batches, whose shapes vary, run as on any other device."""

    def __init__(self, weights: Weights, plain: Engine | None = None) -> None:
        super().__init__(weights, plain)
        # One table for all of a model's adapters, so that a cache never has more than one graph.
        self._steps: weakref.WeakKeyDictionary[KVCache, _Step] = (
            plain._steps if isinstance(plain, GraphEngine) else weakref.WeakKeyDictionary()
        )

    def _run(self, segments: Sequence[Segment], hidden: Tensor, trace: Tensor | None) -> Tensor:
        if len(hidden) > 1 or trace is not None:
            return super()._run(segments, hidden, trace)
        engine, cache, _ = segments[0]
        if cache not in self._steps or not self._steps[cache].fits(engine, cache):
            self._steps.pop(cache, None)  # Frees its memory before the next takes as much.
            self._steps[cache] = _Step(engine, cache, hidden)
        return self._steps[cache].run(hidden, cache.end)


class _Step:
    """One token through a cache's layers, attending over the whole buffer so that no shape ever changes.

    It holds no reference to the cache, and so goes when the cache does.
    """

    def __init__(self, engine: Engine, cache: KVCache, hidden: Tensor) -> None:
        self._engine, self._buffer, self._start = engine, weakref.ref(cache.data), cache.start
        # Tensors made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            self._hidden = hidden.clone()
            self._position = torch.full((1,), cache.end, device=hidden.device)
        step = functools.partial(_fixed_step, engine, cache, self._position, self._hidden)
        self._graph, self._output = _capture(step, hidden.device)

    def fits(self, engine: Engine, cache: KVCache) -> bool:
        """Whether the addresses and numbers that the graph has built in are still the right ones."""
        return engine is self._engine and cache.data is self._buffer() and cache.start == self._start

    def run(self, hidden: Tensor, position: int) -> Tensor:
        self._hidden.copy_(hidden)
        self._position.fill_(position)
        self._graph.replay()
        return self._output.clone()


def _fixed_step(engine: Engine, cache: KVCache, position: Tensor, hidden: Tensor) -> Tensor:
    capacity = cache.data.shape[3]
    unused = torch.arange(capacity, device=position.device) >= position - cache.start
    # A rollback leaves its values behind. They get a weight of zero, but zero times NaN is NaN.
    cache.data[1].masked_fill_(unused[:, None], 0)
    return engine.run_placed([Placement(engine, cache, position, slice(0, capacity))], hidden)


def _capture(step: Callable[[], Tensor], device: torch.device) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """A graph of `step`, which must be safe to repeat, and the tensor that each replay fills."""
    with _capturing, torch.cuda.device(device):
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # Libraries set themselves up on first use, which a capture cannot hold.
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            return graph, step()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, as cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)
