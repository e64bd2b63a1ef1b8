import pytest

from support.tiny import save_tiny, tiny_model
from support.tokenizers import add_tokenizer


@pytest.fixture(scope="package")
def llama():
    """transformers' model of `folder`."""
    return tiny_model(vocab_size=280, num_hidden_layers=2)


@pytest.fixture(scope="package")
def folder(llama, tmp_path_factory):
    return add_tokenizer(save_tiny(llama, tmp_path_factory.mktemp("llama")))
