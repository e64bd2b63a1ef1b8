from functools import cache

import pytest

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.tiny import save_tiny, tiny_model


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives a family's transformers model, and the folder of its checkpoint."""

    @cache
    def make(family="llama"):
        oracle = tiny_model(family, max_position_embeddings=2048)
        return oracle, save_tiny(oracle, tmp_path_factory.mktemp(family))

    return make


@pytest.fixture(scope="session")
def adapted(saved, tmp_path_factory):
    """Gives a PEFT model with these settings on top of `saved(family)`, and the same adapter as ours."""

    def make(family="llama", **settings):
        folder = tmp_path_factory.mktemp("adapter")
        return peft_adapter(saved(family)[0], folder, **settings), tlu.load_adapter(folder)

    return make
