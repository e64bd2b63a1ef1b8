import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import torch_lm_utils as tlu
from support.stored import assert_same, awkward_tensors, bits, count_refusals, damaged_json
from torch_lm_utils import external

FIXTURE = Path(__file__).parents[1] / "fixtures/external_weights_v1"
BASE = {"a": torch.arange(1000.0), "b": torch.arange(500.0) + 0.5}

every_mode = pytest.mark.parametrize("mode", ["embedded", "separate", "combined"])
shared_modes = pytest.mark.parametrize("mode", ["separate", "combined"])


def entries(manifest):
    return json.loads(manifest.read_text())["tensors"]


def weight_files(folder):
    return [path for path in folder.iterdir() if "weight_" in path.name]


@every_mode
def test_everything_round_trips_bit_for_bit(tmp_path, mode):
    manifest, tensors = tmp_path / "model.weights.json", awkward_tensors()
    external.save(tensors, manifest, mode=mode)
    assert_same(external.load(manifest), tensors)
    assert_same(tlu.open_tensors(tmp_path), tensors)
    for name, entry in entries(manifest).items():
        stored = (tmp_path / entry["location"]).read_bytes()[entry["offset"] :][: entry["length"]]
        assert stored == bits(tensors[name])[2]
        assert entry["sha256"] == hashlib.sha256(stored).hexdigest()
    external.inline(manifest, tmp_path / "inlined.safetensors")
    assert_same(load_file(tmp_path / "inlined.safetensors"), tensors)


@every_mode
def test_the_manifest_does_not_depend_on_the_order_given(tmp_path, mode):
    tensors = awkward_tensors()
    external.save(tensors, tmp_path / "one/m.json", mode=mode)
    external.save(dict(reversed(tensors.items())), tmp_path / "two/m.json", mode=mode)
    assert (tmp_path / "one/m.json").read_bytes() == (tmp_path / "two/m.json").read_bytes()


@every_mode
def test_a_write_reaches_tied_tensors_and_not_equal_ones(tmp_path, mode):
    ones = torch.ones(4)
    external.save(
        {"a": ones.clone(), "embed": ones, "head": ones, "z": ones.clone()}, tmp_path / "m", mode=mode
    )
    loaded = external.load(tmp_path / "m")
    loaded["head"].add_(1)
    assert_same(loaded, {"a": ones, "embed": ones + 1, "head": ones + 1, "z": ones})


def test_a_module_is_saved_as_its_state_dict(tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    external.save(module, tmp_path / "m.json")
    assert_same(external.load(tmp_path / "m.json"), module.state_dict())


def test_embedded_writes_a_complete_safetensors_file(tmp_path):
    external.save(BASE, tmp_path / "m.json", mode="embedded")
    external.save(awkward_tensors(), tmp_path / "m.json", mode="embedded")
    external.prune(tmp_path)
    (file,) = tmp_path.glob("*.safetensors")
    assert_same(load_file(file), awkward_tensors())


def test_combined_is_one_file_with_aligned_weights(tmp_path):
    external.save(awkward_tensors(), tmp_path / "m.json", mode="combined")
    assert len(weight_files(tmp_path / "weight")) == 1
    assert {entry["offset"] % 512 for entry in entries(tmp_path / "m.json").values()} == {0}


@shared_modes
@pytest.mark.parametrize("first_mode", ["separate", "combined"])
def test_equal_bytes_are_stored_once(tmp_path, first_mode, mode):
    store = tmp_path / "store"
    tuned = {"a": BASE["a"].reshape(10, 100), "b": BASE["b"] + 1, "c": BASE["b"] + 1}
    external.save(BASE, tmp_path / "base/m.json", mode=first_mode, weight_dir=store)
    report = external.save(tuned, tmp_path / "tuned/m.json", mode=mode, weight_dir=store)
    assert (report.written, report.reused) == (("b",), ("a", "c"))
    assert (report.written_bytes, report.reused_bytes) == (2000, 6000)
    assert "2.0 kB" in str(report)
    assert sum(file.stat().st_size for file in weight_files(store)) <= 4096 + 2 * 2048
    assert_same(external.load(tmp_path / "base/m.json", weight_dir=store), BASE)
    assert_same(external.load(tmp_path / "tuned/m.json", weight_dir=store), tuned)


@shared_modes
@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda file: os.truncate(file, 9),
        lambda file: file.write_bytes(bytes(file.stat().st_size)),
    ],
    ids=["gone", "short", "changed"],
)
def test_a_listed_weight_that_is_damaged_is_written_again(tmp_path, mode, damage):
    external.save(BASE, tmp_path / "m.json", mode=mode)
    damage(tmp_path / entries(tmp_path / "m.json")["a"]["location"])
    assert "a" in external.save(BASE, tmp_path / "m.json", mode=mode).written
    assert_same(external.load(tmp_path / "m.json"), BASE)


def test_wrong_arguments_write_nothing(tmp_path):
    with pytest.raises(ValueError, match="mode must be one of"):
        external.save(BASE, tmp_path / "m.json", mode="seperate")
    with pytest.raises(TypeError, match="'step' with a int"):
        external.save({**BASE, "step": 3}, tmp_path / "m.json")
    with pytest.raises(IsADirectoryError, match=r"model\.weights\.json"):
        external.save(BASE, tmp_path)
    with pytest.raises(ValueError, match="index"):
        external.save(BASE, tmp_path / "meta.json", weight_dir=tmp_path)
    assert not list(tmp_path.iterdir())


def test_version_1_loads_and_its_weights_are_reused(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    table = torch.arange(6.0).reshape(2, 3)
    tensors = {"embed": table, "head": table, "norm": torch.ones(3, dtype=torch.bfloat16)}
    assert_same(external.load(folder), tensors)
    assert external.save(tensors, folder / "again.json").written == ()


def test_a_newer_index_is_left_alone(tmp_path):
    (tmp_path / "meta.json").write_text('{"version": 2}')
    with pytest.raises(tlu.FormatError, match=r"version 2.*upgrade"):
        external.save(BASE, tmp_path / "m.json", weight_dir=tmp_path)
    assert (tmp_path / "meta.json").read_text() == '{"version": 2}'


def test_a_mutated_index_never_spoils_a_save(tmp_path):
    tensors, index = {"a": BASE["a"]}, tmp_path / "weight/meta.json"
    external.save(tensors, tmp_path / "m.json")

    def save_and_compare():
        external.save(tensors, tmp_path / "m.json")
        assert_same(external.load(tmp_path / "m.json"), tensors)

    contents = list(damaged_json(json.loads(index.read_text())))
    assert 0 < count_refusals(index, contents, save_and_compare) < len(contents)


@pytest.mark.parametrize(
    ("name", "error"), [("model.safetensors", ValueError), ("config.json", FileExistsError)]
)
def test_a_manifest_does_not_replace_a_checkpoints_own_files(name, error, tmp_path):
    (tmp_path / name).write_text('{"model_type": "llama"}')
    with pytest.raises(error, match=name):
        external.save({"a": torch.ones(2)}, tmp_path / name)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: '{"model_type": "llama"}'}


def test_a_new_folders_name_is_not_taken_for_a_manifests(tmp_path):
    with pytest.raises(IsADirectoryError, match=r"model\.weights\.json"):
        external.save({"a": torch.ones(2)}, f"{tmp_path}/new/")
    assert not list(tmp_path.iterdir())


@every_mode
def test_a_quantised_checkpoint_keeps_the_metadata_that_it_needs(tmp_path, mode):
    source = FIXTURE.with_name("quantized_v2")
    for name in ("old", "new", "inlined", "copied"):
        (tmp_path / name).mkdir()
        shutil.copy(source / "config.json", tmp_path / name)
    external.save(tlu.open_tensors(source), tmp_path / "old/m.json", mode=mode)
    external.move(tmp_path / "old/m.json", tmp_path / "new/model.weights.json")
    external.inline(tmp_path / "new", tmp_path / "inlined/model.safetensors")
    tlu.save_tensors(external.load(tmp_path / "new"), tmp_path / "copied/model.safetensors")
    expected = tlu.load_model(source).session().feed([1, 16, 5])
    for name in ("new", "inlined", "copied"):
        assert tlu.load_model(tmp_path / name).session().feed([1, 16, 5]).equal(expected)


def test_version_2_loads_with_its_metadata():
    tensors = external.load(FIXTURE.with_name("external_weights_v2"))
    assert_same(tensors, {"norm": torch.ones(3)})
    assert tensors.metadata == {"format": "mlx"}
