"""The state of recurrent layers, which cannot be cut short as a KV cache can."""

import copy
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor

SLOTS = 8
"""One for each end of a step, one for each bookmark, and the rest for the latest history."""
SPACING = 64
"""The fewest tokens between two snapshots that are kept to go back to."""
# The next turn of a chat may also rewrite the end of the prompt before a bookmark.
_BOOKMARK_SLACK = 32


class Snapshots:
    """Every recurrent layer's state at up to `SLOTS` positions of one sequence.

    A step reads the slot `source` and writes the slot `target`. So a snapshot costs no copy, and a step that
    fails spoils nothing.
    """

    def __init__(self, sizes: Mapping[int, int], device: torch.device) -> None:
        """`sizes` has each layer's `state_size`. Nothing is allocated until `prepare`."""
        self._sizes, self._device = sizes, device
        self.buffers: dict[int, Tensor] = {}
        """For each layer, float32 `[SLOTS, state_size]`."""
        self.slots: dict[int, int] = {}
        """The slot that holds the state at each position."""
        self.source = self.target = 0
        self._pinned: int | None = None

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers.values())

    @property
    def nbytes_in_use(self) -> int:
        """`nbytes` from the first step on."""
        return SLOTS * sum(self._sizes.values()) * torch.float32.itemsize

    def nearest(self, position: int) -> int:
        """The last position up to this one from which the layers can go on."""
        return max(self._up_to(position), default=0)

    def pin(self, position: int) -> None:
        """Keep the snapshot at this recent position, however close it is to the one before."""
        self._pinned = position

    def prepare(self, position: int, bookmarks: Sequence[int]) -> None:
        """Choose the slots for a step from `position`, which is 0 or has a snapshot."""
        if not position:
            self._allocate()
            for buffer in self.buffers.values():
                buffer[0] = 0
            self.slots = {0: 0}
        earlier = self._up_to(position - 1)
        marked = {self.nearest(mark - _BOOKMARK_SLACK) for mark in bookmarks if mark <= position}
        crowded = {after for before, after in pairwise(earlier) if after - before < SPACING} - {self._pinned}
        spare = SLOTS - 2 - len(marked)
        history = [past for past in earlier if past not in crowded and past not in marked][-spare:]
        needed = (*history, *marked, position)
        self.slots = {past: slot for past, slot in self.slots.items() if past in needed}
        self.source, self.target = self.slots[position], min(set(range(SLOTS)) - set(self.slots.values()))

    def copy(self, end: int) -> Self:
        twin = copy.copy(self)
        twin.buffers = {}
        twin.restore(self.saved(end), end)
        return twin

    def saved(self, end: int) -> dict[str, Tensor]:
        """The snapshots up to position `end`, by name, for `restore`."""
        self._allocate()
        positions = self._up_to(end)
        slots = [self.slots[position] for position in positions]
        named = {f"layers.{index}.snapshots": buffer[slots] for index, buffer in self.buffers.items()}
        return named | {"snapshot_positions": torch.tensor(positions, dtype=torch.int64, device="cpu")}

    def restore(self, saved: Mapping[str, Tensor], end: int) -> None:
        """Take what `saved` gave at `end`. Raises KeyError or ValueError."""
        stored = saved["snapshot_positions"]
        if stored.dtype != torch.int64 or stored.ndim != 1 or len(stored) > SLOTS:
            raise ValueError("wrong snapshot positions")
        positions = stored.tolist()
        if positions != sorted(set(positions)) or min([0, *positions]) or max([0, *positions]) != end:
            raise ValueError("wrong snapshot positions")
        self._allocate()
        for index, buffer in self.buffers.items():
            states = saved[f"layers.{index}.snapshots"]
            if states.shape != (len(positions), buffer.shape[1]) or states.dtype != buffer.dtype:
                raise ValueError("wrong snapshots")
            buffer[: len(positions)] = states
        self.slots = {position: slot for slot, position in enumerate(positions)}

    def _up_to(self, end: int) -> list[int]:
        """The positions that have a snapshot, in order. Those past a state's end are left from a rollback."""
        return sorted(position for position in self.slots if position <= end)

    def _allocate(self) -> None:
        with torch.inference_mode(False):  # A buffer made in inference mode could not be written outside it.
            self.buffers = self.buffers or {
                index: torch.empty((SLOTS, size), dtype=torch.float32, device=self._device)
                for index, size in self._sizes.items()
            }
