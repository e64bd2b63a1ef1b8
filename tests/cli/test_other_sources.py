"""The commands on GGUF models, on mlx folders and on `pytorch_model.bin`."""

import re
import shutil

import gguf
import pytest
import torch

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.gguf_containers import write_container
from support.gguf_files import GGUF_FAMILIES, gguf_model, write_gguf
from support.mlx_folders import mlx_model, write_mlx
from support.parity import random_ids
from support.tokenizers import add_tokenizer


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder with one model in two types, and a PEFT adapter of it."""
    folder, model = tmp_path_factory.mktemp("gguf"), gguf_model()
    write_gguf(model, folder / "m-F16.gguf", "F16")
    write_gguf(model, folder / "m-Q5_1.gguf", "Q5_1")
    peft_adapter(model, folder / "adapter")
    return folder


@pytest.fixture
def pickled(saved, tmp_path):
    shutil.copytree(saved.model, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(saved.base.state_dict(), tmp_path / "pytorch_model.bin")
    return tmp_path


def test_inspect_shows_the_model_the_metadata_and_the_tensors(run, files):
    out, _ = run("inspect", f"{files}:Q5_1")
    assert re.search(r"family: +llama\n(?s:.*)types: +Q5_1 \(.*F32", out)
    assert re.search(r"metadata tokenizer.ggml.tokens: +\['.*, and 276 more\]\n", out)
    for tensor in gguf.GGUFReader(files / "m-Q5_1.gguf").tensors:
        shape = re.escape(str(tensor.shape.tolist()[::-1]))
        assert re.search(rf"{tensor.name} +{tensor.tensor_type.name} +{shape}", out)
    assert re.search(r"tensors: +1\n", run("inspect", f"{files}:F16", "--include", "token_embd").out)
    assert "m-F16.gguf, m-Q5_1.gguf" in run("inspect", files, status=2).err


@pytest.mark.parametrize(("architecture", "reason"), [("clip", "vision projector"), ("mamba", "mamba")])
def test_inspect_lists_a_file_that_cannot_be_loaded(run, tmp_path, architecture, reason):
    out, _ = run("inspect", write_container(tmp_path / "blob", architecture=architecture))
    assert re.search(rf"cannot be loaded: .*{reason}(?s:.*)w +F32", out)


def test_chat_and_bench(run, files):
    model = tlu.load_model(files / "m-Q5_1.gguf")
    reply = model.chat("Hello", adapter=tlu.load_adapter(files / "adapter"), max_new_tokens=8, temperature=0)
    flags = ("--adapter", files / "adapter", "--max-new-tokens", 8, "--temperature", 0)
    assert run("chat", f"{files}:q5_1", "Hello", *flags).out == reply.text + "\n"
    assert "decode" in run("bench", f"{files}:q5_1", "--backend", "torch", "--repeats", 1).out


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_check_agrees_exactly_on_every_family(run, tmp_path, family):
    out, _ = run("check", write_gguf(gguf_model(family), tmp_path / "m", "Q4_0"), "--backend", "torch")
    assert re.search(r"compared with: .*gguf package(?s:.*) 1\.0e-06 .* none\n", out)


def test_check_allows_for_rounded_activations_only_where_there_are_some(run, files):
    out, _ = run("check", f"{files}:Q5_1", "--adapter", files / "adapter")
    assert re.search(r"Agrees with transformers \+ PEFT(?s:.*)round activations(?s:.*) 2\.0e-02 ", out)
    assert re.search(r"float16 .* 1\.0e-06 .* none\n", run("check", f"{files}:F16").out)


def test_check_depends_on_the_gguf_package_for_the_values(run, files, monkeypatch):
    dequantize = gguf.dequantize
    monkeypatch.setattr(gguf, "dequantize", lambda *arguments: 1.5 * dequantize(*arguments))
    run("check", f"{files}:Q5_1", status=1)


def test_quantize_never_rounds_twice(run, files, tmp_path):
    assert "as int8" in run("quantize", f"{files}:F16", tmp_path / "int8").out
    assert "already Q5_1" in run("quantize", f"{files}:Q5_1", tmp_path, "--quantize", "int4", status=2).err
    assert "as Q5_1" in run("quantize", f"{files}:Q5_1", tmp_path / "same").out
    sources = (tmp_path / "same", f"{files}:Q5_1")
    assert torch.equal(*(tlu.load_model(source).session().feed(random_ids(9)) for source in sources))
    assert "as we dequantise them" in run("check", tmp_path / "same").out


@pytest.mark.parametrize("name", ["", "pytorch_model.bin"])
def test_pytorch_model_bin(run, saved, pickled, name):
    assert re.search(r"family: +llama(?s:.*)model.norm.weight", run("inspect", pickled / name).out)
    assert run("check", pickled / name).out.startswith("Agrees")
    flags = ("Hello", "--max-new-tokens", 8, "--temperature", 0)
    assert run("chat", pickled / name, *flags).out == run("chat", saved.model, *flags).out


@pytest.mark.parametrize(
    ("quantization", "weights"), [(None, "float32"), ({"group_size": 64, "bits": 4}, "mlx-4bit")]
)
def test_mlx_folders(run, tmp_path, quantization, weights):
    add_tokenizer(write_mlx(mlx_model("qwen3_5_moe"), tmp_path, quantization))
    assert re.search(rf"weights: +{weights}(?s:.*)switch_mlp", run("inspect", tmp_path).out)
    assert re.search(r"Agrees(?s:.*) 1\.0e-06 .* none\n", run("check", tmp_path, "--backend", "torch").out)
    assert run("check", tmp_path).out.startswith("Agrees")
    reply = tlu.load_model(tmp_path).chat("Hello", max_new_tokens=8, temperature=0)
    assert run("chat", tmp_path, "Hello", "--max-new-tokens", 8, "--temperature", 0).out == reply.text + "\n"
    if quantization:
        assert "decode" in run("bench", tmp_path, "--backend", "torch", "--repeats", 1).out
