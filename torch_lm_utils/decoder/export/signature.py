"""The inputs of a fixed-shape program for a range of layers, and their values at each step."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.decoder.cache import KVCache
from torch_lm_utils.decoder.engine import Engine
from torch_lm_utils.decoder.mask import MaskBuilder
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.models.config import DecoderConfig, Rope


class Slot(NamedTuple):
    """One input or output."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Signature:
    """In order: hidden states, masks, rotary rows, all key caches, all value caches. LoRA is apart.

    There is a mask for each window and rotary rows for each table of the whole model, those of the layers
    that see everything first. So all chunks of a model take the same ones.
    """

    config: DecoderConfig
    layers: range
    token_batch: int
    cache_length: int
    cache_dtype: torch.dtype
    mask_dtype: torch.dtype
    split_rotary: bool

    @property
    def windows(self) -> list[int | None]:
        return sorted(set(self.config.windows), key=lambda window: window or 0)

    @property
    def ropes(self) -> list[Rope]:
        by_window = sorted(
            zip(self.config.windows, self.config.ropes, strict=True), key=lambda pair: pair[0] or 0
        )
        return list(dict.fromkeys(rope for _, rope in by_window if rope))

    def check(self) -> None:
        MaskBuilder(self.cache_length, dtype=self.mask_dtype)  # Refuses a dtype that masks cannot have.
        if self.token_batch > self.cache_length:
            raise UnsupportedError(
                f"A program needs token_batch <= cache_length, but they are {self.token_batch} and "
                f"{self.cache_length}: it returns its new keys and values inside the cache."
            )

    def inputs(self) -> list[Slot]:
        tokens, (hidden, *caches) = self.token_batch, self.outputs()
        mask = (1, 1, tokens, self.cache_length + tokens)
        masks = [Slot("sliding_" * i + "mask", mask, self.mask_dtype) for i in range(len(self.windows))]
        names, rows = (("cos", "sin"), 1) if self.split_rotary else (("rotary",), 2)
        rotary = [
            Slot("sliding_" * i + name, (1, rows, tokens, rope.dim), torch.float32)
            for i, rope in enumerate(self.ropes)
            for name in names
        ]
        return [hidden, *masks, *rotary, *caches]

    def outputs(self) -> list[Slot]:
        config = self.config
        cache = (1, config.num_key_value_heads, self.cache_length, config.head_dim)
        caches = [
            Slot(f"{kind}_cache_{layer}", cache, self.cache_dtype) for kind in "kv" for layer in self.layers
        ]
        return [Slot("hidden", (1, self.token_batch, config.hidden_size), torch.float32), *caches]

    def values(self, engine: Engine, cache: KVCache, rows: Tensor, left: int) -> list[Tensor]:
        """The inputs for the real `rows` after `cache`, with `left` padded rows first and the rest last."""
        tokens, right = self.token_batch, self.token_batch - left - len(rows)
        builders = [
            MaskBuilder(cache.length, dtype=self.mask_dtype, window=cache.window(w)) for w in self.windows
        ]
        masks = [
            builder.build(tokens, cache.end, left_pad=left, right_pad=right)[None] for builder in builders
        ]
        rotary = [
            engine.tables[rope].lookup(cache.end, tokens, left_pad=left, right_pad=right)
            for rope in self.ropes
        ]
        if self.split_rotary:
            rotary = [half for both in rotary for half in both.split(1)]
        entries = cache.visible()
        caches = F.pad(entries, (0, 0, cache.length - entries.shape[3], 0)).flatten(0, 1)
        inputs = [F.pad(rows, (0, 0, left, right)), *masks, *rotary, *caches]
        return [value[None].to(rows.device, copy=True) for value in inputs]
