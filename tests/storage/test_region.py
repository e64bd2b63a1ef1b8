import mmap
import os
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_lm_utils as tlu
from support.stored import handles_under, linux_only

CONTENT = random.Random(0).randbytes(3 * mmap.PAGESIZE + 123)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("region") / "bytes"
    path.write_bytes(CONTENT)
    return path


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, len(CONTENT)), st.integers(0, len(CONTENT)))
def test_any_range_gives_exactly_its_bytes(path, one, other):
    start, end = sorted((one, other))
    region = tlu.map_region(path, start, end - start)
    assert region.dtype == torch.uint8
    assert region.numpy().tobytes() == (CONTENT[start:end] or CONTENT[start:])


def test_an_open_file_or_descriptor_may_be_closed_afterwards(path):
    with path.open("rb") as file:
        regions = [tlu.map_region(file, 5), tlu.map_region(file.fileno(), 5)]
        assert file.read(3) == CONTENT[:3]
    assert [region.numpy().tobytes() for region in regions] == [CONTENT[5:]] * 2


@pytest.mark.parametrize(("offset", "size"), [(len(CONTENT) + 1, 0), (1, len(CONTENT)), (0, 2**70)])
def test_a_range_outside_the_file_is_refused(path, offset, size):
    with pytest.raises(tlu.FormatError, match="outside"):
        tlu.map_region(path, offset, size)


def test_wrong_arguments_are_refused(path):
    with pytest.raises(ValueError, match="negative"):
        tlu.map_region(path, -1)
    with pytest.raises(TypeError):
        tlu.map_region(path, 0, 1.5)
    with pytest.raises(FileNotFoundError):
        tlu.map_region(path.with_name("absent"))


@pytest.mark.posix
def test_a_pipe_is_refused_without_waiting_for_a_writer(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(tlu.FormatError, match="regular file"):
        tlu.map_region(tmp_path / "pipe")


def test_an_empty_file_gives_an_empty_tensor(tmp_path):
    (tmp_path / "empty").touch()
    assert tlu.map_region(tmp_path / "empty").shape == (0,)


def test_writes_reach_neither_the_file_nor_another_region(path):
    region, other = tlu.map_region(path), tlu.map_region(path)
    region.zero_()
    assert not region.any()
    assert other.numpy().tobytes() == path.read_bytes() == CONTENT


@linux_only
def test_the_mapping_holds_no_descriptor_and_ends_with_its_last_view(tmp_path):
    (tmp_path / "bytes").write_bytes(CONTENT)
    view = tlu.map_region(tmp_path / "bytes")[10:20]
    assert handles_under(tmp_path) == (1, 0)
    assert bytes(view.tolist()) == CONTENT[10:20]
    del view
    assert handles_under(tmp_path) == (0, 0)
