"""Running whole passages through a model one layer at a time, to see what its projections are given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_lm_utils.decoder import forward
from torch_lm_utils.decoder.backends.base import Backend
from torch_lm_utils.decoder.history import History
from torch_lm_utils.decoder.mask import visible
from torch_lm_utils.decoder.modules import Modules
from torch_lm_utils.decoder.rotary import query_scale
from torch_lm_utils.models.blocks import QueryGrowth, Rope
from torch_lm_utils.models.weights import Weights

Observer = Callable[[str, Tensor], None]
"""Takes a projection's path, and some rows `[n, in]` of its input."""


class Passage(History):
    """A text from its start, and its hidden rows after the layers that it has been through."""

    def __init__(self, backend: Backend, weights: Weights, ids: Sequence[int]) -> None:
        self._weights, self._config, self._tables = weights, weights.config, backend.rotary_tables
        self._hidden, self._positions = (
            backend.embed(weights, ids),
            torch.arange(len(ids), device=weights.device),
        )
        self._caches: dict[int, tuple[Tensor, Tensor]] = {}
        if self._config.per_layer_inputs:
            self._per_layer = backend.per_layer_inputs(weights, backend.input_rows(weights, ids))

    def run_layer(self, index: int, observer: Observer) -> None:
        """Take it through the next layer."""
        modules = _Observed([self._weights], [len(self._hidden)], observer=observer)
        self._hidden = forward.run_layers(modules, range(index, index + 1), [self], self._hidden)
        if all(block.kv_source != index for block in self._config.attention_layers.values()):
            self._caches.pop(index, None)

    def rotary(self, rope: Rope) -> tuple[Tensor, ...]:
        return self._tables[rope].rows(self._positions).unbind()

    def query_scale(self, growth: QueryGrowth) -> Tensor:
        return query_scale(growth, self._positions)

    def extend_cache(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._caches[layer] = keys, values

    def read_cache(self, layer: int) -> tuple[Tensor, Tensor, Tensor]:
        window = self._config.attention_layers[layer].window
        return *self._caches[layer], visible(self._positions, self._positions, window)

    def recall(self, layer: int) -> Tensor:
        return self._hidden.new_zeros(
            self._config.recurrent_layers[layer].state_size(self._config.hidden_size)
        )

    def remember(self, layer: int, state: Tensor) -> None:
        pass

    def per_layer_input(self, layer: int) -> Tensor:
        return self._per_layer[:, layer]


@dataclass(frozen=True, kw_only=True)
class _Observed(Modules):
    observer: Observer

    def linear(self, name: str, x: Tensor) -> Tensor:
        self.observer(self.prefix + name, x)
        return super().linear(name, x)
