"""Saves that run in a process of their own, to be killed, starved or raced."""

import errno
import itertools
import multiprocessing
import os
import resource
import signal
import sys

import torch

from torch_lm_utils import external

FAILED = 3

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["torch_lm_utils.external", "filelock", "huggingface_hub.utils", "pytest"])


def weights(variant):
    """Models of different variants have one tensor in common."""
    return {"common": torch.arange(3000.0), "own": torch.arange(2000.0) + variant}


def run(target, *args):
    process = context.Process(target=target, args=args)
    process.start()
    process.join()
    return process.exitcode


def save_and_stumble(path, variant, mode, step, how):
    """Be killed, or find the disk full, at the save's `step`-th change to the file system."""
    _stumble(str(path.parent), step, how)
    _exit_on_os_error(external.save, weights(variant), path, mode=mode)


def move_and_die(path, new_path, step):
    _stumble(os.path.commonpath([path, new_path]), step, "killed")
    external.move(path, new_path)


def save_within(path, variant, mode, file_bytes):
    """The system fails any write that takes a file past `file_bytes`."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))
    _exit_on_os_error(external.save, weights(variant), path, mode=mode)


def save_many(folder, variants, mode, barrier):
    barrier.wait()
    for variant in variants:
        external.save(weights(variant), folder / f"{variant}.json", mode=mode)
        external.save(weights(variant), folder / "contended.json", mode=mode)


def _stumble(folder, step, how):
    steps = itertools.count()

    def hook(event, args):
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        changes = writes or event in ("os.rename", "os.remove")
        if changes and str(args[0]).startswith(folder) and next(steps) == step:
            if how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.addaudithook(hook)


def _exit_on_os_error(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except OSError:
        os._exit(FAILED)
