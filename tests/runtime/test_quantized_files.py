"""Quantised models, and the checkpoints that hold them."""

import os
import random
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.parity import (
    assert_close,
    contents,
    dequantized,
    edit_json,
    edit_safetensors,
    logits_of,
    mean_kl,
    mutated,
    random_ids,
)
from support.tiny import EAGER, reference_logits, save_tiny, tiny_model

IDS = random_ids(64)
FIXTURES = Path(__file__).parents[1] / "fixtures"
each_version = pytest.mark.parametrize(
    "fixture", [FIXTURES / "quantized_v1", FIXTURES / "quantized_v2"], ids=["1", "2"]
)
family_model = cache(tiny_model)


def text_model(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_config(config, **EAGER).eval()


def assert_runs_as(model, oracle, ids=IDS, **options):
    """The native kernels round activations to 8 bits, which is all that may differ."""
    logits, expected = logits_of(model, ids, **options), reference_logits(oracle, ids)
    if model.backend == "native":
        assert mean_kl(logits, expected) < 2e-3
    else:
        assert_close(logits, expected)


@pytest.mark.parametrize(("kind", "bound"), [("int8", 3e-3), ("int4", 0.25)])
@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3", "idefics3", "gemma3"])
def test_quantised_round_trip(family, kind, bound, target, tmp_path):
    reference, saved = family_model(family), tmp_path / "saved"
    model = tlu.load_model(save_tiny(reference, tmp_path / "source"), quantize=kind, **target)
    model.save(saved)
    loaded = tlu.load_model(saved, **target)
    assert_close(logits_of(loaded, IDS), logits_of(model, IDS), atol=0)
    assert mean_kl(logits_of(loaded, IDS), reference_logits(reference, IDS)) < bound
    assert_runs_as(loaded, dequantized(text_model(saved), saved))
    loaded.save(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(saved)


@pytest.mark.parametrize("kind", ["int8", "int6", "int5", "int4"])
@pytest.mark.parametrize("sizes", [(6, 1, 2), (30, 33, 16), (66, 127, 34), (96, 128, 32)])
def test_sizes_around_the_block_and_the_group(sizes, kind, target, tmp_path):
    fields = dict(zip(("hidden_size", "intermediate_size", "head_dim"), sizes, strict=True))
    reference = tiny_model(num_hidden_layers=1, tie_word_embeddings=True, **fields)
    tlu.load_model(save_tiny(reference, tmp_path / "source"), quantize=kind).save(tmp_path / "saved")
    assert_runs_as(tlu.load_model(tmp_path / "saved", **target), dequantized(reference, tmp_path / "saved"))


@pytest.fixture
def quantised(folder, tmp_path):
    tlu.load_model(folder, quantize="int4").save(tmp_path / "int4")
    return tmp_path / "int4"


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_quantised_weights_run_straight_from_the_mapping(quantised, backend):
    """A write to the file reaches a model that is already running only if nothing was repacked."""
    model, path = tlu.load_model(quantised, backend=backend), quantised / "model.safetensors"
    before, status = logits_of(model, IDS), path.stat()
    for name in ("model.layers.1.mlp.up_proj.codes", "lm_head.scales"):
        stored = load_file(path)[name].numpy().tobytes()
        with path.open("r+b") as file:
            file.seek(path.read_bytes().index(stored))
            file.write(bytes(len(stored)))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # Or the model would notice the write.
        after = logits_of(model, IDS)
        assert (after - before).abs().max() > 0.1
        before = after


@pytest.mark.parametrize(
    "settings",
    [{}, {"use_dora": True}, {"target_modules": ["embed_tokens", "lm_head", "v_proj"], "r": 16}],
    ids=["lora", "dora", "ends"],
)
def test_adapter_on_top_is_peft_on_the_dequantised_weights(quantised, llama, target, settings, tmp_path):
    base = dequantized(llama, quantised)
    oracle = peft_adapter(base, tmp_path / "adapter", **settings)
    assert mean_kl(reference_logits(base, IDS), reference_logits(oracle, IDS)) > 0.05
    assert_runs_as(
        tlu.load_model(quantised, **target), oracle, adapter=tlu.load_adapter(tmp_path / "adapter")
    )


def test_quantised_checkpoint_is_not_quantised_again(quantised):
    again = tlu.load_model(quantised, quantize="int4")
    assert_close(logits_of(again, IDS), logits_of(tlu.load_model(quantised), IDS), atol=0)
    with pytest.raises(tlu.UnsupportedError, match="already int4"):
        tlu.load_model(quantised, quantize="int8")


def test_newer_version_is_refused(quantised):
    edit_safetensors(quantised / "model.safetensors", metadata={"torch_lm_utils.quantized": "3"})
    with pytest.raises(tlu.FormatError, match=r"version 3, .* upgrade"):
        tlu.load_model(quantised)


@pytest.mark.parametrize("fields", [{"vocab_size": 279}, {"intermediate_size": 85}])
def test_padding_does_not_hide_a_config_that_disagrees(quantised, fields):
    edit_json(quantised / "config.json", **fields)
    with pytest.raises(tlu.FormatError, match=r"config\.json disagrees with the weights"):
        tlu.load_model(quantised)


def test_wrong_codes_and_scales_are_named(quantised):
    path = quantised / "model.safetensors"
    data, tensors = path.read_bytes(), load_file(path)
    for name in ("model.layers.0.mlp.up_proj.codes", "lm_head.scales"):
        tensor = tensors[name].clone()
        for wrong in (
            None,
            tensor[1:],
            tensor.flatten(),
            tensor.transpose(2, 1).contiguous(),
            tensor.float(),
        ):
            edit_safetensors(path, {name: wrong})
            with pytest.raises(tlu.Error, match=name.rpartition(".")[0]):
                tlu.load_model(quantised)
            path.write_bytes(data)


@each_version
def test_mutated_checkpoints_give_our_errors_or_a_model_that_runs(fixture, target, tmp_path):
    path = shutil.copytree(fixture, tmp_path / "model") / "model.safetensors"
    data, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(400):
        path.unlink()
        path.write_bytes(mutated(data, rng))
        try:
            assert tlu.load_model(path, **target).session().feed([1, 16, 5]).shape == (17,)
        except tlu.Error:
            refused += 1
    assert 200 < refused < 400


@pytest.mark.parametrize("name", ["quantized_v1", "quantized_v2", "quantized_v2_widths"])
def test_each_version_opens_whole_and_is_saved_as_it_was(name, target, tmp_path):
    """Version 2's has turned matrices, and every feature of the layout. The last one mixes 3 to 6 bits."""
    fixture = FIXTURES / name
    model = tlu.load_model(fixture, **target)
    assert_runs_as(model, dequantized(text_model(fixture), fixture), random_ids(40, vocab_size=17))
    model.save(tmp_path)
    assert_close(logits_of(tlu.load_model(tmp_path, **target), [5] * 9), logits_of(model, [5] * 9), atol=0)


def test_a_copy_that_lost_the_metadata_is_refused(quantised):
    tlu.save_tensors(dict(tlu.open_tensors(quantised)), quantised / "model.safetensors", overwrite=True)
    with pytest.raises(tlu.FormatError, match="lost the metadata"):
        tlu.load_model(quantised)


MLP = "model.layers.0.mlp"


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({}, {"layouts": "{"}, "damaged"),
        ({}, {"layouts": '[{"layout": {"name": "x", "bits": 7, "table": []}, "modules": []}]'}, "no layout"),
        ({}, {"turned": "[[]]"}, "damaged"),
        ({}, {"turned": '[["model.norm"]]'}, "not quantised"),
        ({}, {"turned": "[]"}, "no place for .*input_scales"),
        ({}, {"turned": f'[["{MLP}.gate_proj"]]'}, "up_proj has the wrong input_scales"),
        ({f"{MLP}.gate_proj.input_scales": None}, {}, "input_scales is missing"),
        ({f"{MLP}.gate_proj.input_scales": torch.ones(31)}, {}, "wrong input_scales"),
        ({f"{MLP}.down_proj.multipliers": None}, {}, "multipliers is missing"),
    ],
)
def test_damage_to_version_2_is_named(tensors, metadata, message, tmp_path):
    path = shutil.copytree(FIXTURES / "quantized_v2", tmp_path / "model") / "model.safetensors"
    edit_safetensors(path, tensors, {f"torch_lm_utils.{name}": text for name, text in metadata.items()})
    with pytest.raises(tlu.FormatError, match=message):
        tlu.load_model(path)
