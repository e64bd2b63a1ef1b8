"""The torch backend with CUDA graphs, which save launching each kernel from Python."""

import functools
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from torch_lm_utils.decoder import forward
from torch_lm_utils.decoder.backends.base import Segment
from torch_lm_utils.decoder.backends.eager import StateHistory, TorchBackend, modules_of
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.models.config.decoder import DecoderConfig

# torch allows a process one capture at a time.
_capturing = threading.Lock()


class GraphBackend(TorchBackend):
    """Replays one-token steps as CUDA graphs. Other steps run eagerly, because their shapes vary."""

    def __init__(self, config: DecoderConfig) -> None:
        obstacles = {
            "a mixture of experts, where each token takes other weights": config.experts,
            "recurrent layers, where each step writes to another snapshot": config.recurrent_layers,
            "per-layer embeddings, which are looked up on the CPU": config.per_layer_inputs,
        }
        for obstacle, is_present in obstacles.items():
            if is_present:
                raise UnsupportedError(f"cuda_graphs=True cannot replay {obstacle}.")
        super().__init__(config)

    def _run_layers(self, segments: Sequence[Segment], hidden: Tensor, layers: range) -> Tensor:
        if len(hidden) > 1:
            return super()._run_layers(segments, hidden, layers)
        weights, state, *_ = segments[0]
        if layers not in state.plans or state.plans[layers].weights is not weights:
            state.plans.pop(layers, None)  # Frees its memory before the next takes as much.
            state.plans[layers] = _Replay(self, segments[0], hidden, layers)
        replay: _Replay = state.plans[layers]
        return replay.run(hidden, state.position)


class _WholeBufferHistory(StateHistory):
    """Attends over each cache's whole buffer, so that no shape depends on the position."""

    def extend_cache(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._state.caches[layer].clear_from(self._positions)
        super().extend_cache(layer, keys, values)

    def key_positions(self, layer: int) -> range:
        return self._state.caches[layer].slots

    def _sees_all(self) -> bool:
        return False


class _Replay:
    """A graph of one token through some layers. It holds no reference to its state, and so goes with it."""

    def __init__(self, backend: GraphBackend, segment: Segment, hidden: Tensor, layers: range) -> None:
        self.weights = segment.weights

        def run() -> Tensor:
            history = _WholeBufferHistory(segment, self._position, backend.rotary_tables)
            return forward.run_layers(modules_of([segment]), layers, [history], self._hidden)

        # Tensors made in the caller's inference mode could not be written outside it, by us or by torch.
        with torch.inference_mode(False), torch.no_grad():
            self._hidden = hidden.clone()
            self._position = torch.full((1,), segment.state.position, device=hidden.device)
            self._graph, self._output = _capture(run, hidden.device)

    def run(self, hidden: Tensor, position: int) -> Tensor:
        self._hidden.copy_(hidden)
        self._position.fill_(position)
        self._graph.replay()
        return self._output.clone()


def _capture(run: Callable[[], Tensor], device: torch.device) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """A graph of `run`, which must be safe to repeat, and the tensor that each replay fills."""
    with _capturing, _no_garbage_collection(), torch.cuda.device(device):
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()  # Libraries set themselves up on first use, which a capture cannot hold.
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            return graph, run()


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A collection could free another session's graph, and CUDA forbids that during a capture."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, as cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)
