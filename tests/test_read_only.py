"""An assignment that would do nothing is refused."""

import pytest
import torch

import torch_lm_utils as tlu
from support.tiny import save_tiny, tiny_model
from support.tokenizers import add_tokenizer


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    oracle = tiny_model(vocab_size=280, num_hidden_layers=1)
    folder = add_tokenizer(save_tiny(oracle, tmp_path_factory.mktemp("model")))
    model, prefix = tlu.load_model(folder), "model.layers.0.mlp.up_proj"
    factors = {f"{prefix}.lora_A.weight": torch.ones(2, 3), f"{prefix}.lora_B.weight": torch.ones(3, 2)}
    adapter = tlu.load_adapter(factors, lora_scaling=1)
    return {
        "model": model,
        "tokenizer": model.tokenizer,
        "session": model.session(),
        "generation": model.generate([5]),
        "batch": model.batch(),
        "chunk": model.chunk(range(1), token_batch=2, cache_length=4),
        "mask": tlu.MaskBuilder(4),
        "rotary": tlu.RotaryTable(8, 16),
        "vision": tlu.VisionData(torch.ones(1, 2, 3)),
        "config": model.config,
        "adapter": adapter,
        "update": adapter[prefix],
        "weights": model.weights,
        "tensors": tlu.open_tensors(folder),
    }


@pytest.mark.parametrize(
    "attribute",
    [
        "model.adapter",
        "tokenizer.chat_template",
        "tokenizer.eos_token_ids",
        "session.adapter",
        "generation.temperature",
        "batch.generations",
        "chunk.adapter",
        "chunk.token_batch",
        "mask.dtype",
        "rotary.frequencies",
        "vision.embeddings",
        "config.max_length",
        "adapter.scale",
        "update.scale",
        "weights.adapter",
        "tensors.metadata",
    ],
)
def test_an_assignment_raises_and_changes_nothing(objects, attribute):
    kind, name = attribute.split(".")
    value = object()
    with pytest.raises(AttributeError, match=name):
        setattr(objects[kind], name, value)
    assert getattr(objects[kind], name, None) is not value


def test_a_method_can_be_patched(objects, monkeypatch):
    monkeypatch.setattr(objects["mask"], "build", lambda: "patched")
    assert objects["mask"].build() == "patched"
