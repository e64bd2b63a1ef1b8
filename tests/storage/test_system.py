import ctypes
import errno
import runpy

import pytest
import torch

import torch_lm_utils as tlu
from torch_lm_utils.storage.system import memory as system


def test_without_posix_the_module_imports_and_mapping_is_refused(monkeypatch):
    with monkeypatch.context() as windows:
        windows.setattr("sys.platform", "win32")
        for name in ("os.O_NONBLOCK", "mmap.MADV_DONTNEED", "mmap.PROT_READ"):
            windows.delattr(name)
        windows.setattr("ctypes.CDLL", type("CDLL", (), {}))  # It takes no None there.
        mapped_bytes = runpy.run_path(system.__file__)["MappedBytes"]
        with pytest.raises(tlu.UnsupportedError, match="Windows"):
            mapped_bytes(0, 0, 1)


def test_a_file_system_that_cannot_map_is_named_with_the_file(tmp_path, monkeypatch):
    def refuse(*arguments):
        ctypes.set_errno(errno.ENODEV)
        return ctypes.c_void_p(-1).value

    tlu.save_tensors({"x": torch.ones(3)}, tmp_path / "model.safetensors")
    monkeypatch.setattr(system._libc(), "mmap", refuse)
    with pytest.raises(OSError, match=r"file system cannot map .* local disk.*model\.safetensors") as raised:
        tlu.open_tensors(tmp_path)
    assert raised.value.errno == errno.ENODEV
