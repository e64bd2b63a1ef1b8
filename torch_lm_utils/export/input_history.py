"""The `History` of a program that is being traced: it reads the inputs, and gathers the outputs."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TypeAlias, cast

import torch
from torch import Tensor

from torch_lm_utils.decoder.history import History
from torch_lm_utils.export.signature import Signature
from torch_lm_utils.models.blocks import Attention, QueryGrowth, Rope

FusedAttention: TypeAlias = Callable[
    [Attention, Tensor, Sequence[Tensor], Sequence[Tensor], int, Tensor], Tensor
]
"""From the block, its queries, the new entries, the two caches, the position and the mask to the result."""


class InputHistory(History):
    """Inputs lose their first axis by `flatten`, not by indexing: XNNPACK takes a view but not a select."""

    def __init__(
        self, signature: Signature, inputs: Mapping[str, Tensor], attention: FusedAttention | None
    ) -> None:
        self._signature, self._inputs, self._attention = signature, inputs, attention
        self._masks = {window: inputs[name].flatten(0, 2) for window, name in signature.masks.items()}
        if signature.capacity is None and signature.mask_dtype != torch.bool:
            # Were the mask added to the scores, a static quantiser would take its range for theirs.
            self._masks = {window: mask >= 0 for window, mask in self._masks.items()}
        self._rotary = {
            rope: tuple(half.flatten(0, 2) for name in names for half in inputs[name].split(1, dim=1))
            for rope, names in signature.rotaries.items()
        }
        self._new: dict[int, Sequence[Tensor]] = {}
        self._extended: dict[int, list[Tensor]] = {}
        self.outputs: dict[str, Tensor] = {}

    def rotary(self, rope: Rope) -> tuple[Tensor, ...]:
        return self._rotary[rope]

    def query_scale(self, growth: QueryGrowth) -> Tensor:
        return self._inputs["query_scale"].flatten(0, 1)

    def token_mask(self) -> Tensor:
        return self._inputs["token_mask"].flatten(0, 1)

    def per_layer_input(self, layer: int) -> Tensor:
        return self._inputs["per_layer_inputs"][:, :, layer : layer + 1].flatten(0, 2)

    def recall(self, layer: int) -> Tensor:
        return self._inputs[f"state_{layer}"].flatten()

    def remember(self, layer: int, state: Tensor) -> None:
        self.outputs[f"next_state_{layer}"] = state

    def extend_cache(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._new[layer] = keys, values
        if self._attention:
            return
        self._extended[layer] = []
        for kind, old, new in zip("kv", self._caches(layer), (keys, values), strict=True):
            old = old.flatten(0, 1)
            if self._signature.capacity is None:
                entries = torch.cat([old, new.to(old.dtype)], dim=1)
                self.outputs[f"next_{kind}_cache_{layer}"] = entries[:, -old.shape[1] :]
            else:
                entries = self._appended(old, new)
                self.outputs |= {f"new_{kind}_cache_{layer}": new, f"next_{kind}_cache_{layer}": entries}
            self._extended[layer].append(entries)

    def read_cache(self, layer: int) -> tuple[Tensor, Tensor, Tensor]:
        keys, values = self._extended[layer]
        mask = self._mask(layer)
        return keys, values, mask.narrow(1, 0, keys.shape[1]) if self._signature.trims_caches else mask

    def fused_attention(self, block: Attention, layer: int, query: Tensor) -> Tensor | None:
        if not self._attention:
            return None
        new, caches = self._new[layer], self._caches(layer)
        return self._attention(block, query, new, caches, self._position, self._mask(layer))

    def _appended(self, old: Tensor, new: Tensor) -> Tensor:
        if self._signature.trims_caches:
            return torch.cat([old.narrow(1, 0, self._position), new], dim=1)
        return old.index_copy(1, self._inputs["position"] + torch.arange(new.shape[1]), new)

    def _caches(self, layer: int) -> list[Tensor]:
        return [self._inputs[f"{kind}_cache_{layer}"] for kind in "kv"]

    def _mask(self, layer: int) -> Tensor:
        return self._masks[self._signature.owners[layer].window]

    @cached_property
    def _position(self) -> int:
        """A symbolic number, so that attention costs only as much as the cache holds."""
        position = cast(int, self._inputs["position"].item())
        torch._check(position >= 0)
        torch._check(position < self._signature.cache_length)
        return position
