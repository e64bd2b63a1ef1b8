"""The history of a sequence that runs all at once, from its first token."""

from collections.abc import Mapping
from functools import partial
from typing import cast

import torch
from torch import Tensor

from torch_lm_utils.decoder.history import PositionedHistory
from torch_lm_utils.decoder.modules import Modules
from torch_lm_utils.decoder.rotary import RotaryTable
from torch_lm_utils.models.blocks import Attention, Rope
from torch_lm_utils.training.attention import causal_attention


class WholeHistory(PositionedHistory):
    """It has no cache: a layer attends over its keys and values at once, and lets them go."""

    def __init__(
        self, modules: Modules, tables: Mapping[Rope, RotaryTable], per_layer: Tensor | None
    ) -> None:
        """`modules` are this sequence's alone, and `per_layer` is `[tokens, layers, size]`."""
        super().__init__(torch.arange(modules.counts[0], device=modules.weights[0].device), tables)
        self._config, self._native = modules.config, modules.native
        self._per_layer = per_layer
        self._kv_sources = {block.kv_source for block in modules.config.attention_layers.values()}
        self._entries: list[Tensor] = []
        self._shared: dict[int, list[Tensor]] = {}
        """By layer, the keys and values that later layers attend over, as leaves for their gradients."""

    def extend_cache(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._entries += keys, values
        if layer in self._shared:  # The layer is running again, for its backward pass.
            for entry, leaf in zip(self._entries, self._shared[layer], strict=True):
                entry.register_hook(partial(torch.add, other=take_gradient(leaf)))
        elif layer in self._kv_sources:
            self._shared[layer] = [entry.detach().requires_grad_() for entry in self._entries]

    def fused_attention(self, block: Attention, layer: int, query: Tensor) -> Tensor:
        entries, self._entries = self._entries or self._shared[layer], []
        return causal_attention(block, query, *entries, native=self._native)

    def recall(self, layer: int) -> Tensor:
        size = self._config.recurrent_layers[layer].state_size(self._config.hidden_size)
        return self._positions.new_zeros(size, dtype=torch.float32)

    def remember(self, layer: int, state: Tensor) -> None:
        """Nothing comes after."""

    def per_layer_input(self, layer: int) -> Tensor:
        return cast(Tensor, self._per_layer)[:, layer]


def take_gradient(leaf: Tensor) -> Tensor | None:
    """Its gradient so far. The next backward pass starts from none."""
    gradient, leaf.grad = leaf.grad, None
    return gradient
