"""One small export for LiteRT-LM, in its stock engine."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.litert import assert_engine_follows, reference_text, run_engine, save_writer
from support.parity import assert_close, edit_json, reference_greedy
from support.tiny import reference_logits, save_tiny, tiny_model
from torch_lm_cli import main


@pytest.fixture(scope="module")
def phone(tmp_path_factory):
    """Qwen3.5's two kinds of layer, with LoRA inputs; and pairs of a sidecar and its oracle."""
    root = tmp_path_factory.mktemp("à b")
    oracle = save_writer(root / "model", "qwen3_5_text", num_hidden_layers=2, full_attention_interval=2)
    model, tunes = tlu.load_model(root / "model"), []
    model.export(root / "out", runtime="litert-lm", token_batches=[8], cache_length=128, lora_rank=4)
    for seed, settings in enumerate([{}, {"target_modules": ["v_proj", "down_proj"], "r": 16}]):
        adapted = peft_adapter(oracle, root / str(seed), seed=seed, **settings)
        tlu.load_adapter(root / str(seed)).save(root / f"{seed}.tflite", "litert", root / "out")
        tunes.append((root / f"{seed}.tflite", adapted))
    return SimpleNamespace(root=root, folder=root / "out", model=model, oracle=oracle, tunes=tunes)


def test_two_sidecars_and_none_equal_peft_and_transformers_in_one_engine(phone):
    tunes = [(None, phone.oracle), *phone.tunes, (None, phone.oracle)]
    assert_engine_follows(phone.folder, phone.model.tokenizer, tunes)


def test_a_conversation_goes_through_the_models_template(phone):
    tokenizer, messages = phone.model.tokenizer, [{"role": "system", "content": "Be brief."}]
    [turns] = run_engine(phone.folder, [{"chat": ["Hi", "And?"], "system": "Be brief.", "count": 3}])
    first = tokenizer.apply_chat_template([*messages, {"role": "user", "content": "Hi"}])
    appended = "\n<|im_start|>user\nAnd?<|im_end|>\n<|im_start|>assistant\n"
    second = first + reference_greedy(phone.oracle, first, 3) + tokenizer.encode(appended)[1:]
    assert turns == [
        [reference_text(phone.oracle, tokenizer, ids, 3), len(ids) + 3] for ids in (first, second)
    ]


def test_a_sidecar_is_read_back_as_the_adapter_that_it_was(phone):
    sidecar, oracle = phone.tunes[0]
    logits = phone.model.session(adapter=tlu.load_adapter(sidecar)).feed([5, 6, 7])
    assert_close(logits, reference_logits(oracle, [5, 6, 7])[-1], 5e-3)
    assert json.loads((phone.folder / "config.json").read_text())["lora_rank"] == 16


def test_check_runs_the_engine_against_the_original(phone, tmp_path, capsys):
    assert main(["check", str(phone.folder), "--adapter", str(phone.root / "0")]) == 0
    assert "Agrees with the original" in capsys.readouterr().out
    changed = shutil.copytree(phone.root / "model", tmp_path / "model")
    edit_json(changed / "config.json", rms_norm_eps=0.1)
    assert main(["check", str(phone.folder), "--original", str(changed)]) == 1


def test_a_sidecar_of_version_1_is_read():
    adapter = tlu.load_adapter(Path(__file__).parents[1] / "fixtures" / "sidecar_v1.tflite")
    assert list(adapter) == ["model.layers.0.mlp.up_proj"]
    update = adapter["model.layers.0.mlp.up_proj"]
    assert (update.scale * update.b @ update.a).tolist() == [[6, 12], [8, 16], [10, 20]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"r": 17}, "rank 17.*at most 16"),
        ({"use_dora": True}, "DoRA"),
        ({"target_modules": r"lm_head|.*up_proj"}, "lm_head"),
    ],
)
def test_an_adapter_that_the_export_cannot_take_gets_no_sidecar(phone, tmp_path, settings, message):
    peft_adapter(phone.oracle, tmp_path, **settings)
    with pytest.raises(tlu.AdapterError, match=message):
        tlu.load_adapter(tmp_path).save(tmp_path / "a.tflite", "litert", phone.folder)
    assert not (tmp_path / "a.tflite").exists()


def test_load_model_says_how_to_run_it(phone):
    for source in (phone.folder, phone.folder / "model.litertlm"):
        with pytest.raises(tlu.UnsupportedError, match=r"litert_lm\.Engine"):
            tlu.load_model(source)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"chunks": 2}, "one graph"), ({"lora_rank": 33}, "up to rank 32"), ({"quantize": "int6"}, "no int6")],
)
def test_what_litert_lm_cannot_do_is_refused(phone, tmp_path, options, message):
    with pytest.raises(tlu.UnsupportedError, match=message):
        phone.model.export(tmp_path / "out", runtime="litert-lm", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("family", "message"), [("llama", "no tokenizer"), ("granitemoe", "experts")])
def test_a_model_that_it_cannot_run_is_refused(tmp_path, family, message):
    model = tlu.load_model(save_tiny(tiny_model(family, num_hidden_layers=1), tmp_path))
    with pytest.raises(tlu.UnsupportedError, match=message):
        model.export(tmp_path / "out", runtime="litert-lm")


@pytest.mark.parametrize("package", ["litert_lm_builder", "ai_edge_litert.schema_py_generated"])
def test_a_missing_package_gives_the_install_command(phone, tmp_path, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(tlu.UnsupportedError, match=r'pip install "\.\[litert\]"'):
        phone.model.export(tmp_path / "out", runtime="litert-lm")
