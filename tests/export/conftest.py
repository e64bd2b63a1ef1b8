from functools import cache
from types import SimpleNamespace

import pytest

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.exports import SHAPE
from support.tiny import save_tiny, tiny_model
from support.tokenizers import add_tokenizer


@pytest.fixture(scope="package", autouse=True)
def private_cache(tmp_path_factory):
    """An export notes its origin in torch's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="package")
def original(tmp_path_factory):
    """A checkpoint of two layers, its oracle, and pairs of an adapter and its oracle: none, and two."""
    root, oracle = (
        tmp_path_factory.mktemp("à b"),
        tiny_model(vocab_size=280, num_hidden_layers=2, tie_word_embeddings=True),
    )
    folder, tunes = add_tokenizer(save_tiny(oracle, root / "model")), [(None, oracle)]
    for seed, settings in enumerate(
        [{}, {"target_modules": ["v_proj", "down_proj", "embed_tokens", "lm_head"], "r": 3}]
    ):
        adapted = peft_adapter(oracle, root / str(seed), seed=seed, **settings)
        tunes.append((tlu.load_adapter(root / str(seed)), adapted))
    return SimpleNamespace(folder=folder, oracle=oracle, tunes=tunes, adapter=root / "0")


@pytest.fixture(scope="package")
def exported(original, tmp_path_factory):
    """Gives the folder of `original` for a runtime, in two chunks and with LoRA inputs."""

    @cache
    def make(runtime):
        folder = tmp_path_factory.mktemp(runtime) / "à b"
        tlu.load_model(original.folder).export(folder, runtime=runtime, **SHAPE, chunks=2, lora_rank=4)
        return folder

    return make
