"""Every family through llama.cpp's own converter, against transformers and PEFT on the original."""

import json
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

import torch_lm_utils as tlu
from support.adapters import EXPERTS_AND_ROUTERS, peft_adapter
from support.gguf_files import GGUF_FAMILIES, gguf_model
from support.parity import EXACT, assert_close, edit_json, random_ids
from support.tiny import reference_logits, save_tiny
from support.tokenizers import add_tokenizer
from torch_lm_cli import main

pytestmark = pytest.mark.release

IDS = random_ids(48)
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5, 2.0, 3.0],
    "long_factor": [2.0, 3.0, 4.0, 5.0],
}
EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32}
# A family, its settings, and the converter's options.
CASES = {
    **{family: (family, {}, []) for family in GGUF_FAMILIES},
    "mistral3": ("ministral3", {"wrapper": "mistral3"}, []),
    "qwen3_5": ("qwen3_5_text", {"wrapper": "qwen3_5"}, []),
    "gemma3": ("gemma3_text", {"wrapper": "gemma3", "final_logit_softcapping": None}, []),
    "gemma4": ("gemma4_text", {"wrapper": "gemma4"}, []),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}, []),
    "yarn": ("qwen2", {"rope_parameters": YARN | {"attention_factor": 1.5, "beta_fast": 4.0}}, []),
    "longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64}, []),
    "gemma4_experts": ("gemma4_text", EXPERTS, []),
    "fused_qkv": ("llama", {}, ["--fuse-qkv"]),
    "fused_hybrid": ("qwen3_5_moe_text", {}, ["--fuse-qkv", "--fuse-gate-up-exps"]),
}
# llama.cpp itself runs only models with these settings, and wants Phi-3's tokens in a model of that name.
SQUARE, DELTA = {"head_dim": 16}, {"linear_value_head_dim": 16}
RUNNABLE = {
    **{family: (family, SQUARE, []) for family in ("qwen2", "lfm2", "lfm2_moe")},
    "smollm3": ("smollm3", SQUARE | {"no_rope_layer_interval": 4}, []),
    "lfm3": ("lfm3", SQUARE | {"attention_bias": False}, []),
    "olmo3": ("olmo3", SQUARE | {"attention_bias": False, "rope_theta": 5e5}, []),
    **{
        family: (family, DELTA | {"attention_bias": False}, [])
        for family in ("qwen3_5_text", "qwen3_5_moe_text")
    },
    "qwen3_5": ("qwen3_5_text", DELTA | {"attention_bias": False, "wrapper": "qwen3_5"}, []),
    "fused_hybrid": ("qwen3_5_moe_text", DELTA | {"attention_bias": False}, CASES["fused_hybrid"][2]),
    "phi3": ("phi3", {"sliding_window": 64}, ["--model-name", "tiny"]),
}
ALL_CASES = CASES | {f"{case}_runnable": settings for case, settings in RUNNABLE.items()}


@cache
def original(case):
    family, settings, _ = ALL_CASES[case]
    return gguf_model(family, **settings)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A folder with a float32 GGUF file for each case."""
    from benchmarks.gguf_files import llama_cpp_source

    root, runs = tmp_path_factory.mktemp("converted"), []
    for case, (family, _, options) in ALL_CASES.items():
        # Without these two, Qwen2's tokenizer class would add a token of its own, past the vocabulary.
        folder = add_tokenizer(
            save_tiny(original(case), root / case), unk_token="<|pad|>", pad_token="<|pad|>"
        )
        if family == "gemma4_unified_text":  # The converter knows the family only by its wrapper's class.
            edit_json(folder / "config.json", architectures=["Gemma4UnifiedForConditionalGeneration"])
        no_mtp = ["--no-mtp"] if family.startswith("qwen3_5") else []
        runs.append([str(folder), "--outtype", "f32", "--outfile", f"{folder}.gguf", *options, *no_mtp])
    job = [sys.executable, Path(__file__).with_name("converter_job.py"), llama_cpp_source(), json.dumps(runs)]
    done = subprocess.run(job, capture_output=True, text=True)
    assert not done.returncode, done.stderr[-3000:]
    return root


@pytest.mark.parametrize("case", CASES)
def test_logits_equal_the_originals_with_and_without_an_adapter(case, converted, target, tmp_path):
    model = tlu.load_model(converted / f"{case}.gguf", **target)
    plain = reference_logits(original(case), IDS)
    assert_close(model.session(**EXACT).feed(IDS, all_logits=True), plain)

    settings = {"target_modules": r".*(language_model|model\.model|^model)\.layers.*_proj"}
    if "moe" in CASES[case][0]:
        settings["target_parameters"] = EXPERTS_AND_ROUTERS
    adapted = reference_logits(peft_adapter(original(case), tmp_path, **settings), IDS)
    assert (adapted - plain).abs().max() > 0.1
    session = model.session(**EXACT, adapter=tlu.load_adapter(tmp_path))
    assert_close(session.feed(IDS, all_logits=True), adapted)


@pytest.mark.parametrize(
    "case", [*GGUF_FAMILIES, "qwen3_5", "gemma4", "gemma4_experts", "fused_qkv", "fused_hybrid"]
)
def test_llama_cpp_runs_a_converted_adapter_of_every_linear_layer_as_peft_does(case, converted, tmp_path):
    pytest.importorskip("llama_cpp")
    from benchmarks.llama_cpp_peer import LlamaCpp

    case = f"{case}_runnable" if case in RUNNABLE else case
    model, left_out = original(case), re.compile("lm_head|vis|per_layer_model_projection")
    linears = [path for path, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    settings = {"target_modules": [path for path in linears if not left_out.search(path)]}
    if "moe" in ALL_CASES[case][0]:
        settings["target_parameters"] = EXPERTS_AND_ROUTERS
    elif case == "gemma4_experts":
        settings["target_parameters"] = ["gate_up_proj"]
    expected = reference_logits(peft_adapter(model, tmp_path / "peft", **settings), IDS)
    config = converted / (f"{case}.gguf" if case.startswith("fused") else case)
    command = ["convert", tmp_path / "peft", tmp_path / "a.gguf", "--config", config]
    assert main(list(map(str, command))) == 0

    logits = LlamaCpp(converted / f"{case}.gguf", lora=tmp_path / "a.gguf").feed(IDS, all_logits=True)
    torch.testing.assert_close(logits, expected, atol=0.05, rtol=0)  # llama.cpp's cache is float16.
    assert (reference_logits(model, IDS) - expected).abs().max() > 1
    ours = tlu.load_model(converted / f"{case}.gguf").session(
        **EXACT, adapter=tlu.load_adapter(tmp_path / "a.gguf", config=config)
    )
    assert_close(ours.feed(IDS, all_logits=True), expected)
