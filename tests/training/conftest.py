import json

import pytest

import torch_lm_utils as tlu
from support.tiny import save_tiny, tiny_model
from support.tokenizers import add_tokenizer


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """Makes a tiny model with a tokenizer. It gives the model, its oracle and its folder."""

    def make(*, edit=lambda reference: None, eos=None, tied=False, **tokenizer_config):
        reference = tiny_model(vocab_size=290, num_hidden_layers=2, tie_word_embeddings=tied)
        edit(reference.requires_grad_(False))
        folder = add_tokenizer(save_tiny(reference, tmp_path_factory.mktemp("talker")), **tokenizer_config)
        if eos:
            for name in ("config.json", "generation_config.json"):
                fields = json.loads((folder / name).read_text())
                (folder / name).write_text(json.dumps(fields | {"eos_token_id": eos}))
        return tlu.load_model(folder), reference, folder

    return make


@pytest.fixture(scope="session")
def chatml(talker):
    return talker()
