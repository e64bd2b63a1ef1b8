"""The keys and values that a range of layers has seen."""

import copy
from typing import Self

import torch
from torch import Tensor

from torch_lm_utils.models.config import DecoderConfig
from torch_lm_utils.ops import expand_buffer

DTYPES = (torch.float16, torch.bfloat16, torch.float32)

_SLOT_STEP = 128


class KVCache:
    """A chunk's state: its layers' entries for positions `start` to `end`, in order from slot 0.

    A new token sees the `length` entries before it. Older ones are dropped only when the buffer is full and
    moves to a new one, so the kernels never meet a ring, and the last step can always be rolled back.
    """

    data: Tensor
    """`[2, layers, kv_heads, capacity, head_dim]`: keys, then values."""

    def __init__(
        self,
        config: DecoderConfig,
        layers: range,
        length: int,
        dtype: torch.dtype | None,
        device: torch.device,
    ) -> None:
        if dtype is not None and dtype not in DTYPES:
            raise ValueError(f"cache_dtype must be one of {', '.join(map(str, DTYPES))}, not {dtype!r}.")
        self.layers, self.length = layers, length
        self.start = self.end = 0
        shape = (2, len(layers), config.num_key_value_heads, 0, config.head_dim)
        self.data = torch.empty(shape, dtype=dtype or torch.float16, device=device)

    @property
    def held(self) -> int:
        """How many entries there are, which is also the next token's slot."""
        return self.end - self.start

    @property
    def undoable(self) -> int:
        """How many tokens can be taken back with every entry that the next token sees still here."""
        return self.held - self.length if self.start else self.end

    def window(self, layer_window: int | None = None) -> int:
        """How many tokens a token sees, itself included, in a layer with this window of its own."""
        return min(self.length + 1, layer_window or self.length + 1)

    def visible(self) -> Tensor:
        """A view of the entries that the next token sees, `[2, layers, kv_heads, n, head_dim]`."""
        return self.data[..., max(0, self.held - self.length) : self.held, :]

    def reserve(self, count: int) -> None:
        """Make room for `count` more entries."""
        if self.held + count > self.data.shape[3]:
            kept = self.visible()
            # A quarter to spare keeps the copies' total cost linear, and little memory unused.
            self.hold(kept, self.end, max(count, kept.shape[3] // 4))

    def hold(self, entries: Tensor, end: int, room: int = 1) -> None:
        """Become a copy of `entries`, the last of which is before position `end`, with room for more."""
        shape = list(entries.shape)
        count = shape[3]
        shape[3] = -(-(count + room) // _SLOT_STEP) * _SLOT_STEP
        # A buffer made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            data = expand_buffer(entries.to(self.data.device), shape)
        self.data, self.start, self.end = data, end - count, end

    def rollback(self, count: int) -> None:
        """Take back `count` tokens: at most `undoable`, or all of them."""
        if count == self.end:
            self.start = 0
        self.end -= count

    def clone(self) -> Self:
        twin = copy.copy(self)
        twin.hold(self.data[..., : self.held, :], self.end)
        return twin
