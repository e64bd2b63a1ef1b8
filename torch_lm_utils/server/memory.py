"""The memory that running generations share for their caches."""

import asyncio
from contextlib import suppress
from pathlib import Path

import torch

from torch_lm_utils.extras import import_extra

# A container's limit, in versions 2 and 1 of Linux's control groups.
_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class MemoryBudget:
    """Shares `total` bytes among the tasks of one event loop, first come, first served."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._reserved: dict[object, int] = {}
        self._line, self._released = asyncio.Lock(), asyncio.Event()

    async def reserve(self, owner: object, nbytes: int) -> None:
        """Wait until `nbytes` leave a quarter free for the others to grow into, or there are no others."""
        async with self._line:
            while self._reserved and self._free() - nbytes < self.total // 4:
                self._released.clear()
                await self._released.wait()
            self._reserved[owner] = nbytes

    def grow(self, owner: object, nbytes: int) -> bool:
        """Raise a reservation to `nbytes` if that much is free now. Owners that waited could deadlock."""
        if nbytes - self._reserved[owner] > self._free():
            return False
        self._reserved[owner] = nbytes
        return True

    def release(self, owner: object) -> None:
        del self._reserved[owner]
        self._released.set()

    def _free(self) -> int:
        return self.total - sum(self._reserved.values())


def available_bytes(device: torch.device) -> int:
    """How much more this process can put on `device`."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    psutil = import_extra("psutil", extra="serve")
    available: int = psutil.virtual_memory().available
    usage = psutil.Process().memory_info()
    used = usage.rss - getattr(usage, "shared", 0)  # Mapped weights can be evicted.
    for file in _LIMIT_FILES:
        with suppress(OSError, ValueError):  # With no limit, the file is missing or says "max".
            available = min(available, int(Path(file).read_bytes()) - used)
    return max(available, 0)
