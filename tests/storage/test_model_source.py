"""Which GGUF file a source means: in a folder, on a small hub, and among the parts of a split model."""

import numpy as np
import pytest
from huggingface_hub import constants

import torch_lm_utils as tlu
from support.gguf_containers import write_container
from support.hub import serving_hub
from support.stored import LFS_POINTER
from torch_lm_utils.storage.sources.model_source import ModelSource

TENSORS = {f"t{at}": np.full(8, at, np.float32) for at in range(5)}
REPOSITORY = [
    "M-Q4_K_M.gguf",
    "M-Q4_K_S.gguf",
    "M-Q2_K.gguf",
    "M-Q2_K_L.gguf",
    "M-UD-Q4_K_XL.gguf",
    "M-IQ1_M.gguf",
    "M-UD-IQ1_M.gguf",
    "M-BF16.gguf",
    "m.f16.gguf",
    "mmproj-F16.gguf",
    "M-F16-LoRA.gguf",
    "old/M-Q5_0.gguf",
    "new/M-Q5_0.gguf",
]


def named(folder, name, **options):
    """A file that says which it is."""
    return write_container(folder / name, {"general.name": name}, **options)


def split(folder, name="m.gguf", tensors=TENSORS):
    return sorted(named(folder, name, tensors=tensors, split_max_tensors=2).parent.glob("*-of-*"))


def meant(source, **options):
    return ModelSource(source, **options).gguf().fields["general.name"]


def assert_whole(source):
    file = ModelSource(source).gguf()
    assert file.fields["general.architecture"] == "llama"
    assert {name: own.floats().tolist() for name, own in file.tensors.items()} == {
        name: own.tolist() for name, own in TENSORS.items()
    }


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as server:
        (server.folder / "config.json").write_text("{}")
        yield server


@pytest.fixture
def full_hub(hub):
    for name in REPOSITORY:
        named(hub.folder, name)
    split(hub.folder, "Q8_0/M-Q8_0.gguf")
    return hub


def downloads(hub):
    return sorted({path.split("/", 5)[5] for path in hub.requests if "/resolve/" in path})


@pytest.mark.parametrize("name", ["sha256-6a0746a1", "model.bin", "a:Q8_0", "x-00001-of-00002.gguf"])
def test_a_file_is_known_by_its_content(tmp_path, name):
    assert meant(named(tmp_path, name)) == meant(str(tmp_path / name)) == meant(tmp_path) == name


def test_a_folder_may_have_other_gguf_files_beside_its_model(tmp_path):
    named(tmp_path, "merged-lora.gguf")
    write_container(tmp_path / "a.gguf", {"general.type": "adapter"})
    write_container(tmp_path / "b.gguf", architecture="clip")
    write_container(tmp_path / "c.gguf", {"general.type": "imatrix"})
    write_container(tmp_path / "d.gguf", tensors={})
    for name in ("._merged-lora.gguf", "next.gguf.part", "sha256-ab-partial", "older/m.gguf"):
        named(tmp_path, name)
    assert meant(tmp_path) == "merged-lora.gguf"


@pytest.mark.parametrize("weights", ["model.safetensors", "x.safetensors", "pytorch_model.bin.index.json"])
def test_a_checkpoint_wins_unless_a_gguf_file_is_chosen(tmp_path, weights):
    named(tmp_path, "m-Q8_0.gguf")
    (tmp_path / "config.json").touch()
    assert meant(tmp_path) == "m-Q8_0.gguf"
    (tmp_path / weights).touch()
    assert ModelSource(tmp_path).gguf() is None
    assert meant(f"{tmp_path}:q8_0") == "m-Q8_0.gguf"


def test_a_damaged_model_in_a_folder_is_not_passed_over(tmp_path):
    (tmp_path / "a.gguf").write_text(LFS_POINTER)
    write_container(tmp_path / "mmproj.gguf", architecture="clip")
    with pytest.raises(tlu.FormatError, match=r"a\.gguf is a Git LFS pointer"):
        meant(tmp_path)
    named(tmp_path, "b.gguf")
    with pytest.raises(tlu.FormatError, match=r"several GGUF models: a\.gguf, b\.gguf\. Choose"):
        meant(tmp_path)


def test_a_split_model_opens_by_any_part_or_its_folder(tmp_path):
    for source in [*split(tmp_path), tmp_path]:
        assert_whole(source)


def test_a_first_part_may_have_no_tensors(tmp_path):
    write_container(tmp_path / "m.gguf", tensors=TENSORS, small_first_shard=True, split_max_tensors=3)
    write_container(tmp_path / "mmproj.gguf", architecture="clip")
    assert_whole(tmp_path)


@pytest.mark.parametrize("index", range(3))
def test_a_missing_part_is_named(tmp_path, index):
    part = split(tmp_path)[index]
    part.unlink()
    with pytest.raises(FileNotFoundError, match=f"{part.name}' is missing"):
        meant(tmp_path)


@pytest.mark.parametrize("name", ["sha256-ab", "m-00002-of-00004.gguf"])
def test_a_renamed_part_says_what_it_is(tmp_path, name):
    with pytest.raises(tlu.FormatError, match=r"part 2 of 3 .* renamed.*-00002-of-00003\.gguf"):
        meant(split(tmp_path)[1].rename(tmp_path / name))


def test_parts_that_do_not_belong_together_are_refused(tmp_path):
    first, second, third = split(tmp_path)
    split(tmp_path / "other", tensors=dict(reversed(TENSORS.items())))[2].replace(third)
    with pytest.raises(tlu.FormatError, match="5 tensors once each"):
        meant(first)
    third.replace(second)
    with pytest.raises(tlu.FormatError, match="is not part 2"):
        meant(first)


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ("Q4_K_M", "M-Q4_K_M.gguf"),
        ("q4_k_s", "M-Q4_K_S.gguf"),
        ("Q2_K", "M-Q2_K.gguf"),
        ("UD-Q4_K_XL", "M-UD-Q4_K_XL.gguf"),
        ("Q4_K_XL", "M-UD-Q4_K_XL.gguf"),
        ("IQ1_M", "M-IQ1_M.gguf"),
        ("ud-iq1_m", "M-UD-IQ1_M.gguf"),
        ("F16", "m.f16.gguf"),
        ("M-BF16.gguf", "M-BF16.gguf"),
        ("old/M-Q5_0.gguf", "old/M-Q5_0.gguf"),
    ],
)
def test_only_the_chosen_file_is_downloaded(full_hub, choice, name):
    assert meant(f"owner/model:{choice}") == name
    assert downloads(full_hub) == [name]


@pytest.mark.parametrize("choice", ["Q8_0", "M-Q8_0-00002-of-00003.gguf"])
def test_all_the_parts_are_downloaded_and_then_work_offline(full_hub, monkeypatch, choice):
    assert_whole(f"owner/model:{choice}")
    assert downloads(full_hub) == [f"Q8_0/M-Q8_0-0000{at}-of-00003.gguf" for at in (1, 2, 3)]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_whole(f"owner/model:{choice}")


@pytest.mark.parametrize("host", ["hf.co/", "huggingface.co/", "https://huggingface.co/"])
def test_the_hubs_name_may_come_first(full_hub, host):
    assert meant(f"{host}owner/model:Q2_K") == "M-Q2_K.gguf"
    assert meant(f"{host}owner/model") == "M-Q4_K_M.gguf"


def test_with_no_choice_a_repository_gives_q4_k_m_and_then_q8_0(hub):
    for name in ("m-F16.gguf", "m-Q4_0.gguf", "mmproj-Q8_0.gguf", "m-Q4_K_M-lora.gguf"):
        named(hub.folder, name)
    with pytest.raises(tlu.FormatError, match=r"several GGUF models: m-F16.*m-Q4_0.* owner/model:m-F16"):
        meant("owner/model")
    assert not downloads(hub)
    for name in ("m-Q8_0.gguf", "m-Q4_K_M.gguf"):
        named(hub.folder, name)
        assert meant("owner/model") == name
    assert downloads(hub) == ["m-Q4_K_M.gguf", "m-Q8_0.gguf"]
    with pytest.raises(tlu.FormatError, match="several GGUF models"):
        meant(hub.folder)


def test_a_subfolder_narrows_the_choice(full_hub):
    assert meant("owner/model", subfolder="new") == meant("owner/model:Q5_0", subfolder="new")


@pytest.mark.parametrize(
    ("source", "error", "cause"),
    [
        (
            "owner/model:Q5_0",
            tlu.FormatError,
            r"match 'Q5_0': new/M-Q5_0\.gguf, old/.* owner/model:new/M-Q5_0",
        ),
        ("owner/model:Q4_K", FileNotFoundError, r"matches 'Q4_K'\. It has .*M-Q4_K_M\.gguf"),
        ("owner/modle:Q4_K_M", FileNotFoundError, "spelling"),
    ],
)
def test_an_unclear_choice_gives_the_list_and_downloads_nothing(full_hub, source, error, cause):
    with pytest.raises(error, match=cause):
        meant(source)
    assert not downloads(full_hub)


def test_a_repository_with_one_model_needs_no_choice(hub):
    with pytest.raises(FileNotFoundError, match="none at all"):
        meant("owner/model:Q8_0")
    for name in ("m-Q8_0.gguf", "mmproj-m-f16.gguf", "m.imatrix.gguf"):
        named(hub.folder, name)
    with pytest.raises(FileNotFoundError, match="matches 'F16'"):
        meant("owner/model:F16")
    assert meant("owner/model") == "m-Q8_0.gguf"
    assert downloads(hub) == ["m-Q8_0.gguf"]
