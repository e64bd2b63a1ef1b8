from types import SimpleNamespace

import pytest
import torch

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.parity import scripted
from support.serving import serving
from support.structure import TEMPLATE_WITH_CALLS
from support.tiny import save_tiny, tiny_model
from support.tokenizers import add_tokenizer
from torch_lm_utils.server import bodies


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    """A model's `folder`, the `model`, and by name its `adapters` and their `oracles`."""
    root, base = tmp_path_factory.mktemp("served"), tiny_model(vocab_size=280, max_position_embeddings=512)
    folder = add_tokenizer(save_tiny(base, root / "model"), chat_template=TEMPLATE_WITH_CALLS)
    oracles = {"owner/base": base, "tuned": peft_adapter(base, root / "tuned")}
    adapters = {"owner/base": None, "tuned": tlu.load_adapter(root / "tuned")}
    model = tlu.load_model(folder, backend="native")
    return SimpleNamespace(folder=folder, model=model, adapters=adapters, oracles=oracles)


@pytest.fixture(scope="package")
def client(tiny):
    with serving(tiny.model, tiny.adapters, cache_dtype=torch.float32) as client:
        yield client


@pytest.fixture
def processing(monkeypatch):
    """Call it with a function that gives a logits processor, for each generation from now on."""
    choice = bodies.Body.choice

    def use(make):
        def with_processor(body, index, new_session, defaults):
            return choice(body, index, new_session, defaults | {"logits_processor": make()})

        monkeypatch.setattr(bodies.Body, "choice", with_processor)

    return use


@pytest.fixture
def say(tiny, processing):
    """Call it with the text that the model will reply with."""
    encode = tiny.model.tokenizer.encode
    return lambda text: processing(lambda: scripted([*encode(text, add_special_tokens=False), 2]))
