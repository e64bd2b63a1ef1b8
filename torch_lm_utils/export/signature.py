"""The inputs of a fixed-shape program for a range of layers, and their values at each step."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.decoder.mask import MaskBuilder
from torch_lm_utils.decoder.rotary import RotaryTable, query_scale, rotary_tables
from torch_lm_utils.decoder.state import State
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.models.blocks import Experts, QueryGrowth, Rope
from torch_lm_utils.models.config import DecoderConfig


class Slot(NamedTuple):
    """One input or output."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Signature:
    """In order: hidden states, masks, rotary rows, any query scale, key caches, value caches, and then LoRA.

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

    @property
    def query_growth(self) -> QueryGrowth | None:
        return next((block.query_growth for block in self.config.attention_layers.values()), None)

    @cached_property
    def _tables(self) -> dict[Rope, RotaryTable]:
        return rotary_tables(self.config)

    def check_blocks(self) -> None:
        config = self.config
        blocks = [branch.block for index in self.layers for branch in config.layers[index].walk()]
        attention = config.attention_layers.values()
        obstacles = {
            "a mixture of experts": any(isinstance(block, Experts) for block in blocks),
            "recurrent layers": config.recurrent_layers,
            "per-layer inputs": config.per_layer_inputs,
            "borrowed caches": any(block.lender is not None for block in attention),
            "heads of several sizes": {(block.kv_heads, block.head_dim) for block in attention}
            != {(config.num_key_value_heads, config.head_dim)},
            "gated attention": any(block.gate for block in attention),
        }
        for obstacle in filter(obstacles.get, obstacles):
            raise UnsupportedError(
                f"A fixed-shape program cannot hold {obstacle}, which this {config.model_type} model has."
            )

    def check(self) -> None:
        self.check_blocks()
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
        scale = [Slot("query_scale", (1, tokens, 1), torch.float32)] if self.query_growth else []
        return [hidden, *masks, *rotary, *scale, *caches]

    def outputs(self) -> list[Slot]:
        config = self.config
        cache = (1, config.num_key_value_heads, self.cache_length, config.head_dim)
        caches = [
            Slot(f"{kind}_cache_{layer}", cache, self.cache_dtype) for kind in "kv" for layer in self.layers
        ]
        return [Slot("hidden", (1, self.token_batch, config.hidden_size), torch.float32), *caches]

    def values(self, state: State, rows: Tensor, left: int) -> list[Tensor]:
        """The inputs for the real `rows` after `state`, with `left` padded rows first and the rest last."""
        tokens, length, position = self.token_batch, self.cache_length, state.position
        right = tokens - left - len(rows)
        masks = [
            MaskBuilder(length, dtype=self.mask_dtype, window=min(window or length + 1, length + 1)).build(
                tokens, position, left_pad=left, right_pad=right
            )[None]
            for window in self.windows
        ]
        rotary = [
            self._tables[rope].lookup(position, tokens, left_pad=left, right_pad=right) for rope in self.ropes
        ]
        if self.split_rotary:
            rotary = [half for both in rotary for half in both.split(1)]
        positions = torch.arange(position, position + len(rows))
        scale = (
            [F.pad(query_scale(self.query_growth, positions), (0, 0, left, right))]
            if self.query_growth
            else []
        )
        entries = torch.stack(state.visible(), dim=1)
        caches = F.pad(entries, (0, 0, length - entries.shape[3], 0)).flatten(0, 1)
        inputs = [F.pad(rows, (0, 0, left, right)), *masks, *rotary, *scale, *caches]
        return [value[None].to(rows.device, copy=True) for value in inputs]
