import re

import pytest
import torch
from safetensors.torch import save_file

import torch_lm_utils as tlu
from support.stored import assert_same, handles_under, linux_only

TENSORS = {
    "layers.0.attn": torch.arange(40_000.0),
    "layers.0.mlp": torch.ones(2, 3, dtype=torch.bfloat16),
    "layers.1.attn": torch.arange(30_000),
    "<script>": torch.zeros(0),
}


@pytest.fixture
def path(tmp_path):
    save_file(TENSORS, tmp_path / "model.safetensors", metadata={"format": "pt"})
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize(
    ("include", "exclude", "names"),
    [
        ("attn", None, ["layers.0.attn", "layers.1.attn"]),
        (["mlp", re.compile(r"\.1\.")], None, ["layers.0.mlp", "layers.1.attn"]),
        ("attn", r"\.0\.", ["layers.1.attn"]),
        (None, "layers", ["<script>"]),
        ("absent", None, []),
        ([], None, []),
    ],
)
def test_filter(path, include, exclude, names):
    kept = tlu.open_tensors(path).filter(include, exclude)
    assert_same(kept, {name: TENSORS[name] for name in names})
    assert kept.metadata == {"format": "pt"}


def test_a_bad_pattern_is_named(path):
    with pytest.raises(ValueError, match=r"'\*attn' is not a valid regular expression"):
        tlu.open_tensors(path).filter("*attn")


def test_specs_and_tables_make_no_tensor(path, monkeypatch):
    tensors = tlu.open_tensors(path)
    monkeypatch.delattr(torch, "frombuffer")
    spec = tensors.spec("layers.0.mlp")
    assert (spec.dtype, spec.shape, spec.nbytes) == (torch.bfloat16, (2, 3), 12)
    assert "layers.0.mlp" in tensors and "absent" not in tensors
    assert "bfloat16" in repr(tensors)
    assert "&lt;script&gt;" in tensors._repr_html_() and "<script>" not in tensors._repr_html_()


def test_prefetch_and_release_change_no_value_even_after_a_write(path):
    tensors, before = tlu.open_tensors(path), path.read_bytes()
    tensors.prefetch()
    tensors["layers.0.attn"][::5000] = -1
    tensors.release()
    written = torch.arange(40_000.0)
    written[::5000] = -1
    assert_same(tensors, TENSORS | {"layers.0.attn": written})
    assert path.read_bytes() == before


def test_a_tensor_has_a_storage_of_its_own_size(path):
    assert tlu.open_tensors(path)["layers.0.mlp"].untyped_storage().nbytes() == 12


@linux_only
def test_a_tensor_outlives_its_map_and_nothing_outlives_the_tensor(path):
    for _ in range(20):
        tensor = tlu.open_tensors(path).filter("attn")["layers.1.attn"]
    assert handles_under(path.parent) == (1, 0)
    assert torch.equal(tensor, TENSORS["layers.1.attn"])
    del tensor
    assert handles_under(path.parent) == (0, 0)
