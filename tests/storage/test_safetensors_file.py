import json
import mmap
import os
import struct

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save, save_file

import torch_lm_utils as tlu
from support.stored import (
    DTYPES,
    LFS_POINTER,
    assert_same,
    awkward_tensors,
    count_refusals,
    damaged_bytes,
    damaged_documents,
    linux_only,
    mapped_file,
    random_bits,
    write_raw,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_reads_every_dtype_that_the_library_writes(path):
    tensors = {str(dtype): random_bits(dtype, 3, 5) for dtype in DTYPES}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 4)}
    save_file(tensors, path, metadata={"format": "pt"})
    opened = tlu.open_tensors(path)
    assert_same(opened, tensors)
    assert opened.metadata == {"format": "pt"}


def test_the_library_reads_everything_that_is_saved(path):
    tlu.save_tensors(awkward_tensors(), path, metadata={"note": "é\n"})
    assert_same(load_file(path), awkward_tensors())
    with safe_open(path, "pt") as file:
        assert file.metadata() == {"note": "é\n"}


def test_no_tensors_is_a_valid_file(path):
    tlu.save_tensors({}, path)
    assert load_file(path) == dict(tlu.open_tensors(path)) == {}


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(DTYPES), st.integers(1, 130)), min_size=1, max_size=8))
def test_saved_tensors_are_aligned(tmp_path_factory, kinds):
    path = tmp_path_factory.mktemp("aligned") / "model.safetensors"
    tensors = {f"t{at}": random_bits(dtype, count) for at, (dtype, count) in enumerate(kinds)}
    tlu.save_tensors(tensors, path)
    (length,) = struct.unpack_from("<Q", path.read_bytes())
    assert (8 + length) % mmap.PAGESIZE == 0
    for name, entry in json.loads(path.read_bytes()[8 : 8 + length]).items():
        alignment = 64 if tensors[name].nbytes % 64 == 0 else tensors[name].itemsize
        assert entry["data_offsets"][0] % alignment == 0
    assert_same(load_file(path), tensors)


def test_saving_over_a_mapped_file_leaves_its_tensors_alone(path):
    tlu.save_tensors({"w": torch.arange(5000.0)}, path)
    old = tlu.open_tensors(path)
    tlu.save_tensors({"head": old["w"][:2]}, path)
    assert_same(old, {"w": torch.arange(5000.0)})
    assert_same(load_file(path), {"head": torch.arange(2.0)})


@pytest.mark.parametrize(
    ("tensors", "metadata", "error", "cause"),
    [
        (
            {"w": torch.zeros(2, dtype=torch.complex128)},
            None,
            tlu.UnsupportedError,
            "'w' is torch.complex128",
        ),
        ({"w": torch.eye(2).to_sparse()}, None, tlu.UnsupportedError, "'w' is sparse"),
        ({"w": torch.zeros(2, device="meta")}, None, ValueError, "'w' is on the meta device"),
        ({"w": [1.0]}, None, TypeError, "'w' with a list"),
        ([torch.zeros(2)], None, TypeError, "mapping"),
        ({"__metadata__": torch.zeros(2)}, None, ValueError, "reserves"),
        ({}, {"step": 3}, TypeError, "'step': 3"),
    ],
)
def test_a_refused_save_keeps_the_old_file(path, tensors, metadata, error, cause):
    path.write_bytes(b"old")
    with pytest.raises(error, match=cause):
        tlu.save_tensors(tensors, path, metadata=metadata, overwrite=True)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


@linux_only
def test_only_a_misaligned_tensor_is_copied(path):
    header = {
        "bytes": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]},
        "floats": {"dtype": "F32", "shape": [2], "data_offsets": [2, 10]},
        "shorts": {"dtype": "I16", "shape": [1], "data_offsets": [10, 12]},
    }
    opened = tlu.open_tensors(write_raw(path, header, struct.pack("<BBffh", 1, 2, 0.5, -3, 9)))
    assert {name: each.tolist() for name, each in opened.items()} == {
        "bytes": [1, 2],
        "floats": [0.5, -3],
        "shorts": [9],
    }
    assert [mapped_file(tensor) for tensor in opened.values()] == [path, None, path]


@linux_only
def test_a_file_larger_than_memory_opens(path):
    size = 100 * 2**30
    write_raw(path, {"w": {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]}})
    os.truncate(path, path.stat().st_size + size)
    tensor = tlu.open_tensors(path)["w"]
    path.unlink()
    tensor[-1] = 4
    assert tensor[-2:].tolist() == [0, 4]


WHOLE = save({"a": torch.arange(6.0).reshape(2, 3), "b": torch.tensor([1, 2])}, metadata={"k": "v"})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(LFS_POINTER.encode(), "Git LFS pointer", id="pointer"),
        pytest.param(b"", "incomplete", id="empty"),
        pytest.param(WHOLE[:30], "incomplete", id="cut in the header"),
        pytest.param(WHOLE[:-1], "incomplete", id="cut in the data"),
        pytest.param(WHOLE + b"\0", "damaged", id="trailing byte"),
        pytest.param(struct.pack("<Q", 10**8 + 1) + b"{}", "limit is 100,000,000", id="huge header"),
        pytest.param(struct.pack("<Q", 10**5) + b'{"a":' * 20_000, "not a valid", id="nested header"),
        pytest.param(b"PK\x03\x04" + bytes(40), "torch.save", id="pickle"),
        pytest.param(b"GGUF" + bytes(40), "GGUF", id="gguf"),
        pytest.param(b"<!DOCTYPE html>", "web page", id="html"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(tlu.FormatError, match=rf"model\.safetensors .*{cause}"):
        tlu.open_tensors(path)


@pytest.mark.parametrize(("dtype", "shape"), [("F6_E2M3", [4]), ("F4", [2, 3])])
def test_a_tensor_that_torch_cannot_hold_is_refused_by_name(path, dtype, shape):
    write_raw(path, {"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, 3]}}, bytes(3))
    with pytest.raises(tlu.UnsupportedError, match=f"'w' is {dtype}"):
        tlu.open_tensors(path)


def test_a_mutated_file_is_refused_or_read_as_the_library_reads_it(path):
    header = {
        "__metadata__": {"k": "v"},
        "a": {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]},
        "b": {"dtype": "U8", "shape": [0, 5], "data_offsets": [8, 8]},
    }
    edited = [write_raw(path, changed, bytes(range(8))).read_bytes() for changed in damaged_documents(header)]
    contents = [*edited, *damaged_bytes(WHOLE, 400)]
    refused = count_refusals(path, contents, lambda: assert_same(tlu.open_tensors(path), load_file(path)))
    assert len(contents) / 2 < refused < len(contents)
