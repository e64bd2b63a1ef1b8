import json

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import save_file

import torch_lm_utils as tlu
from support.stored import HOME, assert_same, count_refusals, damaged_json, handles_under, linux_only

TENSORS = {f"layer.{at}": torch.full((100,), float(at)) for at in range(4)}


@pytest.fixture
def index(tmp_path):
    save_torch_state_dict(TENSORS, tmp_path, max_shard_size=800)
    return tmp_path / "model.safetensors.index.json"


def test_shards_open_by_folder_or_by_index(index):
    assert_same(tlu.open_tensors(index), TENSORS)
    assert_same(tlu.open_tensors(index.parent), TENSORS)
    assert tlu.open_tensors(index).metadata["format"] == "pt"


def test_an_index_saved_on_windows_reads_the_same(index):
    index.write_text(index.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_same(tlu.open_tensors(index.parent), TENSORS)


@linux_only
def test_a_missing_shard_is_named_and_leaks_nothing(index):
    index.with_name("model-00002-of-00002.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"00002-of-00002\.safetensors', which is missing"):
        tlu.open_tensors(index.parent)
    assert handles_under(index.parent) == (0, 0)


def test_a_shard_without_its_index_is_not_taken_for_the_model(index):
    index.with_name("model-00002-of-00002.safetensors").unlink()
    index.unlink()
    with pytest.raises(FileNotFoundError, match="has shards but no"):
        tlu.open_tensors(index.parent)


@pytest.mark.parametrize(
    ("file", "cause"),
    [("model-00002-of-00002.safetensors", "'layer.0' in .* lacks it"), ("../other.safetensors", "outside")],
)
def test_a_wrong_index_is_refused(index, file, cause):
    index.write_text(json.dumps({"weight_map": {"layer.0": file}}))
    with pytest.raises(tlu.FormatError, match=cause):
        tlu.open_tensors(index.parent)


def test_a_mutated_index_gives_only_our_errors(index):
    contents = list(damaged_json(json.loads(index.read_text())))
    refused = count_refusals(index, contents, lambda: dict(tlu.open_tensors(index.parent)))
    assert len(contents) / 2 < refused < len(contents)


def test_a_lone_file_of_any_name_is_found_in_a_folder_as_people_name_them(tmp_path, monkeypatch):
    monkeypatch.setenv(HOME, str(tmp_path))
    tlu.save_tensors(TENSORS, "~/mes modèles/v 2/adapter_model.safetensors")
    (tmp_path / "mes modèles/v 2/._adapter_model.safetensors").write_bytes(b"Finder")
    assert_same(tlu.open_tensors("~/mes modèles/v 2"), TENSORS)
    assert_same(tlu.open_tensors("~/mes modèles", subfolder="v 2"), TENSORS)


def test_several_files_are_not_guessed_among(tmp_path):
    for name in "ab":
        save_file(TENSORS, tmp_path / f"{name}.safetensors")
    with pytest.raises(tlu.FormatError, match=r"a\.safetensors.*b\.safetensors"):
        tlu.open_tensors(tmp_path)


@pytest.mark.parametrize(
    ("name", "error", "cause"),
    [
        ("config.json", FileNotFoundError, "no weights"),
        ("model.safetensors.crdownload", FileNotFoundError, "incomplete"),
        ("pytorch_model.bin", tlu.FormatError, "incomplete"),
        ("pytorch_model-00001-of-00002.bin", FileNotFoundError, "has shards but no pytorch_model.bin.index"),
        ("consolidated.00.pth", tlu.UnsupportedError, "give the file's path"),
        ("model.gguf", tlu.UnsupportedError, "load_model"),
    ],
)
def test_a_folder_without_weights_says_why(tmp_path, name, error, cause):
    (tmp_path / name).touch()
    with pytest.raises(error, match=cause):
        tlu.open_tensors(tmp_path)


def test_a_source_that_does_not_exist_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent is not a file or a folder"):
        tlu.open_tensors(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="no subfolder 'absent'"):
        tlu.open_tensors(tmp_path, subfolder="absent")
    with pytest.raises(FileNotFoundError, match="empty string"):
        tlu.open_tensors("")
