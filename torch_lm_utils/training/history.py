"""The history of a sequence that runs all at once, from its first token."""

from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor

from torch_lm_utils.decoder.history import History
from torch_lm_utils.decoder.modules import Modules
from torch_lm_utils.decoder.rotary import RotaryTable, query_scale
from torch_lm_utils.models.blocks import Attention, QueryGrowth, Rope
from torch_lm_utils.training.attention import causal_attention


class WholeHistory(History):
    """It has no cache: keys and values stay part of the graph, and are let go once no layer needs them."""

    def __init__(
        self, modules: Modules, tables: Mapping[Rope, RotaryTable], per_layer: Tensor | None
    ) -> None:
        """`modules` are this sequence's alone, and `per_layer` is `[tokens, layers, size]`."""
        self._config, self._native = modules.config, modules.native
        self._positions = positions = torch.arange(modules.counts[0], device=modules.weights[0].device)
        self._rotary = cache(lambda rope: tables[rope].rows(positions).unbind())
        self._per_layer = () if per_layer is None else per_layer.unbind(1)
        self._entries: dict[int, tuple[Tensor, Tensor]] = {}
        self._sources = {block.kv_source for block in modules.config.attention_layers.values()}

    def rotary(self, rope: Rope) -> tuple[Tensor, ...]:
        return self._rotary(rope)

    def query_scale(self, growth: QueryGrowth) -> Tensor:
        return query_scale(growth, self._positions)

    def extend_cache(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._entries[layer] = keys, values

    def fused_attention(self, block: Attention, layer: int, query: Tensor) -> Tensor:
        keys, values = self._entries[layer] if layer in self._sources else self._entries.pop(layer)
        return causal_attention(block, query, keys, values, native=self._native)

    def recall(self, layer: int) -> Tensor:
        size = self._config.recurrent_layers[layer].state_size(self._config.hidden_size)
        return self._positions.new_zeros(size, dtype=torch.float32)

    def remember(self, layer: int, state: Tensor) -> None:
        """Nothing comes after."""

    def per_layer_input(self, layer: int) -> Tensor:
        return self._per_layer[layer]
