"""Running on each instruction set that this processor has."""

import os
from contextlib import contextmanager
from unittest import mock

import torch_lm_utils as tlu
from torch_lm_utils.native import kernels

SUPPORTED = tlu.info()["supported_instruction_sets"]


@contextmanager
def forced(name):
    """As if the process had been started with TORCH_LM_ISA set."""
    with mock.patch.dict(os.environ, TORCH_LM_ISA=name):
        kernels.cache_clear()
        try:
            yield
        finally:
            kernels.cache_clear()
