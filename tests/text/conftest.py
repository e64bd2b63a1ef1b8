import pytest

from support.tiny import save_tiny, tiny_model


@pytest.fixture
def folder(tmp_path):
    """A tiny model with no tokenizer yet."""
    save_tiny(tiny_model(vocab_size=320), tmp_path / "model")
    return tmp_path / "model"
