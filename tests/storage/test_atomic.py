import errno
import os
import threading
from pathlib import Path

import pytest

from torch_lm_utils.storage.sources.source import Source
from torch_lm_utils.storage.system.atomic import atomic_file, atomic_folder


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()
    }


def test_a_file_is_replaced_only_on_success(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_file(tmp_path / "file") as staged:
        staged.write_text("half")
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"file": "old"}
    with atomic_file(tmp_path / "file") as staged:
        staged.write_text("new")
    assert contents(tmp_path) == {"file": "new"}


def test_a_folder_keeps_its_other_files_and_changes_only_on_success(tmp_path):
    for name in ("kept", "replaced"):
        (tmp_path / name).write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_folder(tmp_path) as staging:
        (staging / "replaced").write_text("half")
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"kept": "old", "replaced": "old"}
    with atomic_folder(tmp_path) as staging:
        (staging / "deep").mkdir()
        for name in ("replaced", "deep/added"):
            (staging / name).write_text("new")
    assert contents(tmp_path) == {"kept": "old", "replaced": "new", "deep/added": "new"}


def test_a_new_folder_does_not_appear_on_failure(tmp_path):
    with pytest.raises(KeyboardInterrupt), atomic_folder(tmp_path / "new") as staging:
        (staging / "file").write_text("half")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


@pytest.mark.posix
def test_results_have_the_permissions_of_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        with atomic_folder(tmp_path / "folder") as staging, atomic_file(staging / "file") as staged:
            staged.touch()
    finally:
        os.umask(before)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("folder", "folder/file")] == [0o750, 0o640]


def write_folder(folder, text, names=("a", "b"), **options):
    with atomic_folder(folder, **options) as staging:
        for name in names:
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_text(text)


def test_the_files_that_a_save_replaces_are_removed(tmp_path):
    write_folder(tmp_path, "old", "abc")
    write_folder(tmp_path, "new", "a", replaced=lambda names: ["b"])
    assert contents(tmp_path) == {"a": "new", "c": "old"}


@pytest.mark.posix
def test_a_folder_is_written_beside_itself_so_that_a_kill_leaves_nothing_in_it(tmp_path):
    write_folder(tmp_path / "app", "old")
    with atomic_folder(tmp_path / "app") as staging:
        (staging / "a").write_text("new")
        assert sorted(path.name for path in (tmp_path / "app").iterdir()) == ["a", "b"]
    assert contents(tmp_path) == {"app/a": "new", "app/b": "old"}


@pytest.mark.posix
def test_what_is_replaced_keeps_its_permissions(tmp_path):
    folder, modes = tmp_path / "folder", {".": 0o710, "a": 0o600, "b": 0o444, "c": 0o664}
    write_folder(folder, "old", "abc")
    for name, mode in modes.items():
        (folder / name).chmod(mode)
    write_folder(folder, "new", "ab")
    with atomic_file(folder / "c") as staged:
        staged.write_text("new")
    assert {name: (folder / name).stat().st_mode & 0o777 for name in modes} == modes


@pytest.mark.posix
def test_the_folder_may_be_the_working_directory_or_a_link(tmp_path, monkeypatch):
    write_folder(tmp_path / "real", "old", ["a", "notes/kept"])
    (tmp_path / "link").symlink_to("real")
    monkeypatch.chdir(tmp_path / "real")
    write_folder(".", "here", "a")
    write_folder(tmp_path / "link", "linked", "b")
    assert contents(Path()) == {"a": "here", "b": "linked", "notes/kept": "old"}
    assert (tmp_path / "link").is_symlink()


@pytest.mark.posix
def test_a_link_is_replaced_and_its_target_left_alone(tmp_path):
    write_folder(tmp_path, "old", ["blobs/a", "snapshot/b"])
    (tmp_path / "snapshot/a").symlink_to("../blobs/a")
    write_folder(tmp_path / "snapshot", "new")
    assert contents(tmp_path) == {"blobs/a": "old", "snapshot/a": "new", "snapshot/b": "new"}


def test_only_a_dead_writers_staging_is_cleared(tmp_path):
    write_folder(tmp_path, "mine", [".staging-area/notes"])
    with atomic_file(tmp_path / "slow") as staged:
        staged.write_text("slow")
        write_folder(tmp_path, "dead", [f".staging-{'0' * 32}/half"])
        with atomic_file(tmp_path / "quick") as other:
            other.write_text("quick")
    assert contents(tmp_path) == {".staging-area/notes": "mine", "slow": "slow", "quick": "quick"}


@pytest.mark.posix
def test_a_disk_without_locks_takes_saves_and_spares_their_staging(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", refuse)
    with atomic_file(tmp_path / "slow") as staged:
        staged.write_text("slow")
        write_folder(tmp_path, "quick", "a")
    assert contents(tmp_path) == {"slow": "slow", "a": "quick"}


def test_a_save_waits_for_a_reader(tmp_path):
    write_folder(tmp_path, "old")
    writer = threading.Thread(target=write_folder, args=(tmp_path, "new"))
    with Source(tmp_path).reading():
        writer.start()
        writer.join(0.2)
        assert [(tmp_path / name).read_text() for name in "ab"] == ["old", "old"]
    writer.join()
    assert contents(tmp_path) == {"a": "new", "b": "new"}
