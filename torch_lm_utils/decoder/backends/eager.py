"""The torch backend, which runs `forward.py` on any device."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.decoder import forward
from torch_lm_utils.decoder.backends.base import Backend, Segment, StepInputs, Wanted
from torch_lm_utils.decoder.history import History, PositionedHistory
from torch_lm_utils.decoder.mask import visible
from torch_lm_utils.decoder.modules import Modules
from torch_lm_utils.decoder.rotary import RotaryTable
from torch_lm_utils.decoder.state import State
from torch_lm_utils.models.blocks import Attention, Rope
from torch_lm_utils.models.weights import Weights

_BLOCK_ENTRIES = 1024


class TorchBackend(Backend):
    """Reads nothing back from the device, except which experts a router has chosen."""

    name = "torch"

    def embed(self, weights: Weights, ids: Sequence[int]) -> Tensor:
        weights.check_files()
        return forward.embed(Modules([weights], [len(ids)]), id_tensor(ids, weights.device))

    def head(self, weights: Weights, hidden: Tensor) -> Tensor:
        weights.check_files()
        return forward.head(Modules([weights], [len(hidden)]), hidden)

    def _run(self, segments: Sequence[Segment], inputs: StepInputs, layers: range, wanted: Wanted) -> Tensor:
        modules = modules_of(segments)
        if not isinstance(inputs, Tensor):
            inputs = forward.embed(modules, id_tensor(inputs, segments[0].weights.device))
        hidden = self._run_layers(segments, inputs, layers)
        if wanted != "logits":
            return hidden
        last_rows = modules.join([hidden[end - 1 : end] for end in accumulate(modules.counts)])
        return forward.head(Modules(modules.weights, [1] * len(segments)), last_rows)

    def _run_layers(self, segments: Sequence[Segment], hidden: Tensor, layers: range) -> Tensor:
        histories = []
        for segment in segments:
            start = segment.state.position
            positions = torch.arange(start, start + segment.tokens, device=hidden.device)
            histories.append(StateHistory(segment, positions, self.rotary_tables))
        return forward.run_layers(modules_of(segments), layers, histories, hidden)


class StateHistory(PositionedHistory):
    """The `History` of a segment whose tokens are at `positions`. Layers share its masks."""

    def __init__(self, segment: Segment, positions: Tensor, tables: Mapping[Rope, RotaryTable]) -> None:
        super().__init__(positions, tables)
        self._state, self._per_layer = segment.state, segment.per_layer
        self._kept_tokens = cache(lambda end: _KeptTokens(segment.state, positions, end, tables))
        self._mask = cache(
            lambda keys, window: visible(
                positions, torch.arange(keys.start, keys.stop, device=positions.device), window
            )
        )

    def extend_cache(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._state.caches[layer].write(self._positions, keys, values)

    def read_blocks(self, layer: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        kv_cache, places = self._state.caches[layer], self.key_positions(layer)
        for first in range(0, len(places), _BLOCK_ENTRIES):
            part = places[first : first + _BLOCK_ENTRIES]
            yield *kv_cache.read(part.start, part.stop), self._mask(part, kv_cache.window)

    def views(self, layer: int) -> Sequence[History]:
        kv_cache, end = self._state.caches[layer], self.key_positions(layer).stop
        return [self, self._kept_tokens(end)] if kv_cache.kept and end > kv_cache.window else [self]

    def fused_attention(self, block: Attention, layer: int, query: Tensor) -> Tensor | None:
        """In the cache's own dtype. torch's operator has no soft cap and no second query."""
        if block.softcap or len(self.views(layer)) > 1 or not _attends_in(self._state.dtype, query.device):
            return None
        kv_cache, places = self._state.caches[layer], self.key_positions(layer)
        keys, values = kv_cache.read(places.start, places.stop)
        # Heads that share a KV head become rows of one. With a mask, `enable_gqa` would copy the cache.
        rows = (query * block.scale).reshape(1, block.kv_heads, -1, block.head_dim).to(keys.dtype)
        group = block.heads // block.kv_heads
        mask = None if self._sees_all() else self._mask(places, kv_cache.window).repeat(group, 1)
        attended = F.scaled_dot_product_attention(rows, keys[None], values[None], mask, scale=1.0)
        return attended.float().reshape(query.shape).transpose(0, 1).flatten(1)

    def recall(self, layer: int) -> Tensor:
        snapshots = self._state.snapshots
        return snapshots.buffers[layer][snapshots.source]

    def remember(self, layer: int, state: Tensor) -> None:
        snapshots = self._state.snapshots
        snapshots.buffers[layer][snapshots.target] = state

    def per_layer_input(self, layer: int) -> Tensor:
        return cast(Tensor, self._per_layer)[:, layer]

    def key_positions(self, layer: int) -> range:
        """Of the entries that the new tokens attend over."""
        position, window = self._state.position, self._state.caches[layer].window
        return range(max(position + 1 - window, 0), position + len(self._positions))

    def _sees_all(self) -> bool:
        """Whether those need no mask, which lets a GPU choose its fastest kernel."""
        return len(self._positions) == 1


class _KeptTokens(PositionedHistory):
    """The first tokens of a sequence with `keep_first`, once they have left the window.

    A model has never seen a token further back than its trained length. So a query meets these from no
    further than the window's last position, as if they lay just before the window.
    """

    def __init__(self, state: State, positions: Tensor, end: int, tables: Mapping[Rope, RotaryTable]) -> None:
        """The caches hold finite values up to position `end`."""
        super().__init__(positions, tables, rotated_at=positions.clamp(max=state.length))
        self._state, self._count = state, min(end, state.keep_first)

    def read_cache(self, layer: int) -> tuple[Tensor, Tensor, Tensor]:
        kv_cache = self._state.caches[layer]
        keys, values = kv_cache.read_kept(self._count)
        places = torch.arange(keys.shape[1], device=keys.device)
        return keys, values, visible(self._positions - kv_cache.window, places, None)


def _attends_in(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether to give a cache to torch's operator. On a CPU, its 16-bit versions are slow and round more."""
    if device.type == "cpu":
        return dtype == torch.float32
    return dtype.is_floating_point and device.type != "mps"  # Metal's cannot be checked without a Mac.


def modules_of(segments: Sequence[Segment]) -> Modules:
    return Modules([segment.weights for segment in segments], [segment.tokens for segment in segments])


def id_tensor(ids: Sequence[int], device: torch.device) -> Tensor:
    if len(ids) == 1:  # A decode step must not wait for the device, and a copy to it would.
        return torch.full((1,), ids[0], dtype=torch.int64, device=device)
    return torch.tensor(ids, dtype=torch.int64, device=device)
