"""Two processes, each with half the layers. This file is also the script that they run."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import torch_lm_utils as tlu

IDS = list(range(3, 123, 10))


def run_half(rank, folder):
    store = (folder / "rendezvous").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    model, logits = tlu.load_model(folder / str(rank)), []
    chunk = model.chunk(
        range(2 * rank, 2 * rank + 2), token_batch=4, cache_length=16, cache_dtype=torch.float32
    )
    for ids in torch.tensor(IDS).split(4):
        if rank == 0:
            dist.send(chunk.run(model.embed(ids)), 1)
        else:
            dist.recv(hidden := torch.empty(4, model.config.hidden_size), 0)
            logits.append(model.head(chunk.run(hidden)))
    if logits:
        save_file({"logits": torch.cat(logits)}, folder / "logits.safetensors")
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.posix  # For the name of the loopback interface.
@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_each_process_needs_only_its_own_layers(saved, tmp_path):
    from support.tiny import reference_logits  # Not at the top, so that the two processes start quickly.

    oracle, folder = saved()
    for rank, foreign in enumerate([("layers.2", "layers.3", "lm_head"), ("layers.0", "layers.1", "embed")]):
        weights = load_file(folder / "model.safetensors")
        weights |= {
            name: weights[name] * torch.nan for name in weights if any(part in name for part in foreign)
        }
        (tmp_path / str(rank)).mkdir()
        (tmp_path / f"{rank}/config.json").write_bytes((folder / "config.json").read_bytes())
        save_file(weights, tmp_path / f"{rank}/model.safetensors")

    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    halves = [subprocess.Popen([sys.executable, __file__, rank, tmp_path], env=loopback) for rank in "01"]
    assert [half.wait() for half in halves] == [0, 0]
    logits = load_file(tmp_path / "logits.safetensors")["logits"]
    torch.testing.assert_close(logits, reference_logits(oracle, IDS), atol=1e-3, rtol=0)


if __name__ == "__main__":
    run_half(int(sys.argv[1]), Path(sys.argv[2]))
