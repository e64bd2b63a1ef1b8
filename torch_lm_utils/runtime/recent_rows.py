"""The inputs that a chunk with recurrent layers keeps, to run them again after a rollback."""

from collections import deque
from itertools import pairwise

import torch
from torch import Tensor


class RecentRows:
    """The rows of the last run and of at least the `length` tokens before it, by position."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._runs: deque[tuple[int, Tensor]] = deque()
        """Each run's first position and its rows. The next run takes over from its own first position."""

    @property
    def start(self) -> int:
        """The position of the first row."""
        return self._runs[0][0] if self._runs else 0

    def add(self, position: int, rows: Tensor) -> None:
        """Keep a copy of `rows` `[n, hidden]`, in place of any from `position` on."""
        runs = self._runs
        while runs and runs[-1][0] >= position:
            runs.pop()
        runs.append((position, rows.clone()))
        while len(runs) > 1 and runs[1][0] <= position - self._length:
            runs.popleft()

    def between(self, start: int, end: int) -> Tensor:
        """A copy of the rows from position `start` up to `end`."""
        bounds = pairwise([*(first for first, _ in self._runs), end])
        runs = zip(self._runs, bounds, strict=True)
        return torch.cat(
            [
                rows[max(start - first, 0) : min(stop, end) - first]
                for (_, rows), (first, stop) in runs
                if start < stop and first < end
            ]
        )

    def copy(self) -> "RecentRows":
        twin = RecentRows(self._length)
        twin._runs = self._runs.copy()
        return twin
