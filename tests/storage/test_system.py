"""What both halves of `host` promise, and the switch that needs no links."""

import ctypes
import errno
import mmap
import shutil
import threading
from pathlib import Path

import pytest
import torch

import torch_lm_utils as tlu
from torch_lm_utils.storage.system import host
from torch_lm_utils.storage.system.atomic import atomic_folder
from torch_lm_utils.storage.system.staging import clear_abandoned

OLD = {"config.json": b"old", "deep/gone.txt": b"old", "model.safetensors": b"old", "notes.txt": b"mine"}
NEW = {"added.txt": b"new", "config.json": b"new", "model.safetensors": b"new", "notes.txt": b"mine"}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def write(files, folder):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def save_new(folder):
    with atomic_folder(folder, lambda _: ["deep/gone.txt"]) as staged:
        write({name: data for name, data in NEW.items() if data == b"new"}, staged)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It holds `OLD`, on a system without links."""
    monkeypatch.setattr(host, "CAN_LINK", False)
    write(OLD, tmp_path / "folder")
    return tmp_path / "folder"


def test_a_mapping_starts_anywhere_and_keeps_its_writes_to_itself(tmp_path):
    data = bytes(range(251)) * 1000
    (tmp_path / "file").write_bytes(data)
    for offset in (0, 1, mmap.PAGESIZE + 1, 65535, 65536, 200_001):
        region = tlu.map_region(tmp_path / "file", offset, 5000)
        assert bytes(region.numpy()) == data[offset : offset + 5000]
        region[0] = 255
        host.prefetch_pages(region.data_ptr(), 5000)
        host.release_pages(region.data_ptr(), 5000)
        assert bytes(region.numpy()) == b"\xff" + data[offset + 1 : offset + 5000]
    assert (tmp_path / "file").read_bytes() == data


def test_readers_share_a_folder_and_a_writer_waits_for_them(tmp_path):
    has_written = threading.Event()

    def write_to(folder):
        with host.folder_lock(folder):
            has_written.set()

    (tmp_path / "other").mkdir()
    writer = threading.Thread(target=write_to, args=(tmp_path / "other" / "..",))
    with host.folder_lock(tmp_path, shared=True), host.folder_lock(tmp_path, shared=True):
        writer.start()
        with host.folder_lock(tmp_path / "other"):
            assert not has_written.wait(0.2)
    writer.join()
    assert has_written.is_set()


def test_a_kill_between_any_two_moves_leaves_no_mixture_and_is_repaired(folder, monkeypatch):
    remains, replace = [], host.replace

    def copy_and_replace(source, target):
        copy = folder.with_name(str(len(remains)))
        remains.append(shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("lock")))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(host, "replace", copy_and_replace)
        save_new(folder)
    assert contents(folder) == NEW
    for copy in remains:
        visible = {name: data for name, data in contents(copy).items() if not name.startswith(".")}
        assert visible.items() <= OLD.items() or visible.items() <= NEW.items()
        assert visible in (OLD, NEW) or "model.safetensors" not in visible
        clear_abandoned(copy)
    assert [contents(copy) for copy in remains] == [OLD] * 4 + [NEW] * 3


def test_a_file_that_cannot_be_moved_brings_the_others_back(folder, monkeypatch):
    def refuse_the_config(source, target):
        if source == folder / "config.json":
            raise PermissionError("It is open.")
        Path.replace(source, target)

    monkeypatch.setattr(host, "replace", refuse_the_config)
    with pytest.raises(PermissionError, match="It is open"):
        save_new(folder)
    assert contents(folder) == OLD


@pytest.mark.posix
@pytest.mark.parametrize("link", ["deep", f".staging-{'0' * 32}/new"])
def test_a_staging_folder_from_elsewhere_moves_nothing_through_a_link(tmp_path, link):
    folder, staging = tmp_path / "download", f".staging-{'0' * 32}"
    write({"private": b"mine"}, tmp_path / "home")
    write({f"{staging}/redo": b""} | ({f"{staging}/new/deep/x": b""} if link == "deep" else {}), folder)
    (folder / link).symlink_to(tmp_path / "home")
    clear_abandoned(folder)
    assert contents(tmp_path / "home") == {"private": b"mine"}


@pytest.mark.posix
def test_a_file_system_that_cannot_map_is_named_with_the_file(tmp_path, monkeypatch):
    def refuse(*arguments):
        ctypes.set_errno(errno.ENODEV)
        return ctypes.c_void_p(-1).value

    tlu.save_tensors({"x": torch.ones(3)}, tmp_path / "model.safetensors")
    monkeypatch.setattr(host._libc, "mmap", refuse)
    with pytest.raises(OSError, match=r"file system cannot map .* local disk.*model\.safetensors") as raised:
        tlu.open_tensors(tmp_path)
    assert raised.value.errno == errno.ENODEV
