import runpy

import pytest

import torch_lm_utils as tlu
from torch_lm_utils.storage import system


def test_without_posix_the_module_imports_and_mapping_is_refused(monkeypatch):
    with monkeypatch.context() as windows:
        windows.setattr("sys.platform", "win32")
        for name in ("os.O_NONBLOCK", "mmap.MADV_DONTNEED", "mmap.PROT_READ"):
            windows.delattr(name)
        windows.setattr("ctypes.CDLL", type("CDLL", (), {}))  # It takes no None there.
        mapped_bytes = runpy.run_path(system.__file__)["MappedBytes"]
        with pytest.raises(tlu.UnsupportedError, match="Windows"):
            mapped_bytes(0, 0, 1)
