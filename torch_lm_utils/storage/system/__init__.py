"""Mappings, and writes that are all or nothing. `host` is all that they ask of the operating system."""

import sys

if sys.platform == "win32":
    from torch_lm_utils.storage.system import windows as host
else:
    from torch_lm_utils.storage.system import posix as host

__all__ = ["host"]
