"""What every part of the suite shares: the places where a model can run."""

import logging
import os

import pytest
import torch

# pytest gives a logger that does not propagate a handler, and then torch.export slowly records every tensor.
logging.getLogger("torch.__trace").propagate = True

_TARGETS = [
    pytest.param({"backend": "native"}, id="native"),
    pytest.param({"backend": "torch"}, id="torch"),
    pytest.param({"device": "cuda"}, id="cuda", marks=pytest.mark.cuda),
]


@pytest.fixture(params=_TARGETS)
def target(request):
    """Keyword arguments for `load_model`. Compare results on the CPU, as they may be on another device."""
    return request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("posix") and os.name != "posix":
        pytest.skip("needs Linux or macOS")
