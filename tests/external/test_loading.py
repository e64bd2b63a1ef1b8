import json
import os
import shutil
import struct

import onnx
import pytest
import torch

import torch_lm_utils as tlu
from support.stored import (
    LFS_POINTER,
    assert_same,
    count_refusals,
    damaged_json,
    handles_under,
    linux_only,
    mapped_file,
)
from torch_lm_utils import external

PAIR = {"dtype": "F32", "shape": [2]}
VALUE_BINS = {"value_bins": [{"value_bin_id": "x", "value_bin_file": "c.bin"}]}


@pytest.fixture
def folder(tmp_path):
    """Three files in a model's folder and one outside it, each of the floats n, n + 1, n + 2."""
    (tmp_path / "model").mkdir()
    for name, n in {"model/a.bin": 10, "model/b.bin": 20, "model/c.bin": 30, "outside.bin": 40}.items():
        (tmp_path / name).write_bytes(struct.pack("<3f", n, n + 1, n + 2))
    return tmp_path / "model"


def manifest(folder, version=1, **fields):
    path = folder / "model.weights.json"
    path.write_text(json.dumps({"version": version, "tensors": {"w": PAIR | fields}}))
    return path


@pytest.mark.parametrize(
    ("fields", "values"),
    [
        ({"location": "a.bin", "file_path": "b.bin", "file_id": "x"}, [10, 11]),
        ({"location": "a.bin", "offset": 4, "length": 0}, [11, 12]),
        ({"location": "", "file_path": "b.bin", "file_id": "x"}, [20, 21]),
        ({"file_id": "x"}, [30, 31]),
    ],
)
def test_location_comes_before_file_path_before_file_id(folder, fields, values):
    (folder / "ids.json").write_text(json.dumps(VALUE_BINS), encoding="utf-8-sig")
    for file_ids in ({"x": "c.bin"}, VALUE_BINS, folder / "ids.json"):
        assert external.load(manifest(folder, **fields), file_ids=file_ids)["w"].tolist() == values


@pytest.mark.posix
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"location": "absent.bin"}, "missing"),
        ({"location": "pipe"}, "missing"),
        ({"location": "loop"}, "missing"),
        ({"location": "pointer"}, "Git LFS pointer"),
        ({"location": "a.bin", "offset": 5}, "too short"),
        ({"location": "a.bin", "offset": -4}, "offset -4"),
        ({"location": "a.bin", "length": 12}, "length 12"),
        ({"location": "a.bin", "dtype": "float"}, "dtype 'float'"),
        ({"location": "a.bin", "shape": [2**40, 2**40]}, "shape"),
        ({"file_id": "y"}, "unknown file_id 'y'"),
        ({}, "no location"),
    ],
)
def test_a_bad_reference_names_the_tensor(folder, fields, cause):
    os.mkfifo(folder / "pipe")
    (folder / "loop").symlink_to("loop")
    (folder / "pointer").write_text(LFS_POINTER)
    with pytest.raises(tlu.FormatError, match=f"tensor 'w'.*{cause}"):
        external.load(manifest(folder, **fields))


def test_a_newer_manifest_is_refused(folder):
    with pytest.raises(tlu.FormatError, match=r"version 3.*upgrade"):
        external.load(manifest(folder, version=3, location="a.bin"))


@pytest.mark.posix
@pytest.mark.parametrize("location", ["../outside.bin", "{}/outside.bin", "link", "linked/outside.bin"])
def test_a_file_outside_is_read_only_if_the_caller_allows_it(folder, location):
    (folder / "link").symlink_to("../outside.bin")
    (folder / "linked").symlink_to("..")
    path = manifest(folder, location=location.format(folder.parent))
    for reader in (external.load, external.verify, tlu.open_tensors):
        with pytest.raises(tlu.FormatError, match=r"tensor 'w'.*outside the manifest's folder"):
            reader(path)
    assert external.load(path, allow_outside=True)["w"].tolist() == [40, 41]
    assert tlu.open_tensors(path, weight_dir=folder.parent)["w"].tolist() == [40, 41]


def test_the_callers_own_ids_may_lead_anywhere_and_a_files_may_not(folder):
    path = manifest(folder, file_id="x")
    assert external.load(path, file_ids={"x": folder.parent / "outside.bin"})["w"].tolist() == [40, 41]
    (folder / "ids.json").write_text(json.dumps(VALUE_BINS).replace("c.bin", "../outside.bin"))
    with pytest.raises(tlu.FormatError, match="outside the manifest's folder"):
        external.load(path, file_ids=folder / "ids.json")


def test_a_copied_tree_loads_and_weight_dir_finds_moved_weights(tmp_path):
    tensors = {"w": torch.arange(9.0)}
    external.save(tensors, tmp_path / "old/m.json")
    shutil.move(tmp_path / "old", tmp_path / "new é")
    assert_same(external.load(tmp_path / "new é/m.json"), tensors)
    shutil.move(tmp_path / "new é/weight", tmp_path / "elsewhere")
    assert_same(external.load(tmp_path / "new é/m.json", weight_dir=tmp_path / "elsewhere"), tensors)


def test_tied_tensors_are_copied_to_a_device_once(tmp_path):
    ones = torch.ones(3)
    external.save({"embed": ones, "head": ones, "other": ones.clone()}, tmp_path / "m.json")
    loaded = external.load(tmp_path / "m.json", device="meta")
    assert loaded["embed"].is_meta and loaded["embed"] is loaded["head"] is not loaded["other"]


@linux_only
def test_weights_are_mapped_hold_no_descriptors_and_leak_nothing(tmp_path):
    external.save({str(at): torch.tensor([at]) for at in range(50)}, tmp_path / "m.json")
    loaded = external.load(tmp_path / "m.json")
    assert mapped_file(loaded["7"]).parent == tmp_path / "weight"
    assert handles_under(tmp_path) == (50, 0)
    del loaded
    assert handles_under(tmp_path) == (0, 0)


def test_one_reference_is_read_into_what_the_caller_gives(folder):
    reference = PAIR | {"location": "a.bin", "offset": 4}
    exact, strided, larger = torch.zeros(2), torch.zeros(2, 2)[:, 0], torch.zeros(3)
    raw = torch.zeros(9, dtype=torch.uint8)
    for out in (None, exact, strided, larger, raw):
        assert external.read(reference, base=folder, out=out).tolist() == [11, 12]
    assert exact.tolist() == strided.tolist() == [11, 12]
    assert larger.tolist() == [11, 12, 0]
    assert raw.numpy().tobytes() == struct.pack("<2fx", 11, 12)


@pytest.mark.parametrize(
    ("out", "cause"),
    [(torch.zeros(1), "too small"), (torch.zeros(2).int(), "int32"), (torch.zeros(3, 2).t(), "contiguous")],
)
def test_an_unfit_out_is_refused_and_untouched(folder, out, cause):
    with pytest.raises(ValueError, match=cause):
        external.read(PAIR | {"location": "a.bin"}, base=folder, out=out)
    assert not out.any()


@pytest.mark.parametrize("one_file", [True, False])
def test_onnx_external_data_reads_back_equal(tmp_path, one_file):
    tensors = {"U8": torch.arange(3).byte(), "F32": torch.randn(5, 7), "F16": torch.randn(9).half()}
    initializers = [onnx.numpy_helper.from_array(tensor.numpy(), name) for name, tensor in tensors.items()]
    model = onnx.helper.make_model(onnx.helper.make_graph([], "graph", [], [], initializers))
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, all_tensors_to_one_file=one_file, size_threshold=0)
    read = {}
    for each in onnx.load(path, load_external_data=False).graph.initializer:
        place = {field.key: field.value for field in each.external_data}
        read[each.name] = external.read({"dtype": each.name, "shape": each.dims, **place}, base=tmp_path)
    assert_same(read, tensors)


def test_a_mutated_manifest_gives_only_our_errors(folder):
    path = manifest(folder, location="a.bin", offset=4, length=8, sha256="0" * 64, tied_to="v", file_id="x")
    contents = list(damaged_json(json.loads(path.read_text())))
    refused = count_refusals(
        path, contents, lambda: [each.clone() for each in tlu.open_tensors(folder).values()]
    )
    assert len(contents) / 2 < refused < len(contents)


def test_mutated_value_bins_give_only_our_errors(folder):
    path, ids, contents = manifest(folder, file_id="x"), folder / "ids.json", list(damaged_json(VALUE_BINS))
    assert count_refusals(ids, contents, lambda: dict(external.load(path, file_ids=ids))) > len(contents) / 2
