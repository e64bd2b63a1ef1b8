"""Checkpoints that `torch.save` wrote."""

import zipfile

import pytest
import torch
from huggingface_hub import save_torch_state_dict

import torch_lm_utils as tlu
from support.stored import (
    LFS_POINTER,
    assert_same,
    count_refusals,
    damaged_bytes,
    linux_only,
    mapped_file,
    random_bits,
)

GRID = torch.arange(96.0).reshape(8, 12)
TENSORS = {
    "grid": GRID,
    "tied": GRID,
    "rows": GRID[2:5],
    "transposed": GRID.T,
    "expanded": torch.arange(4).expand(2, 4),
    "parameter": torch.nn.Parameter(GRID + 1),
    "bfloat16": random_bits(torch.bfloat16, 3, 5),
    "scalar": torch.tensor(True),
    "empty": torch.zeros(0, 3),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "pytorch_model.bin"


@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_of_every_kind_in_both_formats(path, zipped):
    torch.save(TENSORS, path, _use_new_zipfile_serialization=zipped)
    assert_same(tlu.open_tensors(path.parent), TENSORS)
    tensors = tlu.open_tensors(path)
    assert tensors["grid"].data_ptr() == tensors["tied"].data_ptr()
    tensors.release()
    assert_same(tensors, TENSORS)


@linux_only
def test_tensors_are_views_that_cannot_change_the_file(path):
    torch.save(TENSORS, path)
    assert mapped_file(tlu.open_tensors(path)["rows"].zero_()) == path
    assert_same(tlu.open_tensors(path), TENSORS)


@pytest.mark.parametrize("key", ["model", "state_dict", "net"])
def test_a_training_checkpoint_gives_the_models_state(path, key):
    module = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(module.parameters())
    module(torch.ones(3)).sum().backward()
    optimizer.step()
    others = {"optimizer": optimizer.state_dict(), "epoch": 3, "loss": torch.tensor(0.5)}
    if key != "net":
        others |= {"ema": {"weight": GRID}, "rng": torch.get_rng_state()}
    torch.save({**others, key: module.state_dict()}, path)
    assert_same(tlu.open_tensors(path), module.state_dict())
    assert tlu.open_tensors(path).metadata["epoch"] == "3"


def test_an_archive_that_was_compressed_keeps_its_values(path):
    torch.save(TENSORS, path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    assert_same(tlu.open_tensors(path), TENSORS)


def test_shards_open_by_their_index_and_safetensors_win(tmp_path):
    tensors = {f"layer.{at}": torch.full((100,), float(at)) for at in range(4)}
    save_torch_state_dict(tensors, tmp_path, max_shard_size=800, safe_serialization=False)
    assert_same(tlu.open_tensors(tmp_path), tensors)
    (tmp_path / "pytorch_model-00002-of-00002.bin").unlink()
    with pytest.raises(FileNotFoundError, match=r"00002\.bin', which is missing"):
        tlu.open_tensors(tmp_path)
    tlu.save_tensors({"grid": GRID}, tmp_path / "any.safetensors")
    assert_same(tlu.open_tensors(tmp_path), {"grid": GRID})


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_cannot_run_code(path, zipped):
    marker = path.with_name("ran")

    class Touch:
        def __reduce__(self):
            return open, (str(marker), "w")

    torch.save({"x": Touch()}, path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(tlu.FormatError, match="could run code"):
        tlu.open_tensors(path.parent)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ([GRID], "holds a list"),
        ({"grid": GRID, "extra": {"grid": GRID}}, "'extra' is no tensor"),
        ({"generator": {"w": GRID}, "critic": {"w": GRID}}, "several state dicts.*generator.*critic"),
        ({"w": GRID.to("meta")}, "'w' is no tensor with values"),
        ({"w": GRID.to_sparse()}, "'w' is sparse"),
        ({"w": torch.ones(1).expand(2**20, 2**20)}, "over twice its own size"),
    ],
)
def test_what_is_not_a_state_dict_is_refused(path, contents, cause):
    torch.save(contents, path)
    with pytest.raises(tlu.Error, match=cause):
        tlu.open_tensors(path)


def test_a_pointer_is_named(path):
    path.write_text(LFS_POINTER)
    with pytest.raises(tlu.FormatError, match="Git LFS pointer"):
        tlu.open_tensors(path.parent)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("zipped", [True, False])
def test_a_mutated_file_gives_only_our_errors(path, zipped):
    torch.save(TENSORS, path, _use_new_zipfile_serialization=zipped)
    contents = list(damaged_bytes(path.read_bytes(), 200))
    assert (
        count_refusals(path, contents, lambda: [own.clone() for own in tlu.open_tensors(path).values()]) > 50
    )
