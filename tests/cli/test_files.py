import json
import re
import shutil

import pytest
import safetensors.torch
import torch

import torch_lm_utils as tlu
from support import adapters
from support.parity import edit_json
from support.tiny import reference_logits

IDS = list(range(5, 40))


def logits(model, adapter=None):
    return model.session(adapter=adapter, cache_dtype=torch.float32).feed(IDS, all_logits=True)


@pytest.mark.parametrize("name", ["", "model.safetensors", "config.json"])
def test_inspect_shows_a_model_and_all_its_tensors(run, saved, name):
    out, _ = run("inspect", saved.model / name)
    assert re.search(r"family: +llama", out)
    for tensor, value in safetensors.torch.load_file(saved.model / "model.safetensors").items():
        assert re.search(rf"{tensor} +float32 +{re.escape(str(list(value.shape)))}", out)


def test_inspect_filters_tensors_and_modules(run, saved):
    out, _ = run("inspect", saved.model, "--include", "q_proj.weight")
    assert re.search(r"tensors: +4\n", out)
    out, _ = run("inspect", saved.adapter, "--exclude", "mlp")
    assert re.search(r"filtered out: +12 ", out)


def test_inspect_lists_the_tensors_of_a_model_that_cannot_be_loaded(run, saved, tmp_path):
    shutil.copy(saved.model / "model.safetensors", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    out, _ = run("inspect", tmp_path)
    assert re.search("cannot be loaded: .*mamba", out)
    assert "model.norm.weight" in out


@pytest.mark.parametrize(
    ("name", "save", "expected"),
    [
        ("peft", lambda adapted, path: adapted.save_pretrained(path), "format: +peft"),
        ("mlx", adapters.save_mlx, "format: +mlx"),
        ("a.gguf", adapters.save_gguf, "format: +gguf"),
        ("a.pt", adapters.save_torchtune, "scales: +unknown"),
    ],
)
def test_inspect_tells_an_adapter_of_any_format(run, saved, tmp_path, name, save, expected):
    save(saved.adapted, tmp_path / name)
    out, _ = run("inspect", tmp_path / name)
    assert re.search(expected, out)
    assert re.search(rf"ranks: +{saved.adapted.peft_config['default'].r}\n", out)


def test_inspect_shows_an_adapter_that_lacks_its_scale(run, saved, tmp_path):
    file = shutil.copy(saved.adapter / "adapter_model.safetensors", tmp_path / "loose.safetensors")
    assert re.search("scales: +unknown", run("inspect", file).out)
    assert re.search("scales: +1.25", run("inspect", file, "--lora-scaling", 1.25).out)


def test_inspect_tells_a_litert_model_from_an_adapter(run, saved, tmp_path):
    adapted = adapters.peft_adapter(saved.base, tmp_path / "peft", target_modules=["q_proj", "v_proj"])
    inputs = adapters.litert_tensors(adapted, "mediapipe")
    adapters.save_tflite(inputs, tmp_path / "adapter.tflite")
    assert re.search(r"format: +litert\n +modules: +8 ", run("inspect", tmp_path / "adapter.tflite").out)
    adapters.save_tflite(inputs, tmp_path / "model.tflite", signature=True)
    assert f"{len(inputs)} LoRA inputs" in run("inspect", tmp_path / "model.tflite").out


def test_convert_there_and_back_keeps_pefts_logits(run, saved, tmp_path):
    run("convert", saved.adapter, tmp_path / "a.gguf", "--config", saved.model)
    assert (tmp_path / "a.gguf").read_bytes().startswith(b"GGUF")
    run("convert", tmp_path / "a.gguf", tmp_path / "back", "--config", saved.model)
    found = logits(tlu.load_model(saved.model), tlu.load_adapter(tmp_path / "back"))
    torch.testing.assert_close(found, reference_logits(saved.adapted, IDS), atol=1e-3, rtol=0)


def test_merge_and_then_extract_give_pefts_logits(run, saved, tmp_path):
    expected = reference_logits(saved.adapted, IDS)
    assert "needs an --adapter" in run("merge", saved.model, tmp_path / "merged", status=2).err
    assert "as float32" in run("merge", saved.model, tmp_path / "merged", "--adapter", saved.adapter).out
    torch.testing.assert_close(logits(tlu.load_model(tmp_path / "merged")), expected, atol=1e-3, rtol=0)

    command = ("extract", tmp_path / "merged", saved.model, tmp_path / "back", "--rank", 4)
    assert re.search(r"layers\.3\.mlp\.up_proj .* 100\.0%", run(*command).out)
    adapted = logits(tlu.load_model(saved.model), tlu.load_adapter(tmp_path / "back"))
    torch.testing.assert_close(adapted, expected, atol=1e-3, rtol=0)
    config = json.loads((tmp_path / "back/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["task_type"]) == (str(saved.model), "CAUSAL_LM")
    assert "--force" in run(*command, status=2).err
    assert "Wrote 7 modules" in run(*command, "--layers", "2", "--force").out


def test_convert_lowers_the_rank(run, saved, tmp_path):
    assert re.search(r"rank 1 keeps \d\d\.\d%", run("convert", saved.adapter, tmp_path, "--rank", 1).out)
    smaller = tlu.load_adapter(tmp_path)
    for path, (a, b, scale) in adapters.factors(saved.adapted).items():
        u, values, vh = torch.linalg.svd(scale * b @ a)
        torch.testing.assert_close(smaller[path].delta(), values[0] * u[:, :1] @ vh[:1])
    assert "at least 1" in run("convert", saved.adapter, tmp_path / "none", "--rank", 0, status=2).err


def test_convert_refuses_what_litert_cannot_hold_until_it_is_filtered(run, saved, tmp_path):
    command = ("convert", saved.adapter, tmp_path / "a.bin", "--format", "litert", "--config", saved.model)
    assert "mlp" in run(*command, status=2).err
    assert not (tmp_path / "a.bin").exists()
    run(*command, "--include", "self_attn")
    assert (tmp_path / "a.bin").read_bytes()[4:8] == b"TFL3"


@pytest.mark.parametrize("adapted", [False, True])
def test_quantize_writes_a_model_close_to_the_original(run, saved, tmp_path, adapted):
    run("quantize", saved.model, tmp_path / "small", *(["--adapter", saved.adapter] if adapted else []))
    expected = reference_logits(saved.adapted if adapted else saved.base, IDS)
    assert (logits(tlu.load_model(tmp_path / "small")) - expected).norm() < 0.1 * expected.norm()
    assert re.search(r"weights: +int8", run("inspect", tmp_path / "small").out)


def test_quantize_calibrates_on_a_file_and_otherwise_says_that_it_could(run, saved, tmp_path):
    text, arguments = (
        "Il était une fois.\n" * 30,
        ("quantize", saved.model, tmp_path / "small", "--quantize", "int4", "--force"),
    )
    assert "--calibration auto" in run(*arguments).err
    assert "no-such.txt" in run(*arguments, "--calibration", tmp_path / "no-such.txt", status=2).err
    (tmp_path / "text").write_text(text, encoding="utf-8-sig", newline="\r\n")
    out, err = run(*arguments, "--calibration", tmp_path / "text")
    assert "as calibrated int4" in out and not err
    expected = tlu.load_model(saved.model, quantize="int4", calibration=[text])
    assert logits(tlu.load_model(tmp_path / "small")).equal(logits(expected))

    run("weights", "save", tmp_path / "small", tmp_path / "store/small.json")
    assert logits(tlu.load_model(tmp_path / "store/small.json")).equal(logits(expected))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_calibration_file_in_another_encoding_is_named(run, saved, tmp_path, encoding):
    (tmp_path / "notes.txt").write_text("Il était une fois.", encoding=encoding)
    err = run(
        "quantize", saved.model, tmp_path / "small", "--calibration", tmp_path / "notes.txt", status=2
    ).err
    assert "notes.txt is not UTF-8" in err


def test_calibration_never_starts_for_a_wrong_folder_and_writes_nothing_if_interrupted(
    run, saved, tmp_path, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("torch_lm_utils.runtime.calibration.own_texts", interrupt)
    (tmp_path / "file").touch()
    for out in ("file", "file/small"):
        assert (
            "is a file" in run("quantize", saved.model, tmp_path / out, "--calibration", "auto", status=2).err
        )
    run("quantize", saved.model, tmp_path / "new/small", "--calibration", "auto", status=130)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
    (tmp_path / "adapter_config.json").touch()
    assert "--force" in run("quantize", saved.model, tmp_path, "--calibration", "auto", status=2).err


@pytest.mark.parametrize(
    ("command", "kind", "name"),
    [("quantize", "model", ""), ("quantize", "model", "model.safetensors"), ("convert", "adapter", "")],
)
def test_the_input_is_not_replaced_unasked(run, saved, tmp_path, command, kind, name):
    folder = shutil.copytree(getattr(saved, kind), tmp_path / kind)
    before = {file: file.read_bytes() for file in folder.iterdir()}
    assert "--force" in run(command, folder / name, folder, status=2).err
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


@pytest.mark.parametrize("mode", ["separate", "combined", "embedded"])
def test_weights_are_saved_moved_and_inlined_unchanged(run, saved, tmp_path, mode):
    old, new = tmp_path / "old/model.weights.json", tmp_path / "new/model.weights.json"
    expected = safetensors.torch.load_file(saved.model / "model.safetensors")
    assert f"{len(expected)} tensors" in run("weights", "save", saved.model, old, "--mode", mode).out
    run("weights", "move", old, new)
    assert not old.exists()
    assert logits(tlu.load_model(new)).equal(logits(tlu.load_model(saved.model)))
    assert "Freed 0" not in run("weights", "prune", old.parent / ("" if mode == "embedded" else "weight")).out
    assert f"{len(expected)} hashes match" in run("weights", "verify", new).out
    assert "model.norm.weight" in run("inspect", new).out
    run("weights", "inline", new, tmp_path / "whole.safetensors")
    found = safetensors.torch.load_file(tmp_path / "whole.safetensors")
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_verify_finds_a_changed_weight_in_another_folder(run, saved, tmp_path):
    manifest, shared = tmp_path / "model/a.json", ("--weight-dir", tmp_path / "shared")
    run("weights", "save", saved.model, manifest, *shared)
    assert "--weight-dir" in run("weights", "verify", manifest, status=2).err
    run("weights", "verify", manifest, *shared)
    file = next((tmp_path / "shared").glob("weight_*"))
    file.write_bytes(bytes(file.stat().st_size))
    assert "sha256" in run("weights", "verify", manifest, *shared, status=2).err


def test_saved_weights_run_as_a_model(run, saved, tmp_path):
    options = ("hello", "--temperature", 0, "--max-new-tokens", 5)
    for name in ("a.json", "b.json"):
        assert not run("weights", "save", saved.model, tmp_path / name).err
        assert run("generate", tmp_path / name, *options).out == run("generate", saved.model, *options).out


@pytest.mark.parametrize("action", ["save", "move"])
def test_a_manifest_is_never_put_beside_another_models_config(run, saved, tmp_path, action):
    other = shutil.copytree(saved.model, tmp_path / "other")
    edit_json(other / "config.json", rms_norm_eps=0.5)
    (other / "generation_config.json").unlink()
    run("weights", "save", other, tmp_path / "own/b.json")
    run("weights", "save", saved.model, tmp_path / "store/a.json")
    command = ("weights", action, other if action == "save" else tmp_path / "own/b.json")
    assert "a.json needs it" in run(*command, tmp_path / "store/b.json", "--force", status=2).err
    assert "--force" in run(*command, tmp_path / "store/a.json", status=2).err
    assert logits(tlu.load_model(tmp_path / "store/a.json")).equal(logits(tlu.load_model(saved.model)))
    run(*command, tmp_path / "store/a.json", "--force")
    assert logits(tlu.load_model(tmp_path / "store/a.json")).equal(logits(tlu.load_model(other)))
    assert not (tmp_path / "store/generation_config.json").exists()


def test_a_command_replaces_its_own_output_only_with_force(run, saved, tmp_path):
    run("weights", "save", saved.model, tmp_path / "store/m.json")
    for command in (
        ("quantize", saved.model, tmp_path / "small"),
        ("convert", saved.adapter, tmp_path / "peft"),
        ("convert", saved.adapter, tmp_path / "a.gguf", "--config", saved.model),
        ("weights", "save", saved.model, tmp_path / "store/again.json"),
        ("weights", "inline", tmp_path / "store/m.json", tmp_path / "whole.safetensors"),
    ):
        run(*command)
        assert "pass --force" in run(*command, status=2).err
        run(*command, "--force")


def test_verify_says_that_an_ordinary_checkpoint_has_no_manifest(run, saved):
    assert "has no model.weights.json" in run("weights", "verify", saved.model, status=2).err


def test_convert_changes_what_a_model_loads_as_only_by_force(run, saved, tmp_path):
    folder = shutil.copytree(saved.model, tmp_path / "model")
    assert "--force" in run("convert", saved.adapter, folder, status=2).err
    assert logits(tlu.load_model(folder)).equal(logits(tlu.load_model(saved.model)))
    run("convert", saved.adapter, folder, "--force")
    assert not logits(tlu.load_model(folder)).equal(logits(tlu.load_model(saved.model)))
