"""A model whose folder also holds an adapter, which transformers applies."""

import shutil

import pytest
import torch
import transformers

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.hub import serving_hub
from support.parity import EXACT, assert_close, random_ids
from support.tiny import EAGER, reference_logits

IDS = random_ids(12)


def logits(model, **options):
    return model.session(**EXACT, **options).feed(IDS, all_logits=True)


@pytest.fixture
def expected(llama, own_folder):
    peft_adapter(llama, own_folder, seed=7)
    return reference_logits(transformers.AutoModelForCausalLM.from_pretrained(own_folder, **EAGER), IDS)


def test_it_is_applied_and_saved(own_folder, llama, expected, target, tmp_path):
    model = tlu.load_model(own_folder, **target)
    assert (expected - reference_logits(llama, IDS)).abs().max() > 0.1
    assert_close(logits(model), expected)
    assert "adapter" in str(model)
    model.save(tmp_path / "saved")
    assert_close(logits(tlu.load_model(tmp_path / "saved")), expected)
    saved, name = tlu.open_tensors(tmp_path / "saved"), "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(model.weights[name].cpu(), saved[name])


def test_a_given_adapter_takes_its_place(own_folder, expected, tunes):
    model, (other, oracle) = tlu.load_model(own_folder), tunes[1]
    assert_close(logits(model, adapter=tlu.load_adapter(own_folder)), expected)
    assert_close(logits(model, adapter=other), reference_logits(oracle, IDS))
    assert_close(logits(model.merged(other)), reference_logits(oracle, IDS))


def test_it_comes_from_the_hub_too(own_folder, expected, tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as hub:
        shutil.copytree(own_folder, hub.folder, dirs_exist_ok=True)
        assert_close(logits(tlu.load_model("owner/model")), expected)


def test_a_session_file_records_it(folder, own_folder, expected, tmp_path):
    session = tlu.load_model(own_folder).session(**EXACT)
    session.feed(IDS[:-1])
    session.save(tmp_path / "session")
    assert_close(tlu.load_model(own_folder).restore(tmp_path / "session").feed(IDS[-1:]), expected[-1])
    with pytest.raises(tlu.AdapterError, match="saved with an adapter"):
        tlu.load_model(folder).restore(tmp_path / "session")


@pytest.mark.usefixtures("expected")
def test_one_that_cannot_be_applied_is_refused(own_folder):
    (own_folder / "adapter_model.safetensors").unlink()
    with pytest.raises(tlu.AdapterError, match=r"cannot be applied.* move adapter_config\.json"):
        tlu.load_model(own_folder)
