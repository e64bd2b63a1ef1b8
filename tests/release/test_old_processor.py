"""The installed module on an emulated x86 processor that has no AVX."""

import json
import platform
import subprocess
import sys

import pytest
import torch

from support.parity import assert_close, random_ids
from support.tiny import reference_logits, save_tiny, tiny_model

SCRIPT = """
import json, sys, torch, torch_lm_utils as tlu
folder, ids = sys.argv[1], json.loads(sys.argv[2])
logits = []
for kind in (None, "int8"):
    session = tlu.load_model(folder, quantize=kind, backend="native").session(cache_dtype=torch.float32)
    session.feed(ids[:-1])
    logits.append(session.feed(ids[-1:]).tolist())
print(json.dumps([tlu.info()["supported_instruction_sets"], logits]))
"""


@pytest.mark.release
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the module is built for another architecture")
def test_the_module_loads_and_runs_without_avx2(tmp_path):
    oracle, ids = tiny_model(), random_ids(20)
    job = [sys.executable, "-c", SCRIPT, save_tiny(oracle, tmp_path), json.dumps(ids)]
    qemu = ["qemu-x86_64", "-cpu", "Nehalem", "-U", "OPENBLAS_CORETYPE"]  # It would force AVX on numpy.
    sets, (exact, quantized) = json.loads(subprocess.check_output([*qemu, *job]))
    assert sets == ["portable"]
    expected = reference_logits(oracle, ids)[-1]
    assert_close(torch.tensor(exact), expected)
    assert_close(torch.tensor(quantized), expected, atol=0.1 * expected.abs().max())
