"""`new_adapter`, and an adapter's factors as parameters."""

from copy import deepcopy

import peft
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.tiny import reference_logits, save_tiny, tiny_model

IDS = list(range(0, 131, 7))


def randomized(adapter):
    torch.manual_seed(0)
    with torch.no_grad():
        for update in adapter.values():
            update.b.normal_(std=0.1)
    return adapter


def last_logits(model, adapter=None):
    return model.session(adapter=adapter, cache_dtype=torch.float32).feed(IDS)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    reference = tiny_model()
    return reference, tlu.load_model(save_tiny(reference, tmp_path_factory.mktemp("llama")))


def test_a_new_adapter_has_pefts_modules_and_changes_nothing(llama, tmp_path):
    reference, model = llama
    peft_adapter(reference, tmp_path, r=16)
    expected = {path: (update.a.shape, update.b.shape) for path, update in tlu.load_adapter(tmp_path).items()}
    for target in (model, reference):
        adapter = tlu.new_adapter(target)
        assert {path: (update.a.shape, update.b.shape) for path, update in adapter.items()} == expected
        assert [id(p) for p in adapter.parameters()] == [id(f) for u in adapter.values() for f in u.factors]
        assert all(factor.requires_grad and factor.is_leaf for factor in adapter.parameters())
        torch.testing.assert_close(last_logits(model, adapter), last_logits(model))


@pytest.mark.parametrize(
    "family", ["phi3", "granitemoe", "qwen3_5_moe_text", "lfm2_moe", "lfm3", "gemma4_text", "qwen3_5"]
)
def test_peft_loads_it(family, tmp_path):
    reference = tiny_model(family)
    model = tlu.load_model(save_tiny(reference, tmp_path / "model"))
    adapter = randomized(tlu.new_adapter(model, rank=3, alpha=5))
    adapter.save(tmp_path / "adapter")
    expected = reference_logits(
        peft.PeftModel.from_pretrained(deepcopy(reference), tmp_path / "adapter"), IDS
    )
    torch.testing.assert_close(last_logits(model, adapter), expected[-1], atol=1e-3, rtol=0)
    assert not torch.allclose(expected, reference_logits(reference, IDS), atol=0.1)
    if family not in ("gemma4_text", "qwen3_5"):  # Unused projections, and a vision tower.
        assert set(tlu.new_adapter(reference)) == set(adapter)


def test_a_loaded_adapter_trains_under_attach_as_in_peft(llama, tmp_path):
    reference, ids = deepcopy(llama[0]).requires_grad_(False), torch.tensor([IDS])
    expected = peft_adapter(reference, tmp_path)
    adapter = tlu.load_adapter(tmp_path).requires_grad_()
    with tlu.attach(reference, adapter):
        for module, parameters in ((expected, expected.parameters()), (reference, adapter.parameters())):
            optimizer = torch.optim.SGD(parameters, 0.05)
            for _ in range(3):
                optimizer.zero_grad()
                module(input_ids=ids, labels=ids).loss.backward()
                optimizer.step()
        logits = reference_logits(reference, IDS)
    torch.testing.assert_close(logits, reference_logits(expected, IDS), atol=1e-3, rtol=0)


@pytest.mark.parametrize("fused", [False, True])
def test_sessions_and_saves_see_every_step(fused, llama, tmp_path):
    reference, model = llama
    adapter, ids = tlu.new_adapter(model, rank=2), torch.tensor([IDS])
    optimizer = torch.optim.AdamW(adapter.parameters(), 0.02, fused=fused)
    session = model.session(adapter=adapter, cache_dtype=torch.float32)
    session.feed(IDS)
    with tlu.attach(reference, adapter):
        for _ in range(2):
            reference(input_ids=ids, labels=ids).loss.backward(inputs=list(adapter.parameters()))
            optimizer.step()
            session.rollback(1)
            stepped = session.feed(IDS[-1:])
            adapter.save(tmp_path)
            saved, merged = last_logits(model, tlu.load_adapter(tmp_path)), last_logits(model.merged(adapter))
            for logits in (stepped, last_logits(model, adapter), saved, merged):
                assert not logits.requires_grad
                torch.testing.assert_close(logits, reference_logits(reference, IDS)[-1], atol=1e-3, rtol=0)


def test_it_fits_any_module():
    module = nn.Sequential(nn.Embedding(9, 4), Conv1D(6, 4), nn.LayerNorm(6), nn.Linear(6, 3))
    with torch.inference_mode():
        adapter = tlu.new_adapter(module, rank=2, alpha=8)
    assert {path: (u.shape, u.scale) for path, u in adapter.items()} == {"1": ((6, 4), 4), "3": ((3, 6), 4)}
    with tlu.attach(module, adapter):
        module(torch.arange(9)).square().sum().backward()
    assert all(update.b.grad.any() for update in adapter.values())
    assert not any(factor.requires_grad for factor in adapter.requires_grad_(False).parameters())


def test_filters_and_seed(llama):
    first, again, other = (
        tlu.new_adapter(llama[1], include="mlp", exclude="down", layers=2, seed=seed) for seed in (1, 1, 2)
    )
    assert list(first) == ["model.layers.2.mlp.gate_proj", "model.layers.2.mlp.up_proj"]
    assert first.fingerprint == again.fingerprint != other.fingerprint


def test_refusals(llama, tmp_path):
    reference, model = llama
    for arguments in ({"rank": 0}, {"rank": 5000}, {"alpha": 0}, {"alpha": float("nan")}, {"include": "zz"}):
        with pytest.raises(ValueError, match=next(iter(arguments))):
            tlu.new_adapter(model, **arguments)
    with pytest.raises(TypeError, match="Model or an nn"):
        tlu.new_adapter("a-folder")
    with pytest.raises(tlu.AdapterError, match="no linear layer"):
        tlu.new_adapter(nn.ReLU())
    peft_adapter(reference, save_tiny(reference, tmp_path))
    with pytest.raises(tlu.AdapterError, match="adapter in its folder"):
        tlu.new_adapter(tlu.load_model(tmp_path))
