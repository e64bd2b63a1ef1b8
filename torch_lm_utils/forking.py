"""Keeping torch usable in the child of an `os.fork`.

GNU OpenMP, on which torch runs its large operations, keeps a pool of threads. A child has the pool's records
but not its threads, and would wait for them for ever. So the pool is closed just before a fork, and each
process opens a new one when it next needs it. Our own kernels' threads look after themselves.
"""

import ctypes
import os

import torch

_OMP_PAUSE_SOFT = 1


def close_openmp_pool_before_forks() -> None:
    if not hasattr(os, "register_at_fork"):
        return
    # This looks in the libraries that torch links, so it finds the OpenMP that torch uses, if any.
    if pause := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None):
        os.register_at_fork(before=lambda: pause(_OMP_PAUSE_SOFT))
