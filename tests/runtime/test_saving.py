"""`Model.save`."""

import errno
import shutil
from functools import cache

import pytest
import transformers

import torch_lm_utils as tlu
from support.parity import (
    assert_close,
    contents,
    edit_json,
    logits_of,
    random_ids,
)
from support.tiny import EAGER, FAMILIES, reference_logits, save_tiny, tiny_model
from torch_lm_utils.models.readers import checkpoint

IDS = random_ids(64)
family_model = cache(tiny_model)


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
    assert_close(
        logits_of(tlu.load_model(tmp_path / "saved", **target), IDS), reference_logits(reference, IDS)
    )


def test_merged_model_is_saved_for_transformers(model, tunes, tmp_path):
    for index, (adapter, oracle) in enumerate(tunes[1:]):
        model.merged(adapter).save(tmp_path / str(index))
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / str(index))
        assert_close(reference_logits(loaded, IDS), reference_logits(oracle, IDS))


@pytest.mark.posix
def test_save_is_self_contained_though_the_source_is_gone(own_folder, folder, tmp_path):
    model = tlu.load_model(own_folder, quantize="int8")
    shutil.rmtree(own_folder)
    model.save(tmp_path / "saved")
    assert contents(tmp_path / "saved").keys() == contents(folder).keys()
    texts = [each.chat("hi", max_new_tokens=9).text for each in (model, tlu.load_model(tmp_path / "saved"))]
    assert texts[0] == texts[1]


@pytest.mark.posix
def test_saving_over_the_source_disturbs_no_loaded_model(own_folder, llama):
    (own_folder / "notes.txt").write_text("mine")
    first = tlu.load_model(own_folder)
    first.save(own_folder, overwrite=True)
    second = tlu.load_model(own_folder)
    tlu.load_model(own_folder, quantize="int4").save(own_folder, overwrite=True)
    for model in (first, second):
        assert_close(logits_of(model, IDS), reference_logits(llama, IDS))
    assert "int4" in repr(tlu.load_model(own_folder))
    assert (own_folder / "notes.txt").read_text() == "mine"


def test_failed_save_leaves_nothing_behind(folder, own_folder, tmp_path, monkeypatch):
    def fill_disk(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoint, "write_safetensors", fill_disk)
    for destination in (own_folder, tmp_path / "new"):
        with pytest.raises(OSError, match="No space"):
            tlu.load_model(folder).save(destination, overwrite=True)
    assert contents(own_folder) == contents(folder) and list(tmp_path.iterdir()) == [own_folder]
