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
from torch_lm_utils.quant import calibration as rounding
from torch_lm_utils.quant import quantizer
from torch_lm_utils.quant.layout import INT4, INT5
from torch_lm_utils.runtime import calibration, exporting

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


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_each_narrower_width_is_smaller_and_runs_as_its_file_says(tied, tmp_path):
    reference = tiny_model("llama", tie_word_embeddings=tied, num_hidden_layers=1)
    source, expected = save_tiny(reference, tmp_path / "source"), reference_logits(reference, IDS)
    sizes, errors = [], []
    for bits, *wider in [(8, 8, 8, 8), (6, 8, 8, 6), (5, 6, 6, 5), (4, 5, 6, 5), (3, 4, 5, 3)]:
        kind, saved = f"int{bits}", tmp_path / str(bits)
        tlu.load_model(source, quantize=kind, calibration="auto").save(saved)
        tensors = load_file(saved / "model.safetensors")
        codes = {name.split(".")[-2]: part for name, part in tensors.items() if name.endswith(".codes")}
        assert [codes[name].shape[2] for name in ("embed_tokens", "v_proj", "down_proj")] == wider
        assert {codes[f"{name}_proj"].shape[2] for name in ("q", "k", "o", "gate", "up")} == {bits}
        stored = reference_logits(dequantized(reference, saved), IDS)
        assert_close(logits_of(tlu.load_model(saved, quantize=kind, backend="torch"), IDS), stored)
        assert mean_kl(logits_of(tlu.load_model(saved), IDS), stored) < 2e-3
        sizes.append(sum(part.nbytes for part in codes.values()))
        errors.append(mean_kl(stored, expected))
    assert sizes == sorted(sizes, reverse=True) and errors == sorted(errors)
    with pytest.raises(tlu.UnsupportedError, match=r"is already int3 \+ int"):
        tlu.load_model(saved, quantize="int4")  # Only its ends have 4 bits.


def test_the_head_is_rounded_to_suit_its_input_in_pieces_of_any_size(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    head, mixing = torch.randn(70, 75, generator=generator), torch.randn(9, 75, generator=generator)
    inputs, moments = torch.randn(2000, 9, generator=generator) @ mixing, rounding.Moments(75)
    moments.add(inputs)
    plain, whole, pieces = (quantizer.quantize({"head": (head, INT5)})["head"] for _ in range(3))
    rounding.quantize_unrotated("head", head, whole, moments)
    monkeypatch.setattr(rounding, "_ROWS_AT_ONCE", 32)
    rounding.quantize_unrotated("head", head, pieces, moments)
    errors = [float(((matrix.dequantize() - head) @ inputs.T).norm()) for matrix in (plain, whole, pieces)]
    assert errors[1] < 0.7 * errors[0] and errors[2] == pytest.approx(errors[1], rel=0.02)


def test_the_heads_scales_suit_the_largest_columns_of_its_input():
    generator = torch.Generator().manual_seed(0)
    head, inputs = torch.randn(256, 64, generator=generator), torch.randn(2000, 64, generator=generator)
    inputs[:, [3, 40]] *= 30  # No other column goes with these, so error feedback cannot help.
    moments = rounding.Moments(64)
    moments.add(inputs)
    plain, better = (quantizer.quantize({"head": (head, INT5)})["head"] for _ in range(2))
    rounding.quantize_unrotated("head", head, better, moments)
    errors = [((matrix.dequantize() - head) @ inputs.T).norm() for matrix in (plain, better)]
    assert errors[1] < 0.5 * errors[0]


def test_an_export_of_a_saved_model_has_its_wider_matrices_in_int8(saved):
    engine = tlu.load_model(saved)._engine
    exported = exporting._exportable(engine.weights, engine.assets, None, None, INT4)
    assert exported.formats() == ["int4", "int8"]
    for path, linear in engine.weights.linears.items():
        before, after = linear.weight.dequantize(), exported.linears[path].weight.dequantize()
        assert (after - before).norm() < 0.01 * before.norm()


@pytest.mark.parametrize("kind", ["int6", "int5"])
def test_an_int4_export_of_a_wider_model_is_int4(folder, kind):
    engine = tlu.load_model(folder, quantize=kind, calibration=TEXTS)._engine
    exported = exporting._exportable(engine.weights, engine.assets, "int4", None, INT4)
    for path, linear in engine.weights.linears.items():
        before, after = linear.weight.dequantize(), exported.linears[path].weight
        assert after.layout.bits == (4 if ".layers." in path else 8)
        assert (after.dequantize() - before).norm() < 0.15 * before.norm()


def test_some_of_its_own_text_begins_as_code(folder):
    model = tlu.load_model(folder)
    texts = [model.tokenizer.decode(ids) for ids in calibration.own_texts(model._engine, 24)]
    assert sum("import os" in text for text in texts) == 1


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


def test_small_mixers_beside_experts_get_more_bits(tmp_path):
    source = save_tiny(
        tiny_model("granitemoe", num_local_experts=16, num_hidden_layers=1), tmp_path / "source"
    )
    tlu.load_model(source, quantize="int4", calibration="auto").save(tmp_path / "saved")
    codes = {
        name: own
        for name, own in load_file(tmp_path / "saved/model.safetensors").items()
        if "proj.codes" in name
    }
    assert {("self_attn" in name, own.shape[2]) for name, own in codes.items()} == {(True, 6), (False, 4)}
    assert "int4 + int6" in repr(tlu.load_model(tmp_path / "saved", quantize="int4"))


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
        ({"quantize": "int4", "calibration": [__file__]}, ValueError, "names of files"),
    ],
)
def test_wrong_arguments_are_refused_before_anything_is_read(options, error, message):
    with pytest.raises(error, match=message):
        tlu.load_model("/no/such/folder", **options)


@pytest.mark.filterwarnings("error:the calibration text has")
@pytest.mark.parametrize(
    ("texts", "message"),
    [(["Some notes"], "too few.*text itself"), (TEXTS * 400, r"slow, and need \d.* MB")],
    ids=["a few words", "a whole data set"],
)
def test_far_too_little_or_too_much_text_is_warned_of_before_the_work(folder, texts, message, monkeypatch):
    tlu.load_model(folder, quantize="int4", calibration=TEXTS)
    monkeypatch.delattr(calibration, "Passage")
    with pytest.raises(UserWarning, match=message):
        tlu.load_model(folder, quantize="int4", calibration=texts)


def test_int3_is_refused_without_it(folder, llama, tmp_path):
    peft_adapter(llama, tmp_path)
    with pytest.raises(ValueError, match="int3 needs calibration"):
        tlu.load_model(folder, quantize="int3")
    with pytest.raises(ValueError, match="int3 needs calibration"):
        tlu.load_model(folder).merged(tlu.load_adapter(tmp_path), quantize="int3")


@pytest.mark.parametrize("runtime", ["onnx", "executorch"])
def test_an_export_refuses_a_width_that_its_runtime_lacks_before_any_work(
    folder, runtime, tmp_path, monkeypatch
):
    monkeypatch.delattr(calibration, "Passage")
    for kind in ("int3", "int5", "int6"):
        with pytest.raises(tlu.UnsupportedError, match=f"{runtime} has no {kind}"):
            tlu.load_model(folder).export(
                tmp_path / "out", runtime=runtime, quantize=kind, calibration="auto"
            )
    with pytest.raises(tlu.UnsupportedError, match=f"{runtime} has no int5"):
        tlu.load_model(folder, quantize="int5").export(tmp_path / "out", runtime=runtime)
    assert not (tmp_path / "out").exists()


def test_weights_that_cannot_be_calibrated_are_named(saved, own_folder):
    with pytest.raises(tlu.UnsupportedError, match="needs float weights, and these are int4"):
        tlu.load_model(saved, quantize="int4", calibration="auto")
    path, name = own_folder / "model.safetensors", "model.layers.1.mlp.up_proj"
    weight = load_file(path)[f"{name}.weight"].index_fill(1, torch.tensor([3]), torch.nan)
    edit_safetensors(path, {f"{name}.weight": weight})
    for texts in ("auto", TEXTS):
        with pytest.raises(tlu.UnsupportedError, match=f"{name} cannot be quantised"):
            tlu.load_model(own_folder, quantize="int4", calibration=texts)
