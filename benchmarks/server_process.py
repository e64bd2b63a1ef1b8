"""`torch-lm serve` in a process of its own, on a free loopback port."""

import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import openai
import torch

from benchmarks.checkpoints import random_adapter


def save_adapters(model: Path, count: int, folder: Path) -> list[Path]:
    """Random adapters as PEFT folders. `served` gives each its folder's name."""
    paths = [folder / f"adapter{seed}" for seed in range(count)]
    for seed, path in enumerate(paths):
        random_adapter(model, seed).save(path)
    return paths


@contextmanager
def served(model: Path, adapters: Sequence[Path], *flags: str) -> Iterator[tuple[openai.OpenAI, int]]:
    """Serves `model` in int8 as "base". Gives a client, and the server's process id."""
    command = [sys.executable, "-m", "torch_lm_cli", "serve", str(model), "--name=base", "--quantize=int8"]
    command += ["--port=0", "--api-key=key", f"--threads={torch.get_num_threads()}", *flags]
    command += [f"--adapter={path.name}={path}" for path in adapters]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not (found := re.search(r"^Serving .* at (\S+)", line := process.stderr.readline())):
                if not line:
                    raise RuntimeError("The server did not start.")
                sys.stderr.write(line)
            log = threading.Thread(target=sys.stderr.writelines, args=[process.stderr])
            log.start()
            with openai.OpenAI(base_url=found[1], api_key="key", max_retries=0) as client:
                yield client, process.pid
        finally:
            process.terminate()
        log.join()
    if process.returncode:
        raise RuntimeError(f"The server ended with status {process.returncode}.")
