"""The real hub client, against a small hub on this machine."""

import pytest
import torch
from huggingface_hub import constants, hf_hub_download, save_torch_state_dict, scan_cache_dir
from safetensors.torch import load_file

import torch_lm_utils as tlu
from support.hub import COMMIT, serving_hub
from support.stored import assert_same
from torch_lm_utils.storage.sources.source import Source

NEWER = "c1" * 20
TENSORS = {f"layer.{at}": torch.full((100,), float(at)) for at in range(4)}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as server:
        save_torch_state_dict(TENSORS, server.folder, max_shard_size=800)
        (server.folder / "pytorch_model.bin").write_bytes(b"not needed")
        yield server


def test_only_needed_files_are_downloaded_and_a_reload_makes_one_request(hub):
    assert_same(tlu.open_tensors("owner/model"), TENSORS)
    assert not any("pytorch_model" in request for request in hub.requests)
    hub.requests.clear()
    assert_same(tlu.open_tensors("owner/model"), TENSORS)
    assert len(hub.requests) == 1


def test_a_cached_model_works_offline(hub, monkeypatch):
    tlu.open_tensors("owner/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert_same(tlu.open_tensors("owner/model"), TENSORS)
    with pytest.raises(FileNotFoundError, match="could not be reached"):
        tlu.open_tensors("owner/uncached")
    assert not hub.requests


def test_found_files_stay_in_their_snapshot(hub):
    source = Source("owner/model")
    assert source.find("pytorch_model.bin").parent.name == COMMIT
    assert source.find("absent.json") is None


def test_a_manifest_in_a_subfolder_loads_through_the_cache_links(hub):
    tlu.external.save(TENSORS, hub.folder / "tuned/model.weights.json")
    assert_same(tlu.open_tensors("owner/model", subfolder="tuned"), TENSORS)


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("owner/gated", {}, "is gated"),
        ("owner/modle", {}, "check the spelling"),
        ("owner/model", {"revision": "v9"}, "no revision 'v9'"),
        ("owner/model", {"subfolder": "absent"}, "no subfolder 'absent'"),
    ],
)
def test_an_unavailable_model_names_the_cause(hub, source, options, cause):
    with pytest.raises(FileNotFoundError, match=f"{source} .*{cause}"):
        tlu.open_tensors(source, **options)


def push(hub):
    """Move main to a commit with other values, and give those."""
    tensors, folder = {name: tensor + 10 for name, tensor in TENSORS.items()}, hub.folder.with_name("newer")
    folder.mkdir()
    save_torch_state_dict(tensors, folder, max_shard_size=800)
    hub.commits[NEWER], hub.main = folder, NEWER
    return tensors


def test_a_push_during_a_download_does_not_mix_commits(hub):
    source = Source("owner/model")
    source.find("model-00001-of-00002.safetensors")
    push(hub)
    assert_same(tlu.open_tensors(source), TENSORS)


@pytest.mark.parametrize("cached", [False, True])
def test_an_offline_load_gives_what_the_last_online_load_gave(hub, monkeypatch, cached):
    tlu.open_tensors("owner/model")
    newer = push(hub)
    if cached:
        tlu.open_tensors("owner/model", revision=NEWER)
    assert_same(tlu.open_tensors("owner/model"), newer)
    tlu.open_tensors("owner/model", revision=COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same(tlu.open_tensors("owner/model"), newer)
    assert NEWER in hf_hub_download("owner/model", "model.safetensors.index.json")
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings


@pytest.mark.parametrize("request_line", ["GET /api/models", "HEAD .*/resolve/", "GET .*/resolve/"])
def test_a_403_is_named_at_every_request(hub, request_line):
    hub.forbidden = request_line
    with pytest.raises(FileNotFoundError, match=r"owner/model is refused by the hub \(403"):
        tlu.open_tensors("owner/model")


def test_a_cached_model_that_the_hub_now_refuses_loads_only_offline(hub, monkeypatch):
    tlu.open_tensors("owner/model")
    hub.forbidden = "/owner/"
    with pytest.raises(FileNotFoundError, match=r"403.* cached copy.* HF_HUB_OFFLINE=1"):
        tlu.open_tensors("owner/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same(tlu.open_tensors("owner/model"), TENSORS)


@pytest.mark.hub
def test_a_published_model_reads_as_the_library_reads_it():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert_same(tlu.open_tensors(model), load_file(hf_hub_download(model, "model.safetensors")))
