"""Editing an adapter's tensors in place."""

from contextlib import nullcontext
from copy import deepcopy

import pytest
import torch

import torch_lm_utils as tlu
from support.adapters import factors, peft_adapter
from support.tiny import reference_logits

IDS = list(range(0, 131, 7))
MODES = [nullcontext, torch.inference_mode]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "derive", [lambda x: x, lambda x: x + x, lambda x: x.filter("mlp").scaled(2), deepcopy]
)
def test_an_edit_shows_in_the_revision_the_fingerprint_and_the_report(derive, mode, trained):
    with mode():
        adapter = derive(tlu.load_adapter(trained[0]))
        revision, fingerprint = adapter._revision, adapter.fingerprint
        assert "zero" not in repr(adapter) and adapter._revision == revision
        adapter["model.layers.1.mlp.up_proj"].b[:].zero_()
        assert adapter._revision != revision and adapter.fingerprint != fingerprint
        assert "all zero (untrained?) in 1 modules" in repr(adapter)


@pytest.mark.parametrize("mode", MODES)
def test_an_attached_adapter_follows_an_edit(mode, llama, tmp_path):
    """DoRA's gains are computed when it is attached, so they could go stale."""
    expected = peft_adapter(llama, tmp_path, use_dora=True)
    model = deepcopy(llama)
    with mode():
        adapter = tlu.load_adapter(tmp_path)
        handle = tlu.attach(model, adapter)
        reference_logits(model, IDS)
        for path, (_, b, _) in factors(expected).items():
            b *= -2
            adapter[path].b.mul_(-2)
        torch.testing.assert_close(
            reference_logits(model, IDS), reference_logits(expected, IDS), atol=1e-4, rtol=0
        )
        assert tlu.attach(model, adapter) is handle
    handle.remove()
    assert torch.equal(reference_logits(model, IDS), reference_logits(llama, IDS))
    assert not model._forward_pre_hooks
