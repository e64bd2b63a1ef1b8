import re
import sys
from itertools import count

import pytest
import torch
import torch.nn.functional as F
import transformers

import torch_lm_utils as tlu
from support.adapters import peft_adapter, save_gguf
from support.tiny import FAMILIES, reference_logits, save_tiny, tiny_model
from support.tokenizers import add_tokenizer
from torch_lm_utils import diagnostics, native
from torch_lm_utils.diagnostics.limits import Limits


def test_info_shows_the_threads_in_use(run):
    assert re.search(r"threads: +3\n", run("info", "--threads", 3).out)


def test_bench_divides_the_work_by_the_time_and_the_limit(run, saved, monkeypatch):
    ticks = count()
    monkeypatch.setattr(diagnostics.speed, "perf_counter", lambda: next(ticks) * 1e-5)
    monkeypatch.setattr(diagnostics.speed, "measure_limits", lambda: Limits(1e11, 1e15, 1e15))
    out, _ = run("bench", saved.model, "--prompt-tokens", 2, "--new-tokens", 2)

    size = sum(layer.weight.nbytes for layer in saved.base.modules() if isinstance(layer, torch.nn.Linear))
    assert re.search(r"prefill 2 +200,000\.0 ", out)
    gigabytes, share = re.search(r"decode +100,000\.0 +([\d.]+) +[\d.]+ +(\d+)% \(memory\)", out).groups()
    assert float(gigabytes) == pytest.approx(size / 1e-5 / 1e9, rel=0.01)
    assert int(share) == pytest.approx(100 * size / 1e-5 / 1e11, abs=1)


def test_bench_fits_a_short_context_and_needs_no_native_kernels(run, saved, monkeypatch):
    monkeypatch.setattr(native, "module", None)
    out, _ = run("bench", saved.model, "--backend", "torch", "--adapter", saved.adapter, "--repeats", 1)
    assert "prefill 128" in out
    assert "not measured" in out


@pytest.mark.parametrize("family", FAMILIES)
def test_check_agrees_on_every_family(run, tmp_path, family):
    out, _ = run("check", save_tiny(tiny_model(family), tmp_path))
    assert re.search(r"float32 .* none\n", out)


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"vocab_size": 290}])
def test_check_gives_peft_the_adapters_own_folder(run, saved, tmp_path, settings):
    peft_adapter(saved.base, tmp_path, **settings)
    out, _ = run("check", saved.model, "--adapter", tmp_path)
    assert out.startswith("Agrees with transformers + PEFT")
    assert "converted" not in out


def test_check_says_when_peft_gets_a_converted_adapter(run, saved, tmp_path):
    save_gguf(saved.adapted, tmp_path / "a.gguf")
    assert "converted" in run("check", saved.model, "--adapter", tmp_path / "a.gguf").out
    assert "converted" in run("check", saved.model, "--adapter", saved.adapter, "--include", "mlp").out


def test_check_finds_the_layer_that_differs(run, saved, monkeypatch):
    changed = tiny_model(vocab_size=280)
    changed.model.layers[2].mlp.down_proj.weight.data *= 1.5
    ids = transformers.AutoTokenizer.from_pretrained(saved.model).encode(text := "the rain in Spain falls")
    ours, theirs = (reference_logits(model, ids).log_softmax(1) for model in (saved.base, changed))
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: changed)

    (found,) = diagnostics.check(saved.model, text=text).differences
    kl = F.kl_div(ours, theirs, log_target=True, reduction="batchmean").item()
    assert found.kl == pytest.approx(kl, rel=1e-3)
    assert found.top1 == pytest.approx((ours.argmax(1) == theirs.argmax(1)).float().mean().item())
    out = run("check", saved.model, status=1).out
    assert out.startswith("DIFFERS") and " 2 (by " in out
    # A limit that is meant for the quantised weights does not excuse the float ones.
    run("check", saved.model, "--quantize", "int8", "--max-kl", 100, status=1)


def test_check_holds_quantised_weights_to_their_own_limit(run, saved):
    out, _ = run("check", saved.model, "--quantize", "int8")
    assert re.search(r"float32 .* none\n +int8 .* 0 \(by", out)
    run("check", saved.model, "--quantize", "int8", "--max-kl", 1e-6, status=1)


def test_check_reports_the_int8_cache_and_judges_it_when_asked(run, saved, monkeypatch):
    kl = float(re.search(r"float32, int8 cache +(\S+)", run("check", saved.model).out)[1])
    assert 1e-6 < kl < 1e-3
    monkeypatch.setattr("torch_lm_utils.diagnostics.agreement._MAX_INT8_CACHE_KL", kl / 2)
    run("check", saved.model)
    out = run("check", saved.model, "--cache-dtype", "int8", status=1).out
    assert "loses precision in the chosen int8 cache" in out
    run("generate", saved.model, "a", "--max-new-tokens", 2, "--cache-dtype", "int8")


def test_check_takes_every_width_and_wants_calibration_for_int3(run, saved):
    for kind in ("int6", "int5"):
        assert f"within the limit for {kind}" in run("check", saved.model, "--quantize", kind).out
    assert "int3 needs calibration" in run("check", saved.model, "--quantize", "int3", status=2).err


def test_check_sends_a_quantised_folder_back_to_its_original(run, saved, tmp_path):
    tlu.load_model(saved.model, quantize="int4").save(tmp_path)
    assert "--quantize" in run("check", tmp_path, status=2).err
    tlu.load_model(saved.model, quantize="int3", calibration=["Some text to round by. " * 20]).save(tmp_path)
    assert "quantize='int3' and calibration=" in run("check", tmp_path, status=2).err


def test_check_runs_no_code_from_the_folder(run, tmp_path):
    marker, classes = tmp_path / "ran", {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    save_tiny(tiny_model(auto_map=classes), tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(marker)!r}, 'w').close()")
    run("check", tmp_path)
    assert not marker.exists()


def test_check_names_its_extra(run, saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert 'pip install ".[check]"' in run("check", saved.model, status=2).err


@pytest.mark.parametrize(("size", "fault"), [(5e3, "loses precision in"), (1e5, "overflows")])
def test_check_tells_when_the_default_cache_is_the_fault(run, tmp_path, size, fault):
    """A constant in a key's slowest channel shifts all scores nearly alike, and drowns the rest in float16.

    It comes from the embedding, since the default cache allows for a bias.
    """
    model = tiny_model(
        "qwen2", rope_theta=1e18, num_hidden_layers=1, use_sliding_window=False, vocab_size=280
    )
    embedding, layer = model.model.embed_tokens.weight.data, model.model.layers[0]
    embedding[:, 1:] = F.normalize(embedding[:, 1:]) * 53**0.5
    embedding[:, 0] = layer.input_layernorm.weight.data[0] = 1
    layer.self_attn.k_proj.weight.data[[9, 19, 29, 39], 0] = size
    out = run("check", add_tokenizer(save_tiny(model, tmp_path)), "--max-kl", 5e-4, status=1).out
    assert out.startswith("DIFFERS")
    assert f"{fault} the default float16 cache; run it with --cache-dtype float32" in out
    run("generate", tmp_path, "a", "--max-new-tokens", 2, "--cache-dtype", "float32")


def test_check_gives_peft_only_the_adapter_that_replaces_the_folders_own(run, saved, tmp_path):
    peft_adapter(saved.base, save_tiny(saved.base, tmp_path / "model"), seed=7)
    peft_adapter(saved.base, tmp_path / "other", target_modules=["q_proj"])
    assert run("check", tmp_path / "model", "--adapter", tmp_path / "other").out.startswith("Agrees")
