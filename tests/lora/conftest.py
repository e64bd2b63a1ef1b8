from copy import deepcopy

import pytest
import torch

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.tiny import reference_logits, tiny_model


@pytest.fixture(scope="package")
def llama():
    """Shared, so a test that changes it takes a copy."""
    return tiny_model(num_hidden_layers=3)


@pytest.fixture(scope="package")
def trained(llama, tmp_path_factory):
    """The folder of a plain LoRA on all of `llama`'s projections, and PEFT's model of it."""
    folder = tmp_path_factory.mktemp("trained")
    return folder, peft_adapter(llama, folder)


@pytest.fixture
def assert_acts_like():
    """Asserts that an adapter on a transformers model gives the logits of `expected`, and not the model's."""

    def check(adapter, model, expected, atol=1e-4):
        ids, adapted = list(range(0, 131, 7)), deepcopy(model)
        tlu.attach(adapted, adapter)
        logits = reference_logits(adapted, ids)
        torch.testing.assert_close(logits, reference_logits(expected, ids), atol=atol, rtol=0)
        assert (logits - reference_logits(model, ids)).abs().max() > 0.05

    return check
