"""What a range of layers remembers of one sequence."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from torch_lm_utils.decoder.kv_cache import KVCache
from torch_lm_utils.models.config import DecoderConfig
from torch_lm_utils.models.fields import MAX_LENGTH

CACHE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)

ROLLBACK_TOKENS = 256
"""A sliding layer keeps this many entries beyond its window, so that short rollbacks cost nothing."""
BOOKMARK_TOKENS = 4096
"""How long a bookmark holds."""


class State:
    """Each layer's own state, all after the same `position` tokens. It belongs to the caller of a step."""

    def __init__(
        self,
        config: DecoderConfig,
        layers: range,
        length: int,
        dtype: torch.dtype | None,
        device: torch.device,
        *,
        fixed_shape: bool = False,
    ) -> None:
        """No token sees more than the `length` before it. Nothing is allocated until `reserve`.

        With `fixed_shape`, sliding layers hold all of those too, as a fixed-shape program's caches do.
        """
        if dtype is not None and dtype not in CACHE_DTYPES:
            raise ValueError(
                f"cache_dtype must be one of {', '.join(map(str, CACHE_DTYPES))}, not {dtype!r}."
            )
        self.layers, self.length, self.dtype = layers, length, dtype or torch.float16
        self.position = 0
        self.bookmark = MAX_LENGTH
        """A position to keep within reach of `rewind`, such as the start of a chat's reply."""
        self.plans: dict[range, Any] = {}
        """What the backend has prepared to run some of the layers. It is dropped when their memory moves."""
        self.caches: dict[int, KVCache] = {}
        for index in layers:
            block = config.layers[index].mixer.block
            window = min(block.window or length + 1, length + 1)
            self.caches[index] = KVCache(
                block, window, length if fixed_shape else window - 1, self.dtype, device
            )
        self._margin = 0 if fixed_shape else ROLLBACK_TOKENS
        self._reserved = 0
        """Every layer has room up to this position."""

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self.caches.values())

    @property
    def earliest(self) -> int:
        """The first position that `rewind` can go to, other than 0."""
        return max(cache.earliest for cache in self.caches.values())

    def reserve(self, count: int, expected: int = 0) -> None:
        """Make room for `count` more tokens. Layers that would keep `expected` more make room for all."""
        position = self.position
        if position + count <= self._reserved:
            return
        is_marked = position - BOOKMARK_TOKENS <= self.bookmark < position
        since = (self.bookmark if is_marked else position) - self._margin
        for cache in self.caches.values():
            if position < cache.slots.start or position + count > cache.slots.stop:
                self.plans.clear()
                cache.move(since, position, max(count, min(expected, cache.reach + self._margin - position)))
        self._reserved = min(cache.slots.stop for cache in self.caches.values())

    def rewind(self, position: int) -> None:
        """Go back to `position`, which is 0 or at least `earliest`."""
        self.position, self._reserved = position, 0

    def visible(self) -> list[Tensor]:
        """For each layer, a view `[2, kv_heads, n, head_dim]` of the entries within its reach."""
        return [cache.entries(self.position - cache.reach, self.position) for cache in self.caches.values()]

    def saved(self) -> dict[str, Tensor]:
        """Views of all that the layers hold, by name."""
        return {f"layers.{index}.cache": cache.saved(self.position) for index, cache in self.caches.items()}

    def restore(self, saved: Mapping[str, Tensor], position: int) -> None:
        """Fill a new state with what `saved` gave at `position`, or raise KeyError or ValueError."""
        for index, cache in self.caches.items():
            cache.restore(saved[f"layers.{index}.cache"], position)
        self.position = position

    def copy(self) -> Self:
        """An independent state with the same contents."""
        twin = copy.copy(self)
        twin.caches = {index: cache.copy(self.position) for index, cache in self.caches.items()}
        twin.plans, twin._reserved = {}, 0
        return twin
