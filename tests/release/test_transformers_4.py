"""transformers 4 reads what we save from checkpoints that transformers 5 wrote."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_lm_utils as tlu
from support.tiny import reference_logits, save_tiny, tiny_model
from support.tokenizers import add_tokenizer

pytestmark = pytest.mark.release

PACKAGES = Path(__file__).parents[2] / "build/release/transformers_4"
VERSIONS = ("transformers==4.57.1", "huggingface_hub<1", "tokenizers==0.22.1")
FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3_text", "gemma3", "phi3"),
    *("smollm3", "granite", "granitemoe", "lfm2", "idefics3"),
)
SIZES = {"vocab_size": 280, "hidden_size": 120}  # Some families there cannot set head_dim.
SCALED = {
    "llama": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "qwen2": {"rope_type": "yarn", "factor": 8.0},
    "phi3": {"rope_type": "longrope", "short_factor": [1.5] * 5, "long_factor": [4.0] * 5},
}


def results_in_transformers_4(folders):
    if not PACKAGES.exists():
        install = ["install", "--no-deps", "--target", PACKAGES, *VERSIONS]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    command = [sys.executable, Path(__file__).with_name("transformers_4_job.py"), *folders]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(PACKAGES)}, text=True)
    return list(map(json.loads, output.splitlines()))


def test_floats_run_as_in_transformers_5_and_a_quantised_folder_is_refused(tmp_path):
    references = {family: tiny_model(family, **SIZES) for family in FAMILIES}
    references["olmo3"] = tiny_model(
        "olmo3", **SIZES, rope_theta=5e5
    )  # Version 4 has one base for all layers.
    for family, scaling in SCALED.items():
        scaling = scaling | {"original_max_position_embeddings": 256 if family == "phi3" else 32}
        references[f"scaled {family}"] = tiny_model(family, **SIZES, rope_scaling=scaling)
    models = {}
    for name, reference in references.items():
        models[name] = tlu.load_model(add_tokenizer(save_tiny(reference, tmp_path / "sources" / name)))
        models[name].save(tmp_path / name)
    tlu.load_model(tmp_path / "llama", quantize="int8").save(tmp_path / "int8")

    *results, quantised = results_in_transformers_4(tmp_path / name for name in [*references, "int8"])
    assert "torch_lm_utils.load_model" in quantised["error"]
    faults = {}
    for (name, reference), result in zip(references.items(), results, strict=True):
        expected = reference_logits(reference, list(range(5, 45)))[-1]
        if "error" in result:
            faults[name] = result["error"]
        elif not torch.tensor(result["logits"]).allclose(expected, atol=1e-3):
            faults[name] = "logits"
        elif result["ids"] != models[name].tokenizer.encode("hi there"):
            faults[name] = "ids"
    assert not faults
