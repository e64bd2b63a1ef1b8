"""Saves that run in a process of their own, to be killed, starved or raced."""

import errno
import itertools
import multiprocessing
import os
import signal
import sys
import time

import torch

import torch_lm_utils as tlu
from support.stored import files_limited_to
from torch_lm_utils import external

FAILED, SURVIVED = 3, 4

_CHANGES = {f"os.{name}" for name in ("rename", "remove", "mkdir", "rmdir", "link", "symlink", "chmod")}

context = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
context.set_forkserver_preload(
    [
        "torch_lm_utils.external",
        "torch_lm_utils.runtime.loading",
        "filelock",
        "huggingface_hub.utils",
        "pytest",
    ]
)


def weights(variant):
    """Models of different variants have one tensor in common."""
    return {"common": torch.arange(3000.0), "own": torch.arange(2000.0) + variant}


def start(target, *args):
    process = context.Process(target=target, args=args)
    process.start()
    return process


def run(target, *args):
    process = start(target, *args)
    process.join()
    return process.exitcode


def save_weights(variant, path, mode):
    external.save(weights(variant), path, mode=mode)


def save_model(source, folder):
    tlu.load_model(source).save(folder)


def save_adapter(source, folder):
    tlu.load_adapter(source).save(folder)


def save_external(source, folder, mode):
    external.save(tlu.open_tensors(source), folder / "model.weights.json", mode=mode)


def stumble(step, how, save, *args):
    """Be killed, or find the disk full, at the `step`-th change that `save(*args)` makes to a file system.

    Exits with 0 only if it has fewer steps than that.
    """
    steps = itertools.count()

    def hook(event, details):
        writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in _CHANGES) and next(steps) == step:
            if how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.addaudithook(hook)
    _exit_on_os_error(save, *args)
    os._exit(SURVIVED if next(steps) > step else 0)


def without_links(work, *args):
    """`work(*args)`, as on a FAT drive."""

    def refuse(*args, **kwargs):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    os.link = os.symlink = refuse
    work(*args)


def save_within(path, variant, mode, file_bytes):
    with files_limited_to(file_bytes):
        _exit_on_os_error(save_weights, variant, path, mode)


def save_many(folder, variants, mode, barrier):
    barrier.wait()
    for variant in variants:
        save_weights(variant, folder / f"{variant}.json", mode)
        save_weights(variant, folder / "contended.json", mode)


def save_in_turn(save, sources, folder, barrier):
    """Save each of `sources` to `folder`, starting when the others at `barrier` do."""
    torch.set_num_threads(1)
    barrier.wait()
    for source in sources:
        save(source, folder)


def save_forever(save, sources, folder, pace):
    """Save `sources` to `folder` in turn. After a first round, send `pace` the seconds that a round takes."""
    torch.set_num_threads(1)
    save(sources[0], folder)  # Slow, as it imports modules.
    began = time.monotonic()
    for count, source in enumerate(itertools.cycle(sources[::-1]), 1):
        save(source, folder)
        if count == len(sources):
            pace.send(time.monotonic() - began)


def _exit_on_os_error(function, *args):
    try:
        function(*args)
    except OSError:
        os._exit(FAILED)
