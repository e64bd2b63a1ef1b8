"""An attention layer's state: the keys and values of the tokens that it can still see."""

import copy
import mmap
from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.models.blocks import Attention
from torch_lm_utils.models.weights import Weights, layer_prefix
from torch_lm_utils.ops.join import join_rows
from torch_lm_utils.storage.system import host

_SLOT_STEP = 128
_MAPPED_BYTES = 2**18
_MAX_FLOAT16_TERM = 8
"""float16 rounds a term of an attention score of this size by up to 0.004."""


def default_cache_dtype(weights: Weights) -> torch.dtype:
    """float16, or float32 if biases or norm gains make one channel's share of a score too large for it.

    Qwen2.5 is such a model. Its keys are small differences on top of biases in the hundreds.
    """
    for index, block in weights.config.attention_layers.items():
        if block.kv_source is None:
            queries = _channel_sizes(weights, index, "q_proj", block.norm_names[0])
            keys = _channel_sizes(weights, index, "k_proj", block.norm_names[1])
            largest = block.scale * (queries * keys).max()
            # A fake tensor, which has no values to read, has its storage on the meta device.
            if largest.untyped_storage().device.type != "meta" and largest > _MAX_FLOAT16_TERM:
                return torch.float32
    return torch.float16


def _channel_sizes(weights: Weights, layer: int, projection: str, norm: str) -> Tensor:
    """Roughly how large each channel of a layer's queries or keys is, in its largest head: `[head_dim]`."""
    block = weights.config.attention_layers[layer]
    prefix = layer_prefix(layer) + block.prefix
    if block.qk_norm:
        sizes = weights.parameters[f"{prefix}{norm}.weight"].float() + weights.config.norm_offset
    elif (bias := weights.linears[prefix + projection].bias) is not None:
        sizes = bias.float().abs() + 1
    else:
        sizes = torch.ones(block.head_dim, dtype=torch.float32, device=weights.device)
    return sizes.abs().view(-1, block.head_dim).amax(0)


class Entries(NamedTuple):
    """Some tokens' keys and values, each `[kv_heads, n, head_dim]`."""

    keys: Tensor
    values: Tensor


class KVCache:
    """One layer's entries, in order from position `start`. Its `State` knows where they end.

    Only this class and the kernels know how they are stored. All others `read` and `write` `Entries`.

    Old entries are dropped only when the buffer is full and moves to a new one. So the kernels never meet a
    ring, and the last step can always be rolled back.
    """

    buffer: Tensor
    """`[2, kv_heads, capacity, entry size]`: keys, then values."""

    def __init__(
        self,
        block: Attention,
        window: int,
        reach: int,
        dtype: torch.dtype,
        device: torch.device,
        capacity: int | None = None,
        kept: int = 0,
    ) -> None:
        """A token sees `window` tokens, itself included. The `reach` entries before it are always held.

        With a `capacity`, the buffer has exactly that size once it is in use. The first `kept` tokens of the
        sequence stay visible after they have left the window.
        """
        self.window, self.reach, self.kept, self.start, self._capacity = window, reach, kept, 0, capacity
        size, dtype = self.entry_type(block.head_dim, dtype)
        self.buffer = torch.empty((2, block.kv_heads, 0, size), dtype=dtype, device=device)
        self._first = self.buffer
        """A copy of the kept entries, from when they were dropped."""

    @staticmethod
    def entry_type(head_dim: int, dtype: torch.dtype) -> tuple[int, torch.dtype]:
        """The size and dtype of one head's key or value, as it is stored."""
        return head_dim, dtype

    @property
    def slots(self) -> range:
        """The positions that the buffer has a place for."""
        return range(self.start, self.start + self.buffer.shape[2])

    @property
    def earliest(self) -> int:
        """The first position from which the layer can go on, short of starting again."""
        return self.start + self.reach if self.start else 0

    @property
    def nbytes(self) -> int:
        return self.buffer.nbytes + self._first.nbytes

    def nbytes_for(self, count: int) -> int:
        """The most that the buffer takes while it holds `count` entries."""
        pair, heads, _, size = self.buffer.shape
        capacity = self._capacity or count + count // 16 + _SLOT_STEP
        return pair * heads * capacity * size * self.buffer.itemsize

    def read(self, first: int, end: int) -> Entries:
        """Those from position `first` to `end` that are held. They may be views."""
        return Entries(*self._decoded(self._held(first, end)))

    def read_kept(self, count: int) -> Entries:
        """The first `count` of the kept entries."""
        return Entries(*self._decoded(self._kept_buffer()[:, :, :count]))

    def kernel_arguments(self) -> tuple[Tensor, int, int, Tensor, int]:
        """What the native module's `states` takes. It holds until the next `move` or `load`."""
        kept = self._kept_buffer()
        return self.buffer, self.start, self.window, kept, min(self.kept, kept.shape[2])

    def write(self, positions: Tensor, keys: Tensor, values: Tensor) -> None:
        """Store the entries of the tokens at `positions` `[n]`."""
        self.buffer.index_copy_(2, positions - self.start, self._encoded(torch.stack([keys, values])))

    def clear_from(self, position: Tensor) -> None:
        """Zero what a rollback left from `position` `[1]` on: a mask cannot hide NaN."""
        unused = torch.arange(self.slots.start, self.slots.stop, device=position.device) >= position
        self.buffer.masked_fill_(unused[:, None], 0)

    def move(self, since: int, end: int, room: int, spares: dict[torch.Size, Tensor]) -> None:
        """Take a new buffer with `room` after `end`. Keep what going on from `since` or later needs.

        Sliding layers all move at once, and new memory is slow to touch. So one that keeps its shape leaves
        its old buffer among the `spares`, for the next to take.
        """
        old, first = self.buffer, since - self.reach
        if first < self.kept:  # The kept entries are dropped all at once, so that their copy never changes.
            first = 0
        elif self.kept and not self.start:
            self._first = self._held(0, self.kept).clone(memory_format=torch.contiguous_format)
        self.load(self._held(first, end), end, room, spares)
        if old.shape == self.buffer.shape:
            spares[old.shape] = old

    def load(
        self, entries: Tensor, end: int, room: int = 1, spares: dict[torch.Size, Tensor] | None = None
    ) -> None:
        """Become a copy of `entries`, the last of which is just before position `end`."""
        pair, heads, count, size = entries.shape
        # A sixteenth to spare keeps the copies' total cost linear, and little memory unused.
        capacity = self._capacity or -(-(count + max(room, count // 16)) // _SLOT_STEP) * _SLOT_STEP
        shape = torch.Size([pair, heads, capacity, size])
        with torch.inference_mode(False):  # A buffer made in inference mode could not be written outside it.
            if self.buffer.is_cpu and shape.numel() * entries.itemsize >= _MAPPED_BYTES:
                buffer = spares.pop(shape) if spares and shape in spares else _mapped(shape, entries.dtype)
            else:
                buffer = self.buffer.new_empty(shape)
        join_rows(buffer, [entries], pair * heads)
        self.buffer, self.start = buffer, end - count

    def copy(self, end: int) -> Self:
        twin = copy.copy(self)
        twin.load(self._held(0, end), end)
        return twin

    def saved(self, prefix: str, end: int) -> dict[str, Tensor]:
        """All that is held before position `end`, by names that start with `prefix`, for `restore`."""
        first = {f"{prefix}first": self._first} if self.kept and self.start else {}
        return {f"{prefix}cache": self._held(0, end)} | first

    def restore(self, saved: Mapping[str, Tensor], prefix: str, end: int) -> None:
        """`load` what a file holds. Raises KeyError or ValueError if it is not this layer's."""
        entries = self._checked(saved[f"{prefix}cache"], min(end, self.reach), end)
        start = end - entries.shape[2]
        if self.kept and start:
            first = self._checked(saved[f"{prefix}first"], self.kept, min(start, self.kept))
            self._first = first.to(self.buffer.device, copy=True)
        self.load(entries, end)

    def _encoded(self, entries: Tensor) -> Tensor:
        """A value too large for float16 is an error on the CPU.

        A GPU cannot be asked without waiting for it, so there it becomes NaN, which reaches the logits.
        """
        stored = entries.to(self.buffer.dtype)
        if stored.dtype == torch.float16 and not stored.is_cpu:
            return stored.nan_to_num(torch.nan, torch.nan, torch.nan)
        if stored.dtype == torch.float16 and stored.isinf().any():
            raise CacheOverflowError
        return stored

    def _decoded(self, stored: Tensor) -> Tensor:
        return stored

    def _held(self, first: int, end: int) -> Tensor:
        return self.buffer[:, :, max(first - self.start, 0) : max(end - self.start, 0)]

    def _kept_buffer(self) -> Tensor:
        """The buffer whose first slots have the kept entries."""
        return self._first if self.start else self.buffer

    def _checked(self, entries: Tensor, fewest: int, most: int) -> Tensor:
        if entries.ndim != 4 or entries[:, :, :0].shape != self.buffer[:, :, :0].shape:
            raise ValueError("wrong cache shape")
        if entries.dtype != self.buffer.dtype:
            raise ValueError("wrong cache dtype")
        if not fewest <= entries.shape[2] <= most:
            raise ValueError("wrong cache length")
        return entries


class CacheOverflowError(UnsupportedError):
    """A model's keys or values do not fit in float16."""

    def __str__(self) -> str:
        return (
            "A key or value of this model is past 65,504, the largest number that a float16 cache holds. "
            "Pass cache_dtype=torch.float32, or torch.bfloat16 to save memory."
        )


def _mapped(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """A large buffer has its own mapping. In the heap, each move would leave a hole that stays resident."""
    memory = mmap.mmap(-1, shape.numel() * dtype.itemsize, access=host.PRIVATE_ACCESS)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
