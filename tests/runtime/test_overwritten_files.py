"""A loaded model whose file is then written to, replaced or deleted."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

import torch_lm_utils as tlu
from support.gguf_files import gguf_model, write_gguf
from support.parity import EXACT, assert_close, random_ids
from support.tiny import reference_logits

pytestmark = pytest.mark.posix  # Windows lets nobody do that.

IDS = random_ids(9)


def overwritten():
    return pytest.raises(tlu.FormatError, match="was overwritten after it was opened")


def scribble(path):
    """Other bytes of the same length, as `cp` of another fine-tune leaves."""
    path.write_bytes(bytes(path.stat().st_size))


def aged(path):
    """Some file systems give two writes in one tick of the clock the same time."""
    os.utime(path, (1e9, 1e9))
    return path


@pytest.fixture(params=["safetensors", "shard", "pickle", "gguf"])
def checkpoint(request, llama, own_folder):
    """A model's source, and one of its weight files."""
    path = own_folder / "model.safetensors"
    if request.param == "gguf":
        path = aged(write_gguf(gguf_model(), own_folder / "model.gguf"))
        return path, path
    if request.param != "safetensors":
        state = load_file(path)
        path.unlink()
    if request.param == "shard":
        llama.save_pretrained(own_folder, max_shard_size="150kB")
        path = next(own_folder.glob("*-00002-of-*"))
    if request.param == "pickle":
        torch.save(state, path := own_folder / "pytorch_model.bin")
    return own_folder, aged(path)


@pytest.mark.parametrize("change", [scribble, lambda path: path.write_bytes(b"")], ids=["copied", "emptied"])
def test_every_format_is_watched(checkpoint, change):
    session = tlu.load_model(checkpoint[0]).session()
    session.feed(IDS)
    change(checkpoint[1])
    with overwritten():
        session.feed(IDS)
    assert list(session.tokens) == IDS


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_every_use_of_an_emptied_file_raises(own_folder, tunes, tmp_path, backend):
    model, adapter = tlu.load_model(own_folder, backend=backend), tunes[1][0]
    merged, weights, rows = model.merged(adapter), model.weights, model.embed(IDS[:1])
    session, adapted = model.session(), model.session(adapter=adapter)
    chunk = model.chunk(range(1), token_batch=1, cache_length=8)
    session.feed(IDS)
    os.truncate(own_folder / "model.safetensors", 0)
    for use in (
        lambda: session.score(IDS),
        lambda: session.feed(rows),
        lambda: session.generate(IDS).text,
        lambda: session.save(tmp_path / "session"),
        lambda: adapted.feed(IDS),
        lambda: merged.generate(IDS).text,
        lambda: chunk.run(rows[None]),
        lambda: chunk.export(),
        lambda: model.embed(IDS),
        lambda: model.head(rows),
        lambda: model.merged(adapter),
        lambda: model.export_head(),
        lambda: model.save(tmp_path / "saved"),
        lambda: weights["model.norm.weight"],
    ):
        with overwritten():
            use()
    assert not (tmp_path / "saved/model.safetensors").exists() and "llama" in str(model)


def test_a_write_during_a_step_fails_that_step(own_folder):
    path = aged(own_folder / "model.safetensors")
    session = tlu.load_model(own_folder).session()
    with session.hook(0, lambda hidden, positions: scribble(path)), overwritten():
        session.feed(IDS)


def test_a_file_is_watched_under_a_new_name(own_folder, tmp_path):
    path = aged(own_folder / "model.safetensors")
    model = tlu.load_model(own_folder)
    scribble(path.rename(tmp_path / "moved"))
    with overwritten():
        model.embed(IDS)


def test_what_leaves_the_bytes_alone_is_harmless(own_folder, llama, tmp_path):
    path, model = own_folder / "model.safetensors", tlu.load_model(own_folder)
    tensors, expected = tlu.open_tensors(own_folder), reference_logits(llama, IDS)[-1]
    (tmp_path / "other").write_bytes(b"another file")
    for change in (
        lambda: path.chmod(0o600),
        lambda: (tmp_path / "link").hardlink_to(path),
        lambda: (tmp_path / "other").replace(path),
        lambda: scribble(path),
        lambda: shutil.rmtree(own_folder),
    ):
        change()
        assert_close(model.session(**EXACT).feed(IDS), expected)
        assert torch.equal(tensors["model.norm.weight"], llama.model.norm.weight)


def test_a_tensor_map_gives_no_more_views_of_an_overwritten_file(tmp_path):
    torch.save({"w": torch.ones(4096)}, path := tmp_path / "mapped.pt")
    torch.save({"w": torch.ones(4096)}, read := tmp_path / "read.pt", _use_new_zipfile_serialization=False)
    mapped, in_memory = tlu.open_tensors(path).filter("w"), tlu.open_tensors(read)
    for target in (path, read):
        torch.save({"w": torch.zeros(1)}, target)
    with overwritten():
        mapped["w"]
    assert torch.equal(in_memory["w"], torch.ones(4096))
