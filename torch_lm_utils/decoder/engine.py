"""Weights together with a way to run them. This engine runs `layer.py`, on any device."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torch_lm_utils.decoder.cache import KVCache
from torch_lm_utils.decoder.layer import Part, run_head, run_layer
from torch_lm_utils.decoder.linear import look_up
from torch_lm_utils.decoder.mask import visible
from torch_lm_utils.decoder.rotary import RotaryTable
from torch_lm_utils.models.config import DecoderConfig, Rope
from torch_lm_utils.models.weights import EMBEDDING, Weights


class Segment(NamedTuple):
    """The next `tokens` tokens of one sequence. Its engine carries its adapter."""

    engine: "Engine"
    cache: KVCache
    tokens: int


class Placement(NamedTuple):
    """A segment as tensors: the tokens' `positions`, and the cache slots that they attend over."""

    engine: "Engine"
    cache: KVCache
    positions: Tensor
    slots: slice


class Engine:
    """Immutable, so any number of chunks and threads can share one."""

    backend = "torch"

    def __init__(self, weights: Weights, plain: "Engine | None" = None) -> None:
        """If `weights` have an adapter bound, `plain` is the engine of the same model without it."""
        self.weights, self.config = weights, weights.config
        self.base: Weights = plain.weights if plain else weights
        self.tables: Mapping[Rope, RotaryTable] = plain.tables if plain else _tables(weights.config)

    def embed(self, ids: Sequence[int]) -> Tensor:
        """Float32 `[n, hidden]` for ids that are in range."""
        device = self.weights.device
        if len(ids) == 1:  # A decode step must not wait for the device, and a copy to it would.
            indices = torch.full((1,), ids[0], dtype=torch.int64, device=device)
        else:
            indices = torch.tensor(ids, dtype=torch.int64, device=device)
        return look_up(self.weights.linears[EMBEDDING], indices) * self.config.embedding_scale

    def advance(
        self,
        segments: Sequence[Segment],
        hidden: Tensor,
        trace: Tensor | None = None,
        *,
        last_only: bool = False,
    ) -> Tensor:
        """Run a batch through the layers of its caches, which are the same for all, and extend the caches.

        `hidden` is contiguous float32 `[tokens, hidden]`, and may be overwritten. `trace`,
        `[layers, tokens, hidden]`, gets each layer's output. `last_only` gives each segment's last row alone.
        """
        for _, cache, tokens in segments:
            cache.reserve(tokens)
        if last_only and hidden.shape[0] > len(segments):
            hidden = self._run_for_last(segments, hidden)
        else:
            hidden = self._run(segments, hidden, trace)
        for _, cache, tokens in segments:
            cache.end += tokens
        return hidden

    def decode(self, token: int, caches: Sequence[KVCache]) -> Tensor:
        """One token through the embedding, all layers and the head: logits `[1, vocab]`."""
        hidden = self.embed([token])
        for cache in caches:
            hidden = self.advance([Segment(self, cache, 1)], hidden)
        return self.head([self], [1], hidden)

    def _run(self, segments: Sequence[Segment], hidden: Tensor, trace: Tensor | None) -> Tensor:
        placements = [
            Placement(
                engine,
                cache,
                torch.arange(cache.end, cache.end + tokens, device=hidden.device),
                slice(max(0, cache.held - cache.length), cache.held + tokens),
            )
            for engine, cache, tokens in segments
        ]
        return self.run_placed(placements, hidden, trace)

    def _run_for_last(self, segments: Sequence[Segment], hidden: Tensor) -> Tensor:
        outputs = self._run(segments, hidden, None).split([segment.tokens for segment in segments])
        return torch.stack([rows[-1] for rows in outputs])

    def run_placed(
        self, placements: Sequence[Placement], hidden: Tensor, trace: Tensor | None = None
    ) -> Tensor:
        """The arithmetic of `advance`, with nothing read back from the device."""
        parts = zip(*(self._parts(placement) for placement in placements), strict=True)
        for index, layer_parts in enumerate(parts):
            hidden = run_layer(self.config, layer_parts, hidden)
            if trace is not None:
                trace[index] = hidden
        return hidden

    def head(self, engines: Sequence["Engine"], counts: Sequence[int], hidden: Tensor) -> Tensor:
        """Logits `[tokens, vocab]`, by `engines[i]` for the next `counts[i]` rows."""
        return run_head([engine.weights for engine in engines], counts, hidden)

    def _parts(self, placement: Placement) -> list[Part]:
        engine, cache, positions, slots = placement
        layers, new_slots = cache.layers, positions - cache.start
        key_slots = torch.arange(slots.start, slots.stop, device=positions.device)

        def remember(layer: int, new: Tensor) -> Tensor:
            entries = cache.data[:, layer]
            entries.index_copy_(2, new_slots, new.to(entries.dtype))
            return entries[:, :, slots]

        ropes = [self.config.ropes[layer] for layer in layers]
        windows = [cache.window(self.config.windows[layer]) for layer in layers]
        rotary = {rope: self.tables[rope].rows(positions) if rope else None for rope in set(ropes)}
        masks = {window: visible(new_slots, key_slots, window) for window in set(windows)}
        return [
            Part(engine.weights.layer(layer), rotary[ropes[i]], masks[windows[i]], partial(remember, i))
            for i, layer in enumerate(layers)
        ]


def _tables(config: DecoderConfig) -> dict[Rope, RotaryTable]:
    ropes = {rope for rope in config.ropes if rope}
    return {
        rope: RotaryTable(rope.dim, config.max_length, base=rope.base, scaling=rope.scaling) for rope in ropes
    }
