"""`calibration=`: what it gives is an ordinary quantised model, with less error."""

from functools import cache

import pytest
import torch
from safetensors.torch import load_file

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.instruction_sets import SUPPORTED, forced
from support.parity import assert_close, dequantized, edit_safetensors, logits_of, mean_kl, random_ids
from support.tiny import reference_logits, save_tiny, tiny_model
from support.tokenizers import add_tokenizer
from torch_lm_utils import native
from torch_lm_utils.runtime import calibration

IDS = random_ids(120)
TEXTS = ["The quick brown fox jumps over the lazy dog. " * 9, "def f(x):\n    return 2 * x\n", ""]


@pytest.fixture(autouse=True)
def short_texts(monkeypatch):
    monkeypatch.setattr(calibration, "_PASSAGE_TOKENS", 48)
    monkeypatch.setattr(calibration, "_PASSAGES", 8)


@cache
def uneven(family):
    """As in a trained model, a few channels of each norm's output are much larger than the rest."""
    model = tiny_model(family)
    for name, parameter in model.named_parameters():
        if name.endswith(("input_layernorm.weight", "operator_norm.weight", "ffn_norm.weight")):
            parameter.data *= 0.4
            parameter.data[::13] += 4
    return model


@pytest.mark.parametrize(
    "family", ["llama", "granitemoe", "qwen3_5_moe_text", "gemma4_text", "lfm2", "lfm3", "phi3", "ministral3"]
)
def test_it_beats_plain_rounding_and_its_file_holds_the_weights_that_run(family, tmp_path):
    reference, saved = uneven(family), tmp_path / "saved"
    source, expected = save_tiny(reference, tmp_path / "source"), reference_logits(reference, IDS)
    model = tlu.load_model(source, quantize="int4", calibration="auto")
    error = mean_kl(logits_of(model, IDS), expected)
    assert error < 0.9 * mean_kl(logits_of(tlu.load_model(source, quantize="int4"), IDS), expected)

    model.save(saved)
    assert_close(logits_of(tlu.load_model(saved), IDS), logits_of(model, IDS), atol=0)
    stored = reference_logits(dequantized(reference, saved), IDS)
    assert_close(logits_of(tlu.load_model(saved, backend="torch"), IDS), stored)
    assert mean_kl(logits_of(model, IDS), stored) < 0.2 * error


@pytest.fixture
def saved(folder, tmp_path):
    tlu.load_model(folder, quantize="int4", calibration=TEXTS).save(tmp_path / "saved")
    return tmp_path / "saved"


def test_every_instruction_set_and_device_runs_it(saved, llama, target):
    expected = reference_logits(dequantized(llama, saved), IDS)
    for name in SUPPORTED if target.get("backend") == "native" else SUPPORTED[:1]:
        with forced(name):
            assert mean_kl(logits_of(tlu.load_model(saved, **target), IDS), expected) < 2e-3


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_an_adapter_on_top_is_peft_on_the_dequantised_weights(saved, llama, settings, tmp_path):
    expected = reference_logits(
        peft_adapter(dequantized(llama, saved), tmp_path / "adapter", **settings), IDS
    )
    adapter = tlu.load_adapter(tmp_path / "adapter")
    assert_close(logits_of(tlu.load_model(saved, backend="torch"), IDS, adapter=adapter), expected)
    assert mean_kl(logits_of(tlu.load_model(saved), IDS, adapter=adapter), expected) < 2e-3


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_merging_into_some_of_the_matrices_that_share_an_input(saved, llama, quantize, tmp_path):
    oracle = peft_adapter(
        dequantized(llama, saved), tmp_path / "adapter", target_modules=["q_proj", "up_proj"]
    )
    tlu.load_model(saved).merged(tlu.load_adapter(tmp_path / "adapter"), quantize=quantize).save(
        tmp_path / "both"
    )
    assert mean_kl(logits_of(tlu.load_model(tmp_path / "both"), IDS), reference_logits(oracle, IDS)) < 3e-3


def test_merged_calibrates_what_it_has_merged(tmp_path):
    model = tlu.load_model(save_tiny(uneven("llama"), tmp_path / "source"))
    expected = reference_logits(peft_adapter(uneven("llama"), tmp_path / "adapter"), IDS)
    adapter = tlu.load_adapter(tmp_path / "adapter")
    plain, better = (model.merged(adapter, quantize="int8", calibration=own) for own in (None, "auto"))
    assert mean_kl(logits_of(better, IDS), expected) < 0.8 * mean_kl(logits_of(plain, IDS), expected)
    assert "calibrated" in repr(better) and "calibrated" not in repr(plain)


@pytest.mark.filterwarnings("ignore:the calibration text has")
def test_experts_that_no_text_reaches_are_rounded_soundly(tmp_path):
    reference, saved = tiny_model("qwen3_moe", vocab_size=280), tmp_path / "saved"
    source = add_tokenizer(save_tiny(reference, tmp_path / "source"))
    tlu.load_model(source, quantize="int4", calibration=["a"]).save(saved)
    for (name, weight), found in zip(
        reference.named_parameters(), dequantized(reference, saved).parameters(), strict=True
    ):
        for own, rounded in zip(weight, found, strict=True) if ".experts." in name else ():
            assert (rounded - own).norm() < 0.12 * own.norm()


def test_small_mixers_beside_experts_keep_eight_bits(tmp_path):
    source = save_tiny(
        tiny_model("granitemoe", num_local_experts=16, num_hidden_layers=1), tmp_path / "source"
    )
    tlu.load_model(source, quantize="int4", calibration="auto").save(tmp_path / "saved")
    codes = {
        name: own
        for name, own in load_file(tmp_path / "saved/model.safetensors").items()
        if "proj.codes" in name
    }
    assert {("self_attn" in name, own.shape[2]) for name, own in codes.items()} == {(True, 8), (False, 4)}
    assert "int4 + int8" in repr(tlu.load_model(tmp_path / "saved", quantize="int4"))


def test_it_is_repeatable_and_leaves_the_callers_random_numbers_alone(folder):
    state = torch.get_rng_state()
    first = tlu.load_model(folder, quantize="int4", calibration="auto")
    assert torch.equal(torch.get_rng_state(), state)
    with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
        second = tlu.load_model(folder, quantize="int4", calibration="auto")
    assert torch.equal(logits_of(first, IDS), logits_of(second, IDS))


@pytest.mark.filterwarnings("ignore:Using the slower torch backend")
def test_it_needs_no_native_module(tmp_path, monkeypatch):
    monkeypatch.setattr(native, "module", None)
    source, expected = save_tiny(uneven("llama"), tmp_path), reference_logits(uneven("llama"), IDS)
    plain, better = (tlu.load_model(source, quantize="int4", calibration=own) for own in (None, "auto"))
    assert mean_kl(logits_of(better, IDS), expected) < 0.9 * mean_kl(logits_of(plain, IDS), expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"calibration": "auto"}, ValueError, "needs quantize"),
        ({"quantize": "int4", "calibration": "notes.txt"}, ValueError, "'auto' or a list of texts"),
        ({"quantize": "int4", "calibration": [[1, 2]]}, TypeError, "list of strings"),
        ({"quantize": "int4", "calibration": True}, TypeError, "list of strings"),
        ({"quantize": "int4", "calibration": []}, ValueError, "no text"),
        ({"quantize": "int4", "calibration": ["", "\n"]}, ValueError, "no text"),
    ],
)
def test_wrong_arguments_are_refused_before_anything_is_read(options, error, message):
    with pytest.raises(error, match=message):
        tlu.load_model("/no/such/folder", **options)


@pytest.mark.filterwarnings("error:the calibration text has")
@pytest.mark.parametrize(
    ("texts", "message"),
    [(["notes.txt"], "too few.*not a file's name"), (TEXTS * 400, r"slow, and need \d.* MB")],
    ids=["a file's name", "a whole data set"],
)
def test_far_too_little_or_too_much_text_is_warned_of_before_the_work(folder, texts, message, monkeypatch):
    tlu.load_model(folder, quantize="int4", calibration=TEXTS)
    monkeypatch.delattr(calibration, "Passage")
    with pytest.raises(UserWarning, match=message):
        tlu.load_model(folder, quantize="int4", calibration=texts)


def test_weights_that_cannot_be_calibrated_are_named(saved, own_folder):
    with pytest.raises(tlu.UnsupportedError, match="needs float weights, and these are int4"):
        tlu.load_model(saved, quantize="int4", calibration="auto")
    path, name = own_folder / "model.safetensors", "model.layers.1.mlp.up_proj"
    weight = load_file(path)[f"{name}.weight"].index_fill(1, torch.tensor([3]), torch.nan)
    edit_safetensors(path, {f"{name}.weight": weight})
    for texts in ("auto", TEXTS):
        with pytest.raises(tlu.UnsupportedError, match=f"{name} cannot be quantised"):
            tlu.load_model(own_folder, quantize="int4", calibration=texts)
