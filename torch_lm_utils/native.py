"""The compiled module, where the install has one."""

import os
from functools import lru_cache
from importlib import import_module
from typing import Any

from torch_lm_utils.errors import UnsupportedError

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
