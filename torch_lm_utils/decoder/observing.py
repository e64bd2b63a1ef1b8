"""Running whole passages through a model one layer at a time, to see what its projections are given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_lm_utils.decoder import forward
from torch_lm_utils.decoder.backends.base import Backend, Segment
from torch_lm_utils.decoder.backends.eager import StateHistory
from torch_lm_utils.decoder.kv_cache import KVCache
from torch_lm_utils.decoder.modules import Modules
from torch_lm_utils.decoder.state import State
from torch_lm_utils.models.weights import Weights

Observer = Callable[[str, Tensor], None]
"""Takes a projection's path, and some rows `[n, in]` of its input."""


class Passage:
    """A text from its start, and its hidden rows after the layers that it has been through."""

    def __init__(self, backend: Backend, weights: Weights, ids: Sequence[int]) -> None:
        self._weights, self._tables = weights, backend.rotary_tables
        self._hidden, self._per_layer = backend.embed(weights, ids), None
        if weights.config.per_layer_inputs:
            self._per_layer = backend.per_layer_inputs(weights, backend.input_rows(weights, ids))
        self._shared_caches: dict[int, KVCache] = {}

    def run_layer(self, index: int, observer: Observer) -> None:
        """Take it through the next layer, whose state is kept only if a later layer reads it."""
        weights, tokens, layers = self._weights, len(self._hidden), range(index, index + 1)
        state = State(weights.config, layers, tokens, torch.float32, weights.device)
        state.reserve(tokens)
        state.caches |= self._shared_caches
        positions = torch.arange(tokens, device=weights.device)
        history = StateHistory(Segment(weights, state, tokens, self._per_layer), positions, self._tables)
        modules = _Observed([weights], [tokens], native=True, observer=observer)
        self._hidden = forward.run_layers(modules, layers, [history], self._hidden)
        if any(block.kv_source == index for block in weights.config.attention_layers.values()):
            self._shared_caches = state.caches

    def head_input(self) -> Tensor:
        """What the head is given, once it has been through every layer."""
        modules = Modules([self._weights], [len(self._hidden)])
        return modules.norm(modules.config.final_norm, self._hidden)


@dataclass(frozen=True, kw_only=True)
class _Observed(Modules):
    observer: Observer

    def linear(self, name: str, x: Tensor) -> Tensor:
        self.observer(self.prefix + name, x)
        return super().linear(name, x)
