"""The devices of the ops, and the CUDA kernels on the host and on a card."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from torch_lm_utils.ops import cuda

EMULATOR = Path(__file__).parent / "emulator"
CSRC = Path(__file__).parents[2] / "csrc"


class EmulatedKernels:
    """The .cu files, compiled for the host and called with CPU tensors."""

    def __init__(self, library):
        self._library = ctypes.CDLL(library)

    def matvec(self, out, x, weight, scales, multipliers, layout):
        kind = [torch.float32, torch.float16, torch.bfloat16].index(
            (weight if scales is None else scales).dtype
        )
        parts = [0 if part is None else part for part in (weight, scales, multipliers)]
        numbers = torch.tensor(layout, dtype=torch.int32)
        self._call("matvec", out, x, *parts, kind, numbers, len(layout), *out.shape, x.shape[1])

    def _call(self, name, *arguments):
        function = getattr(self._library, name)
        function.restype = ctypes.c_char_p
        words = [value.data_ptr() if torch.is_tensor(value) else value for value in arguments]
        assert function(*map(ctypes.c_int64, words)) is None


@pytest.fixture(scope="session")
def emulated_library(tmp_path_factory):
    if shutil.which("c++") is None:
        pytest.skip("no C++ compiler")
    library = tmp_path_factory.mktemp("emulator") / "kernels.so"
    # The host forgives a misaligned load and a card does not, so the sanitizer reports each one.
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-fsanitize=alignment,bounds"]
    subprocess.run(
        ["c++", *flags, f"-I{EMULATOR}", f"-I{CSRC}", EMULATOR / "kernels.cpp", "-o", library], check=True
    )
    return str(library)


@pytest.fixture
def emulated(emulated_library, capfd):
    yield EmulatedKernels(emulated_library)
    assert "runtime error" not in capfd.readouterr().err


@pytest.fixture
def card():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    assert cuda.has_kernels(torch.device("cuda")), "build with TORCH_LM_CUDA=ON to test on a card"
    return "cuda"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param
