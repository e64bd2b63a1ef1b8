"""What a range of layers remembers of one sequence."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from torch_lm_utils.decoder.int8_cache import Int8Cache
from torch_lm_utils.decoder.kv_cache import Entries, KVCache
from torch_lm_utils.decoder.snapshots import Snapshots
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.config.fields import MAX_LENGTH

CACHE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int8)

ROLLBACK_TOKENS = 256
"""A sliding layer keeps this many entries beyond its window, so that short rollbacks cost nothing."""
BOOKMARK_TOKENS = 4096
"""A sliding layer keeps what a bookmark needs until it is this many tokens ago."""


def cache_class(dtype: torch.dtype) -> type[KVCache]:
    return Int8Cache if dtype == torch.int8 else KVCache


class State:
    """Each layer's own state, all after the same `position` tokens. It belongs to the caller of a step."""

    def __init__(
        self,
        config: DecoderConfig,
        layers: range,
        length: int,
        dtype: torch.dtype,
        device: torch.device,
        *,
        fixed_shape: bool = False,
        capacity: int | None = None,
        keep_first: int = 0,
    ) -> None:
        """No token sees more than the `length` before it. Nothing is allocated until `reserve`.

        With `fixed_shape`, sliding layers hold all of those too, as a fixed-shape program's caches do.
        A `capacity` fixes the size of the caches' buffers too, so that a runtime can work on them in place.
        `keep_first` of those `length` tokens are the sequence's first, except in layers with a shorter
        window.
        """
        if dtype not in CACHE_DTYPES:
            raise ValueError(
                f"cache_dtype must be one of {', '.join(map(str, CACHE_DTYPES))}, not {dtype!r}."
            )
        self.layers, self.length, self.dtype = layers, length, dtype
        self.position, self.keep_first = 0, keep_first
        self.bookmarks: tuple[int, ...] = ()
        self.plans: dict[range, Any] = {}
        """What the backend has prepared to run some of the layers. It is dropped when their memory moves."""
        self.caches: dict[int, KVCache] = {}
        """Of the attention layers that do not borrow one."""
        for index, block in config.attention_layers.items():
            if index in layers and block.kv_source is None:
                window = min(block.window or length + 1, length + 1)
                kept = keep_first if window > length else 0
                reach = length if fixed_shape else window - kept - 1
                self.caches[index] = cache_class(dtype)(
                    block, window - kept, reach, dtype, device, capacity, kept
                )
        recurrent = config.recurrent_layers.items()
        sizes = {index: block.state_size(config.hidden_size) for index, block in recurrent if index in layers}
        self.snapshots = Snapshots(sizes, device)
        self.is_recurrent = bool(sizes)
        self._margin = 0 if fixed_shape else ROLLBACK_TOKENS
        self._reserved = 0
        """Every layer has room up to this position."""

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self.caches.values()) + self.snapshots.nbytes

    def nbytes_at(self, length: int) -> int:
        """About the most that `nbytes` will be on the way to `length` tokens."""
        extra = self._margin + BOOKMARK_TOKENS
        caches = sum(cache.nbytes_for(min(length, cache.reach + extra)) for cache in self.caches.values())
        return caches + self.snapshots.nbytes_in_use

    def bookmark(self, *positions: int) -> None:
        """Keep up to two positions within reach of `rewind`, such as the start of a chat's reply."""
        self.bookmarks = positions

    def nearest(self, position: int) -> int:
        """The last position up to this one that `rewind` can go to."""
        position = min(position, self.position)
        position = self.snapshots.nearest(position) if self.is_recurrent else position
        return position if position >= self._earliest() else 0

    def first_from(self, position: int) -> int:
        """The first position from this one on that `rewind` can go to, or else the present one."""
        position = max(position, self._earliest())
        places = self.snapshots.slots if self.is_recurrent else [position]
        return min([self.position, *(place for place in places if place >= position)])

    def reserve(self, count: int, expected: int = 0) -> None:
        """Get ready for a step of `count` tokens, the first of `expected` that are known to be coming."""
        position = self.position
        if self.is_recurrent:
            self.snapshots.prepare(position, self.bookmarks)
        if position + count <= self._reserved:
            return
        marks = [mark for mark in self.bookmarks if mark >= position - BOOKMARK_TOKENS]
        since = min([position, *marks]) - self._margin
        spares: dict[torch.Size, Tensor] = {}
        for cache in self.caches.values():
            if position < cache.slots.start or position + count > cache.slots.stop:
                self.plans.clear()
                # Room for all that are coming saves moves, but only as far as the layer would keep them.
                room = max(count, min(expected, cache.reach + self._margin - position))
                cache.move(since, position, room, spares)
        self._reserved = min((cache.slots.stop for cache in self.caches.values()), default=MAX_LENGTH)

    def advance(self, count: int) -> None:
        """Take in the `count` tokens that a step has written."""
        if self.is_recurrent:
            self.snapshots.slots[self.position + count] = self.snapshots.target
        self.position += count

    def rewind(self, position: int) -> None:
        """Go back to `position`, which `nearest` gave."""
        self.position, self._reserved = position, 0

    def visible(self) -> list[Entries]:
        """For each of the `caches`, the entries within its reach."""
        return [cache.read(self.position - cache.reach, self.position) for cache in self.caches.values()]

    def saved(self) -> dict[str, Tensor]:
        """All that the layers hold, by name."""
        named = self.snapshots.saved(self.position) if self.is_recurrent else {}
        for index, cache in self.caches.items():
            named |= cache.saved(f"layers.{index}.", self.position)
        return named

    def restore(self, saved: Mapping[str, Tensor], position: int) -> None:
        """Fill a new state with what `saved` gave at `position`, or raise KeyError or ValueError."""
        for index, cache in self.caches.items():
            cache.restore(saved, f"layers.{index}.", position)
        if self.is_recurrent:
            self.snapshots.restore(saved, position)
        self.position = position

    def copy(self) -> Self:
        """An independent state with the same contents."""
        twin = copy.copy(self)
        twin.caches = {index: cache.copy(self.position) for index, cache in self.caches.items()}
        if self.is_recurrent:
            twin.snapshots = self.snapshots.copy(self.position)
        twin.plans, twin._reserved = {}, 0
        return twin

    def _earliest(self) -> int:
        """The first position, other than 0, for which the KV caches still have all that it sees."""
        return max((cache.earliest for cache in self.caches.values()), default=0)
