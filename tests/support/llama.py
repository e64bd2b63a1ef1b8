"""The fixtures of one tiny Llama and its adapters, which the tests of several packages import."""

import shutil

import pytest

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.tiny import save_tiny, tiny_model
from support.tokenizers import add_tokenizer


@pytest.fixture(scope="package")
def llama():
    """transformers' model of `folder`. Shared, so a test that changes it takes a copy."""
    return tiny_model(vocab_size=280, num_hidden_layers=3)


@pytest.fixture(scope="package")
def folder(llama, tmp_path_factory):
    return add_tokenizer(save_tiny(llama, tmp_path_factory.mktemp("llama")))


@pytest.fixture
def own_folder(folder, tmp_path):
    """A copy of `folder` that a test may change."""
    return shutil.copytree(folder, tmp_path / "model")


@pytest.fixture
def model(folder, target):
    return tlu.load_model(folder, **target)


@pytest.fixture(scope="package")
def tunes(llama, tmp_path_factory):
    """Pairs of our adapter and its oracle: none, a plain LoRA, a DoRA, and one that also changes the ends."""
    settings = [
        {},
        {"use_dora": True, "r": 3},
        {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"], "r": 17},
    ]
    pairs = [(None, llama)]
    for seed, own in enumerate(settings):
        path = tmp_path_factory.mktemp("adapter")
        oracle = peft_adapter(llama, path, seed=seed, **own)
        pairs.append((tlu.load_adapter(path), oracle))
    return pairs
