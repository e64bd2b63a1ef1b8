import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

import torch_lm_utils as tlu
from support.stored import assert_same, awkward_tensors, linux_only
from torch_lm_utils import external

BASE = {"common": torch.arange(100.0), "own": torch.ones(50)}
TUNED = BASE | {"own": torch.zeros(50)}

every_mode = pytest.mark.parametrize("mode", ["embedded", "separate", "combined"])


def weight_files(folder):
    return sorted(
        path.name for path in folder.rglob("*") if "weight_" in path.name or "safetensors" in path.name
    )


@every_mode
def test_one_changed_bit_is_found_and_is_not_passed_on(tmp_path, mode):
    path = tmp_path / "m.json"
    external.save(BASE, path, mode=mode)
    assert external.verify(path) == 2
    entry = json.loads(path.read_text())["tensors"]["own"]
    data = bytearray((tmp_path / entry["location"]).read_bytes())
    data[entry["offset"] + entry["length"] - 1] ^= 1
    (tmp_path / entry["location"]).write_bytes(data)
    with pytest.raises(tlu.FormatError, match=r"1 of 2 .*'own'"):
        external.verify(path)
    for copy in (external.inline, external.move):
        with pytest.raises(tlu.FormatError, match="'own'"):
            copy(path, tmp_path / "out")
    assert path.exists() and not (tmp_path / "out").exists()


@every_mode
def test_a_move_keeps_the_mode_and_leaves_no_weight_behind(tmp_path, mode):
    external.save(awkward_tensors(), tmp_path / "old/m.json", mode=mode)
    before = weight_files(tmp_path / "old")
    external.move(tmp_path / "old/m.json", tmp_path / "new/m.json")
    assert_same(external.load(tmp_path / "new/m.json"), awkward_tensors())
    assert weight_files(tmp_path / "new") == before
    assert weight_files(tmp_path / "old") == [] and not (tmp_path / "old/m.json").exists()


@linux_only
def test_a_move_crosses_file_systems(tmp_path):
    with TemporaryDirectory(dir="/dev/shm") as other:
        if Path(other).stat().st_dev == tmp_path.stat().st_dev:
            pytest.skip("needs two file systems")
        external.save(BASE, tmp_path / "m.json")
        external.move(tmp_path / "m.json", Path(other, "m.json"))
        assert_same(external.load(Path(other, "m.json")), BASE)
    assert weight_files(tmp_path) == []


@pytest.mark.parametrize("mode", ["separate", "combined"])
def test_a_weight_goes_only_with_the_last_model_that_was_saved_with_it(tmp_path, mode):
    store = tmp_path / "store"
    external.save(BASE, tmp_path / "base/m.json", mode=mode, weight_dir=store)
    external.save(TUNED, tmp_path / "tuned/m.json", mode=mode, weight_dir=store)
    external.move(tmp_path / "base/m.json", tmp_path / "new/base.json", weight_dir=store)
    assert_same(external.load(tmp_path / "tuned/m.json", weight_dir=store), TUNED)
    external.move(tmp_path / "tuned/m.json", tmp_path / "new/tuned.json", weight_dir=store)
    assert weight_files(store) == []
    assert_same(external.load(tmp_path / "new/base.json"), BASE)
    assert_same(external.load(tmp_path / "new/tuned.json"), TUNED)


@every_mode
@pytest.mark.parametrize("name", ["m.json", "renamed.json"])
def test_a_move_within_a_folder_loses_nothing(tmp_path, mode, name):
    external.save(BASE, tmp_path / "m.json", mode=mode)
    external.move(tmp_path / "m.json", tmp_path / name)
    assert_same(external.load(tmp_path / name), BASE)
    assert [path.name for path in tmp_path.glob("*.json")] == [name]


def test_the_weights_can_move_while_the_manifest_stays(tmp_path):
    path = tmp_path / "model/m.json"
    external.save(BASE, path)
    external.move(path, path, new_weight_dir=tmp_path / "store")
    assert_same(external.load(path, weight_dir=tmp_path / "store"), BASE)
    assert weight_files(path.parent) == []


@pytest.mark.parametrize("history", ["index deleted", "manifest renamed", "manifest copied"])
def test_a_model_that_the_index_lost_sight_of_keeps_its_weights(tmp_path, history):
    kept, moved = tmp_path / "kept.json", tmp_path / "moved.json"
    external.save(BASE, moved if history == "manifest renamed" else kept)
    if history == "index deleted":
        (tmp_path / "weight/meta.json").unlink()
        external.save(TUNED, moved)
    elif history == "manifest renamed":
        moved.rename(kept)
        external.save(TUNED, moved)
    else:
        shutil.copy(kept, moved)
    external.move(moved, tmp_path / "new/m.json")
    assert_same(external.load(kept), BASE)


def test_neither_move_nor_inline_overwrites_a_model(tmp_path):
    external.save(BASE, tmp_path / "base.json")
    external.save(TUNED, tmp_path / "tuned.json")
    with pytest.raises(FileExistsError, match=r"tuned\.json"):
        external.move(tmp_path / "base.json", tmp_path / "tuned.json")
    with pytest.raises(ValueError, match="being read"):
        external.inline(tmp_path / "base.json", tmp_path / "base.json")
    assert_same(external.load(tmp_path / "base.json"), BASE)
    assert_same(external.load(tmp_path / "tuned.json"), TUNED)
