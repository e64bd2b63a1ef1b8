"""Every writer, with the system failing each write that takes a file past some size."""

import errno

import pytest
import torch

import torch_lm_utils as tlu
from support.saving_process import weights
from support.stored import files_limited_to
from support.tiny import save_tiny, tiny_model
from torch_lm_utils import external
from torch_lm_utils.external.saving import save_checkpoint
from torch_lm_utils.storage.sources.source import Source

pytestmark = pytest.mark.posix


def program(variant):
    module = torch.nn.Linear(32, 32)
    torch.nn.init.constant_(module.weight, variant)
    torch.nn.init.constant_(module.bias, variant)
    return torch.export.export(module, (torch.ones(1, 32),))


def checkpoint(variant, sources):
    return save_tiny(tiny_model(seed=variant, num_hidden_layers=1), sources / str(variant))


def save_tensors(variant, sources, folder):
    return lambda: tlu.save_tensors(weights(variant), folder / "file")


def embedded(variant, sources, folder):
    return lambda: external.save(weights(variant), folder / "m.json", mode="embedded")


def combined(variant, sources, folder):
    return lambda: external.save(weights(variant), folder / "m.json", mode="combined")


def externalize(variant, sources, folder):
    exported = program(variant)
    return lambda: external.externalize(exported, folder / "m.pt2", names=["bias"])


def inline(variant, sources, folder):
    external.save(weights(variant), sources / "m.json")
    return lambda: external.inline(sources / "m.json", folder / "file")


def move(variant, sources, folder):
    external.externalize(program(variant), sources / "m.pt2")
    return lambda: external.move(sources / "m.pt2", folder / f"{variant}.pt2")


def model(variant, sources, folder):
    loaded = tlu.load_model(checkpoint(variant, sources))
    return lambda: loaded.save(folder)


def external_checkpoint(variant, sources, folder):
    source = Source(checkpoint(variant, sources))
    return lambda: save_checkpoint(source, folder / "model.weights.json")


def contents(folder):
    """All but the index of weights, which is written first and which loading does not need."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "meta.json")
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.parametrize(
    "writer", [save_tensors, embedded, combined, externalize, inline, move, model, external_checkpoint]
)
def test_a_full_disk_is_an_os_error_and_keeps_the_old_files(tmp_path, writer):
    sources, trial, folder = tmp_path / "sources", tmp_path / "trial", tmp_path / "folder"
    for place in (trial, folder):
        writer(1, sources, place)()
    old = contents(folder)
    writer(2, sources, trial)()
    needed = max(len(data) for name, data in contents(trial).items() if old.get(name) != data)
    save = writer(2, sources, folder)
    for limit in [*range(0, needed, needed // 40), *range(needed - 64, needed, 9)]:
        with pytest.raises(OSError) as raised, files_limited_to(limit):
            save()
        assert raised.value.errno == errno.EFBIG
        assert contents(folder).items() >= old.items() and not list(folder.rglob(".staging-*"))
    save()
    assert contents(folder).keys() == contents(trial).keys()
