import gc
import sys
import weakref

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pytest
import torch
from nbclient import NotebookClient

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.tiny import save_tiny, tiny_model

IDS = list(range(3, 13))


@pytest.fixture(scope="module")
def base():
    return tiny_model()


@pytest.fixture(scope="module")
def model(base, tmp_path_factory):
    return tlu.load_model(save_tiny(base, tmp_path_factory.mktemp("model")))


def pixels(figure):
    return np.ma.filled(figure.axes[0].images[0].get_array().astype(float), np.nan)


def key_lengths(base, ids):
    with torch.no_grad():
        cache = base(torch.tensor([ids]), use_cache=True).past_key_values
    return torch.stack([layer.keys[0].norm(dim=(0, 2)) for layer in cache.layers]).numpy()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.bfloat16, torch.float32])
def test_a_mask_looks_the_same_in_every_dtype(dtype):
    mask = tlu.MaskBuilder(2, dtype=dtype).build(3, 1, right_pad=1)
    assert pixels(tlu.plot.mask(mask[None, None])).tolist() == [[0, 1, 1, 0, 0], [0, 1, 1, 1, 0], [0] * 5]


def test_a_chunks_cache_fills_from_the_right(base, model):
    chunk = model.chunk(range(2), token_batch=10, cache_length=16)
    assert not tlu.plot.cache(chunk).axes[0].images
    chunk.run(model.embed(IDS))
    chunk.rollback(3)
    figure = tlu.plot.cache(chunk)
    np.testing.assert_allclose(pixels(figure), key_lengths(base, IDS[:7])[:2], rtol=1e-2)
    assert list(figure.axes[0].images[0].get_extent()[:2]) == [8.5, 15.5]


def test_a_sessions_cache_follows_a_rollback_across_chunks(base, model):
    session = model.session(chunks=3)
    session.feed(IDS)
    session.rollback(4)
    np.testing.assert_allclose(pixels(tlu.plot.cache(session)), key_lengths(base, IDS[:6]), rtol=1e-2)


def test_an_adapters_strength_is_the_norm_of_pefts_update(base, tmp_path):
    adapted = peft_adapter(base, tmp_path)
    figure = tlu.plot.adapter(tlu.load_adapter(tmp_path, exclude=r"1\.mlp\.up").scaled(-2))
    modules = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    layers = adapted.base_model.model.model.layers
    with torch.no_grad():
        norms = [[one.get_submodule(m).get_delta_weight("default").norm() for one in layers] for m in modules]
    expected = 2 * torch.tensor(norms).numpy()
    expected[modules.index("mlp.up_proj"), 1] = np.nan
    assert len(modules) == 7
    np.testing.assert_allclose(pixels(figure), expected, rtol=1e-4)


def test_a_modules_name_stays_text():
    name = r"$\nonsense{$"
    tensors = {f"{name}.lora_A.weight": torch.ones(2, 3), f"{name}.lora_B.weight": torch.ones(3, 2)}
    figure = tlu.plot.adapter(tlu.load_adapter(tensors, lora_scaling=1))
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert figure.axes[0].get_yticklabels()[0].get_text() == name


def test_a_figure_is_freed_and_unknown_to_pyplot():
    figure = weakref.ref(tlu.plot.mask(torch.zeros(2, 2)))
    gc.collect()
    assert figure() is None
    assert not plt.get_fignums()


def test_a_notebook_shows_each_figure_once(tmp_path):
    draw = "tlu.plot.mask(torch.zeros(2, 2))"
    cells = [
        f"import torch, torch_lm_utils as tlu\n{draw}",
        "import matplotlib.pyplot as plt\n_ = tlu.plot.mask(torch.zeros(2, 2), ax=plt.axes())",
        draw,
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook).execute(cwd=tmp_path)
    for cell in notebook.cells:
        assert sum("image/png" in output.get("data", {}) for output in cell.outputs) == 1


@pytest.mark.parametrize("name", ["mask", "cache", "adapter"])
def test_a_wrong_type_is_named(name):
    with pytest.raises(TypeError, match="str"):
        getattr(tlu.plot, name)("folder")


@pytest.mark.parametrize("shape", [(4,), (0, 4), (2, 3, 4)])
def test_a_wrong_shape_is_named(shape):
    with pytest.raises(ValueError, match="queries, keys"):
        tlu.plot.mask(torch.zeros(shape))


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        tlu.plot.mask(torch.zeros(2, 2))


def test_attention_is_the_mean_over_layers_and_heads_with_tokens_as_plain_text(model, tmp_path):
    session = model.session()
    session.feed(IDS[:7])
    weights = session.attention(IDS[7:])
    figure = tlu.plot.attention(weights, tokens=[*"abcdefg", "$\\x$", "\n", " the"])
    np.testing.assert_allclose(pixels(figure), weights.mean((0, 1)), atol=1e-6)
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["$\\\\x$", "\\n", " the"]
    figure.savefig(tmp_path / "attention.png")
    with pytest.raises(ValueError, match="must be 10 texts"):
        tlu.plot.attention(weights, tokens=IDS)
