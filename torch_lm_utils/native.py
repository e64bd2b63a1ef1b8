"""The compiled module, where the install has one."""

import math
import os
from contextlib import suppress
from functools import cache, lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from torch_lm_utils.errors import UnsupportedError

_NO_QUOTA = 2**31

module: Any = None
"""`torch_lm_utils._native`, or None."""

why_missing: str | None = None

try:
    module = import_module("torch_lm_utils._native")
except ModuleNotFoundError:
    why_missing = "the package was installed without its native kernels (reinstall with a C++ compiler)"
except ImportError as error:
    why_missing = f"the native kernels did not load ({error})"


@lru_cache(maxsize=1)
def kernels() -> Any:
    """The fastest kernels that this processor runs, or those that `TORCH_LM_ISA` names."""
    supported = {kernel_set.name: kernel_set for kernel_set in module.supported_kernels()}
    name = os.environ.get("TORCH_LM_ISA") or next(iter(supported))
    if name not in supported:
        raise UnsupportedError(f"TORCH_LM_ISA is {name!r}, but this processor runs {', '.join(supported)}.")
    return supported[name]


def threads() -> int:
    """How many threads the kernels use: torch's number, within this process's CPU quota."""
    return min(torch.get_num_threads(), _quota_cores())


@cache
def _quota_cores(root: Path = Path("/")) -> int:
    """The lowest quota of this process's control groups, in whole cores. More threads would be throttled."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:
        memberships = []
    cores = [_NO_QUOTA]
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        names = (
            ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        )  # Versions 1 and 2.
        group = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / level for level in (group, *group.parents)):
            with suppress(OSError, ValueError):  # There is no such file, or the quota is "max".
                quota, period = map(
                    int, " ".join((folder / name).read_text(encoding="ascii") for name in names).split()
                )
                cores.append(math.ceil(quota / period) if quota > 0 else _NO_QUOTA)
    return min(cores)
