"""The kernels' threads: many of them, several callers, CPU quotas and OpenMP's binding."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.parity import random_ids
from support.tiny import save_tiny, tiny_model
from torch_lm_utils import native


@pytest.mark.parametrize(("family", "quantize"), [("llama", None), ("qwen3_5_moe_text", "int4")])
def test_no_bit_depends_on_the_threads_or_on_other_callers(family, quantize, tmp_path, monkeypatch):
    reference = tiny_model(family, max_position_embeddings=512)
    model = tlu.load_model(save_tiny(reference, tmp_path / "model"), quantize=quantize, backend="native")
    peft_adapter(reference, tmp_path / "adapter")
    adapter = tlu.load_adapter(tmp_path / "adapter")

    def logits(_=None):
        session = model.session(adapter=adapter)
        return torch.cat([session.feed(random_ids(count), all_logits=True) for count in (300, 17, 5, 1)])

    monkeypatch.setattr(native, "threads", lambda: 1)
    expected = logits()
    monkeypatch.setattr(native, "threads", lambda: 64)
    assert torch.equal(logits(), expected)
    with ThreadPoolExecutor(3) as callers:
        assert all(torch.equal(result, expected) for result in callers.map(logits, range(3)))


VERSION_1 = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("memberships", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/a/b", {"a/cpu.max": "50000 100000\n", "a/b/cpu.max": "400000 100000\n"}, 1),
        # In a container, the group is mounted as the root, whatever its path on the host.
        (
            "4:memory:/x\n2:cpu,cpuacct:/docker/a:b",
            VERSION_1 | {"cpu,cpuacct/cpu.cfs_quota_us": "200000\n"},
            2,
        ),
        ("2:cpu,cpuacct:/", VERSION_1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, None),
        (None, {}, None),
    ],
)
def test_threads_stay_within_the_cpu_quota(memberships, files, cores, tmp_path, monkeypatch):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | ({"proc/self/cgroup": memberships} if memberships else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    quota = native._quota_cores(tmp_path)
    monkeypatch.setattr(native, "_quota_cores", lambda: quota)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    assert tlu.info()["threads"] == (cores or 64)


WORKERS_CORES = """
import os, time
from torch_lm_utils import native

before = set(os.listdir("/proc/self/task"))
native.kernels().probe_arithmetic(2, True)
time.sleep(0.5)
[worker] = set(os.listdir("/proc/self/task")) - before
print(len(os.sched_getaffinity(0)), len(os.sched_getaffinity(int(worker))))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux binds threads")
def test_workers_do_not_inherit_the_one_core_that_openmp_binds_to():
    environment = os.environ | {"OMP_PROC_BIND": "true", "OMP_PLACES": "threads"}
    output = subprocess.check_output([sys.executable, "-c", WORKERS_CORES], env=environment, text=True)
    assert output.split() == ["1", str(len(os.sched_getaffinity(0)))]
