"""Checks that every exported folder has to pass."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.parity import assert_close, random_ids
from support.tiny import reference_logits

RUNTIMES = ("onnx", "executorch")
SHAPE = {"token_batches": (8, 1), "cache_length": 96}
# Arguments of `load_model` and of `export`.
each_quantisation = pytest.mark.parametrize(
    ("loading", "exporting"),
    [
        ({}, {"quantize": "int8"}),
        ({}, {"quantize": "int4"}),
        ({}, {"quantize": "int4", "calibration": "auto"}),
        ({"quantize": "int4"}, {}),
    ],
    ids=str,
)


def assert_follows(model, tunes):
    """Through two padded turns, decoding and a rollback, with each (adapter, oracle) in one session."""
    ids, session = random_ids(46), model.session()
    for adapter, oracle in tunes:
        session.reset()
        session.set_adapter(adapter)
        logits = [session.feed(part, all_logits=True) for part in (ids[:13], *zip(ids[13:16]), ids[16:30])]
        session.feed([7] * 11)
        session.rollback(15)
        logits = [torch.cat(logits)[:26], session.feed(ids[26:], all_logits=True)]
        assert_close(torch.cat(logits), reference_logits(oracle, ids))


def run_manuals_runner(folder, prompt, count):
    """The tokens that it generates, in a process that cannot import our package."""
    page = (Path(__file__).parents[2] / "docs/export.md").read_text(encoding="utf-8")
    runner = re.search(r"```python\n(import json\n.*?)```", page, re.DOTALL)[1]
    code = f"import sys\nsys.modules['torch_lm_utils'] = None\n{runner}"
    code += f"print(list(generate(sys.argv[1], {prompt}, {count})))"
    return json.loads(subprocess.check_output([sys.executable, "-c", code, folder]).splitlines()[-1])
