"""The compiled module, where the install has one."""

from importlib import import_module
from typing import Any

module: Any = None
"""`torch_lm_utils._native`, or None."""

why_missing: str | None = None

try:
    module = import_module("torch_lm_utils._native")
except ModuleNotFoundError:
    why_missing = "the package was installed without its native kernels (reinstall with a C++ compiler)"
except ImportError as error:
    why_missing = f"the native kernels did not load ({error})"
