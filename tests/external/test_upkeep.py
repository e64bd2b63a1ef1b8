import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from safetensors.torch import save_file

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


def prune(folder):
    """Embedded weights lie in the manifests' own folder, and the others below it."""
    return sum(external.prune(place) for place in (folder, folder / "weight") if place.is_dir())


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
def test_a_move_keeps_the_mode_and_leaves_nothing_that_prune_does_not_free(tmp_path, mode):
    external.save(awkward_tensors(), tmp_path / "old/m.json", mode=mode)
    before = weight_files(tmp_path / "old")
    external.move(tmp_path / "old/m.json", tmp_path / "new/m.json")
    assert_same(external.load(tmp_path / "new/m.json"), awkward_tensors())
    assert weight_files(tmp_path / "new") == before
    prune(tmp_path / "old")
    assert weight_files(tmp_path / "old") == [] and not (tmp_path / "old/m.json").exists()


@linux_only
def test_a_move_crosses_file_systems(tmp_path):
    with TemporaryDirectory(dir="/dev/shm") as other:
        if Path(other).stat().st_dev == tmp_path.stat().st_dev:
            pytest.skip("needs two file systems")
        external.save(BASE, tmp_path / "m.json")
        external.move(tmp_path / "m.json", Path(other, "m.json"))
        assert_same(external.load(Path(other, "m.json")), BASE)
    assert prune(tmp_path) == 600 and weight_files(tmp_path) == []


@pytest.mark.parametrize("mode", ["separate", "combined"])
def test_a_weight_goes_only_with_the_last_model_that_was_saved_with_it(tmp_path, mode):
    store = tmp_path / "store"
    external.save(BASE, tmp_path / "base/m.json", mode=mode, weight_dir=store)
    external.save(TUNED, tmp_path / "tuned/m.json", mode=mode, weight_dir=store)
    external.move(tmp_path / "base/m.json", tmp_path / "new/base.json", weight_dir=store)
    external.prune(store)
    assert_same(external.load(tmp_path / "tuned/m.json", weight_dir=store), TUNED)
    external.move(tmp_path / "tuned/m.json", tmp_path / "new/tuned.json", weight_dir=store)
    external.prune(store)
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
    assert len(weight_files(tmp_path / "store")) == 2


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
    prune(tmp_path)
    assert_same(external.load(kept), BASE)


@every_mode
@pytest.mark.parametrize("action", ["move", "save"])
def test_a_copy_of_a_manifest_keeps_its_weights_wherever_it_is(tmp_path, mode, action):
    path = tmp_path / "model/m.json"
    external.save(BASE, path, mode=mode)
    backup = path.read_bytes()
    if action == "move":
        external.move(path, tmp_path / "archive/m.json")
    else:
        external.save(TUNED, path, mode=mode)
    path.write_bytes(backup)
    assert_same(external.load(path), BASE)


@every_mode
def test_prune_frees_what_later_saves_left_unused_and_nothing_else(tmp_path, mode):
    store = tmp_path if mode == "embedded" else tmp_path / "weight"
    for step in range(5):
        external.save({"w": torch.full([128], step)}, tmp_path / "latest.json", mode=mode)
        if step == 1:
            shutil.copy(tmp_path / "latest.json", tmp_path / "best.bak")
    mine = store / "mine.0123456789abcdef.safetensors"
    save_file(BASE, mine)
    size = (
        next(path for path in store.iterdir() if path != mine and path.name in weight_files(store))
        .stat()
        .st_size
    )
    assert external.prune(store) == 3 * size
    assert external.prune(store) == 0 and mine.exists()
    assert [external.load(tmp_path / name)["w"][0] for name in ("best.bak", "latest.json")] == [1, 4]
    assert external.save({"w": torch.full([128], 0)}, tmp_path / "latest.json", mode=mode).written == ("w",)


@pytest.mark.parametrize(
    "user", ["program", "newer manifest", "damaged manifest", "copy beside a recorded one"]
)
def test_prune_spares_the_weights_of(tmp_path, user):
    store, path = tmp_path / "store/weight", tmp_path / "models/m.json"
    external.save(TUNED, path.with_name("other.json"), weight_dir=store)
    if user == "program":
        program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))
        external.externalize(program, path.with_suffix(".pt2"), weight_dir=store)
    else:
        external.save(BASE, path, weight_dir=store)
    if user == "newer manifest":
        path.write_text(path.read_text().replace('"version": 2', '"version": 9'))
    elif user == "damaged manifest":
        path.write_text(path.read_text()[:-3])
    elif user != "program":
        path.rename(path.with_name("copy.json"))
    assert external.prune(store) == 0


def test_a_second_prune_still_sees_a_manifest_that_was_renamed(tmp_path):
    store, path = tmp_path / "store/weight", tmp_path / "models/m.json"
    external.save(BASE, path, weight_dir=store)
    renamed = path.rename(path.with_name("renamed.json"))
    assert [external.prune(store), external.prune(store)] == [0, 0]
    assert_same(external.load(renamed, weight_dir=store), BASE)


def test_prune_spares_the_weights_that_a_lost_index_knew(tmp_path):
    store = tmp_path / "store/weight"
    external.save(BASE, tmp_path / "far/m.json", weight_dir=store)
    (store / "meta.json").unlink()
    assert external.prune(store) == 0


def test_move_does_not_take_another_program_with_the_same_weights_for_its_own(tmp_path):
    layer = torch.nn.Linear(2, 2)
    for rows in (1, 3):
        external.externalize(torch.export.export(layer, (torch.ones(rows, 2),)), tmp_path / f"{rows}.pt2")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        external.move(tmp_path / "1.pt2", tmp_path / "3.pt2")
    assert external.internalize(tmp_path / "3.pt2").module()(torch.ones(3, 2)).equal(layer(torch.ones(3, 2)))


def test_neither_move_nor_inline_overwrites_a_model(tmp_path):
    external.save(BASE, tmp_path / "base.json")
    external.save(TUNED, tmp_path / "tuned.json")
    with pytest.raises(FileExistsError, match=r"tuned\.json"):
        external.move(tmp_path / "base.json", tmp_path / "tuned.json")
    with pytest.raises(ValueError, match="being read"):
        external.inline(tmp_path / "base.json", tmp_path / "base.json")
    assert_same(external.load(tmp_path / "base.json"), BASE)
    assert_same(external.load(tmp_path / "tuned.json"), TUNED)
