"""`Model.save`, and quantised models."""

import errno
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
    EXACT,
    assert_close,
    dequantized,
    edit_json,
    edit_safetensors,
    mean_kl,
    mutated,
    random_ids,
)
from support.tiny import EAGER, FAMILIES, reference_logits, save_tiny, tiny_model
from torch_lm_utils.models import checkpoint

IDS = random_ids(64)
FIXTURE = Path(__file__).parents[1] / "fixtures/quantized_v1"
family_model = cache(tiny_model)


def logits_of(model, ids=IDS, **options):
    """Through both the prefill and the decode kernels."""
    session = model.session(**EXACT, **options)
    return torch.cat([session.feed(part, all_logits=True) for part in (ids[:-8], *zip(ids[-8:]))])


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


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_head_of_its_own_is_never_declared_tied(tmp_path):
    edit_json(save_tiny(family_model("llama"), tmp_path / "source") / "config.json", tie_word_embeddings=True)
    tlu.load_model(tmp_path / "source").save(tmp_path / "saved")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "saved").tie_word_embeddings is False


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_reads_a_float_save(family, target, tmp_path):
    reference = family_model(family)
    tlu.load_model(save_tiny(reference, tmp_path / "source"), **target).save(tmp_path / "saved")
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "saved", **EAGER, output_loading_info=True
    )
    assert not any(report.values())
    assert_close(reference_logits(loaded, IDS), reference_logits(reference, IDS), atol=1e-5)
    assert_close(logits_of(tlu.load_model(tmp_path / "saved", **target)), reference_logits(reference, IDS))


def test_merged_model_is_saved_for_transformers(model, tunes, tmp_path):
    for index, (adapter, oracle) in enumerate(tunes[1:]):
        model.merged(adapter).save(tmp_path / str(index))
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / str(index))
        assert_close(reference_logits(loaded, IDS), reference_logits(oracle, IDS))


def test_save_is_self_contained_though_the_source_is_gone(own_folder, folder, tmp_path):
    model = tlu.load_model(own_folder, quantize="int8")
    shutil.rmtree(own_folder)
    model.save(tmp_path / "saved")
    assert contents(tmp_path / "saved").keys() == contents(folder).keys()
    texts = [each.chat("hi", max_new_tokens=9).text for each in (model, tlu.load_model(tmp_path / "saved"))]
    assert texts[0] == texts[1]


def test_saving_over_the_source_disturbs_no_loaded_model(own_folder, llama):
    (own_folder / "notes.txt").write_text("mine")
    first = tlu.load_model(own_folder)
    first.save(own_folder)
    second = tlu.load_model(own_folder)
    tlu.load_model(own_folder, quantize="int4").save(own_folder)
    for model in (first, second):
        assert_close(logits_of(model), reference_logits(llama, IDS))
    assert "int4" in repr(tlu.load_model(own_folder))
    assert (own_folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "model.safetensors.index.json", "adapter_config.json"]
)
def test_save_refuses_to_mix_with_another_checkpoint(folder, own_folder, name):
    (own_folder / name).write_text("{}")
    before = contents(own_folder)
    with pytest.raises(FileExistsError, match=f"holds {name}"):
        tlu.load_model(folder, quantize="int8").save(own_folder)
    assert contents(own_folder) == before


def test_failed_save_leaves_nothing_behind(folder, own_folder, tmp_path, monkeypatch):
    def fill_disk(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoint, "save_tensors", fill_disk)
    for destination in (own_folder, tmp_path / "new"):
        with pytest.raises(OSError, match="No space"):
            tlu.load_model(folder).save(destination)
    assert contents(own_folder) == contents(folder) and list(tmp_path.iterdir()) == [own_folder]


@pytest.mark.parametrize(("kind", "bound"), [("int8", 3e-3), ("int4", 0.25)])
@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3", "idefics3", "gemma3"])
def test_quantised_round_trip(family, kind, bound, target, tmp_path):
    reference, saved = family_model(family), tmp_path / "saved"
    model = tlu.load_model(save_tiny(reference, tmp_path / "source"), quantize=kind, **target)
    model.save(saved)
    loaded = tlu.load_model(saved, **target)
    assert_close(logits_of(loaded), logits_of(model), atol=0)
    assert mean_kl(logits_of(loaded), reference_logits(reference, IDS)) < bound
    assert_runs_as(loaded, dequantized(text_model(saved), saved))
    loaded.save(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(saved)


@pytest.mark.parametrize("kind", ["int8", "int4"])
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
    before = logits_of(model)
    for name in ("model.layers.1.mlp.up_proj.codes", "lm_head.scales"):
        stored = load_file(path)[name].numpy().tobytes()
        with path.open("r+b") as file:
            file.seek(path.read_bytes().index(stored))
            file.write(bytes(len(stored)))
        after = logits_of(model)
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
    assert_close(logits_of(again), logits_of(tlu.load_model(quantised)), atol=0)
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


def test_mutated_checkpoints_give_our_errors_or_a_model_that_runs(target, tmp_path):
    path = shutil.copytree(FIXTURE, tmp_path / "model") / "model.safetensors"
    data, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(400):
        path.unlink()
        path.write_bytes(mutated(data, rng))
        try:
            assert tlu.load_model(path, **target).session().feed([1, 16, 5]).shape == (17,)
        except tlu.Error:
            refused += 1
    assert 200 < refused < 400


def test_version_1_checkpoint_opens_whole(target):
    oracle = dequantized(text_model(FIXTURE), FIXTURE)
    assert_runs_as(tlu.load_model(FIXTURE, **target), oracle, random_ids(40, vocab_size=17))
