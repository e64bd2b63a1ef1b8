"""What users see of each public object in a terminal or a notebook."""

import re

import pytest
import torch

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.tiny import save_tiny, tiny_model
from support.tokenizers import add_tokenizer


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    """One of each class that users make or are given, by the way to it."""
    root, module = tmp_path_factory.mktemp("objects"), tiny_model(vocab_size=280, num_hidden_layers=1)
    model = tlu.load_model(add_tokenizer(save_tiny(module, root / "model")))
    adapter, tensors = tlu.load_adapter(peft_adapter(module, root / "peft")), tlu.open_tensors(root / "model")
    generation = model.generate("Hi", max_new_tokens=2, ignore_eos=True, logprobs=1)
    list(generation)
    return {
        "model": model,
        "config": model.config,
        "layers": model.config.layers,
        "weights": model.weights,
        "tokenizer": model.tokenizer,
        "stream": model.tokenizer.stream(),
        "session": model.session(),
        "hook": model.session().hook(0, lambda *arguments: None),
        "batch": model.batch(),
        "chunk": model.chunk(range(1), token_batch=1, cache_length=4),
        "generation": generation,
        "request": generation.request,
        "stats": generation.stats,
        "logprobs": generation.logprobs,
        "adapter": adapter,
        "update": next(iter(adapter.values())),
        "attachment": tlu.attach(module, adapter),
        "tensors": tensors,
        "spec": tensors.spec("model.norm.weight"),
        "report": tlu.external.save(tensors, root / "store/a.json"),
        "loaded": tlu.external.load(root / "store/a.json"),
        "mask": tlu.MaskBuilder(4),
        "rotary": tlu.RotaryTable(4, 8),
        "vision": tlu.VisionData(torch.zeros(1, 2, 54)),
        "audio": tlu.AudioData(torch.zeros(1, 2, 54)),
        "info": tlu.info(),
    }


def test_every_object_says_what_it_holds_in_a_screenful(objects):
    texts = {name: repr(value) for name, value in objects.items()}
    assert not {name: text for name, text in texts.items() if re.search(" at 0x", text) or len(text) > 2500}
    assert texts["tokenizer"].startswith("Tokenizer(280 tokens, texts end with ['")


def test_every_public_class_has_a_repr():
    classes = [value for value in vars(tlu).values() if isinstance(value, type)]
    assert not [cls for cls in classes if cls.__repr__ is object.__repr__]


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("name", ["adapter", "tensors", "weights", "loaded"])
def test_tab_completes_paths_and_names(name, objects):
    completer = pytest.importorskip("IPython.core.completer")
    line = f"{name}['model.layers.0.self_attn.q_"
    _, matches = completer.IPCompleter(namespace=objects, use_jedi=False).complete(line_buffer=line)
    assert any("q_proj" in match for match in matches) and not any("k_proj" in match for match in matches)
