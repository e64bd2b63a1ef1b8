"""Windows will not replace or delete a file that is mapped, and has drives. See `make test-windows`."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

import torch_lm_utils as tlu
from support.tiny import reference_logits, save_tiny, tiny_model
from torch_lm_utils import external
from torch_lm_utils.storage.system import host

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_save_over_a_model_in_use_is_refused_by_name_until_it_is_let_go(tmp_path):
    first, second = (tlu.load_model(save_tiny(tiny_model(seed=i), tmp_path / str(i))) for i in (0, 1))
    folder = tmp_path / "modèle 模型"
    first.save(folder)
    in_use, before = tlu.load_model(folder), contents(tmp_path)
    with pytest.raises(PermissionError, match=r"model\.safetensors is in use"):
        second.save(folder)
    assert contents(tmp_path) == before
    assert torch.equal(in_use.session().feed([1, 2]), first.session().feed([1, 2]))
    del in_use
    second.save(folder)
    assert torch.equal(tlu.load_model(folder).session().feed([1, 2]), second.session().feed([1, 2]))


def test_a_file_that_is_mapped_or_read_only_stays(tmp_path):
    path = tmp_path / "a.safetensors"
    tlu.save_tensors({"x": torch.ones(3)}, path)
    tensor = tlu.open_tensors(path)["x"]
    with pytest.raises(PermissionError, match=r"a\.safetensors is in use"):
        tlu.save_tensors({"x": tensor + 1}, path, overwrite=True)
    del tensor
    path.chmod(0o444)
    with pytest.raises(PermissionError, match=r"a\.safetensors is read-only"):
        tlu.save_tensors({"x": torch.zeros(3)}, path, overwrite=True)
    assert tlu.open_tensors(path)["x"].tolist() == [1, 1, 1]
    assert list(tmp_path.iterdir()) == [path]


def test_a_missing_drive_and_a_forbidden_name_are_refused_before_the_work(tmp_path, monkeypatch):
    model = tlu.load_model(save_tiny(tiny_model(), tmp_path))
    monkeypatch.setattr(host, "flush", pytest.fail)
    for save in (model.save, lambda path: tlu.save_tensors({}, path)):
        with pytest.raises(FileNotFoundError, match="drive that is not there"):
            save(r"Q:\saved")
        with pytest.raises(OSError, match="WinError 123"):
            save(tmp_path / "a?b")


def test_a_kill_before_any_move_leaves_no_mixture_and_loses_nothing(tmp_path, monkeypatch):
    """Each copy of the folder is as a kill would leave it, which deletes the lock."""
    references = [tiny_model(seed=i, rms_norm_eps=0.001 + i) for i in (0, 1)]
    first, second = (tlu.load_model(save_tiny(each, tmp_path / str(i))) for i, each in enumerate(references))
    expected = [reference_logits(each, [1, 2])[-1] for each in references]
    folder, copies, replace = tmp_path / "folder", [], host.replace

    def copy_and_replace(source, target):
        copy = tmp_path / f"copy {len(copies)}"
        copies.append(shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("lock")))
        replace(source, target)

    def variant(copy):
        logits = tlu.load_model(copy).session(cache_dtype=torch.float32).feed([1, 2])
        return [logits.allclose(each, atol=1e-3) for each in expected].index(True)

    first.save(folder)
    with monkeypatch.context() as patch:
        patch.setattr(host, "replace", copy_and_replace)
        second.save(folder)
    for copy in copies:
        if (copy / "model.safetensors").exists():
            variant(copy)
        tlu.save_tensors({}, copy / "unrelated")
        assert not list(copy.glob(".staging-*"))
    settled = list(map(variant, copies))
    assert settled == sorted(settled) and settled.count(0) > 2 and settled.count(1) > 2


def test_a_pickle_that_torch_has_mapped_is_refused_by_name(tmp_path):
    path = tmp_path / "a.bin"
    torch.save({"x": torch.ones(3)}, path)
    tensor = tlu.open_tensors(path)["x"]
    with pytest.raises(PermissionError, match=r"a\.bin is in use"):
        tlu.save_tensors({"x": tensor + 1}, path, overwrite=True)
    assert tlu.open_tensors(path)["x"].tolist() == [1, 1, 1]


def test_prune_deletes_nothing_while_a_weight_is_mapped(tmp_path):
    external.save({"x": torch.ones(3), "y": torch.zeros(3)}, tmp_path / "model.json")
    tensor = external.load(tmp_path / "model.json")["x"]
    (tmp_path / "model.json").unlink()
    with pytest.raises(PermissionError, match=r"weight_\w+ is in use"):
        external.prune(tmp_path / "weight")
    del tensor
    assert external.prune(tmp_path / "weight") == 24


def test_a_file_cannot_name_weights_outside_its_folder_in_windows_spelling(tmp_path, monkeypatch):
    tlu.save_tensors({"x": torch.ones(3)}, tmp_path / "outside.safetensors")
    manifest = external.save({"x": torch.ones(3)}, tmp_path / "inner" / "model.weights.json").manifest
    index = tmp_path / "inner" / "model.safetensors.index.json"
    for shard in (r"..\outside.safetensors", str(tmp_path / "outside.safetensors")):
        index.write_text(json.dumps({"weight_map": {"x": shard}}))
        with pytest.raises(tlu.FormatError, match="outside its folder"):
            tlu.open_tensors(index)

    visited, realpath = [], os.path.realpath
    monkeypatch.setattr("os.path.realpath", lambda path, **_: visited.append(str(path)) or realpath(path))
    monkeypatch.setattr("os.path.isfile", lambda path: visited.append(str(path)) or Path(path).is_file())
    manifest.write_text(manifest.read_text().replace('"weight/', '"Q:/'))
    index.unlink()
    for load, source in ((external.load, manifest), (tlu.open_tensors, manifest.parent)):
        with pytest.raises(tlu.FormatError, match="outside the manifest's folder"):
            load(source)
    assert not [path for path in visited if path.startswith("Q:")]
