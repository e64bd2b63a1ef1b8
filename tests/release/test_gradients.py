"""Gradients through a real model's Q4_K_M file, against transformers and PEFT on its dequantised weights."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.instruction_sets import SUPPORTED, forced

pytestmark = [pytest.mark.release, pytest.mark.hub]

# With and without a dot-product instruction, where the processor has both.
SETS = sorted({SUPPORTED[0], *{"avx2", "neon"} & set(SUPPORTED)})


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    from benchmarks.checkpoints import MEDIUM, checkpoint, prose_ids
    from benchmarks.gguf_files import gguf_file

    path, folder = gguf_file(checkpoint(MEDIUM), "Q4_K_M"), tmp_path_factory.mktemp("adapter")
    ids = torch.tensor([prose_ids(128, MEDIUM)])
    model = transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )
    rows = model.get_input_embeddings()(ids).detach().requires_grad_()
    (row_gradients,) = torch.autograd.grad(model(inputs_embeds=rows, labels=ids).loss, rows)
    adapted = peft_adapter(model, folder, r=16, lora_alpha=16, strength=0.003)
    adapted(input_ids=ids, labels=ids).loss.backward()
    return path, folder, ids, row_gradients, adapted.base_model.model


def cosine(first, second):
    return float(F.cosine_similarity(first.flatten().double(), second.flatten().double(), dim=0))


@pytest.mark.parametrize("name", SETS)
def test_an_adapters_gradients_follow_pefts(name, reference, record_property):
    path, folder, ids, _, adapted = reference
    adapter = tlu.load_adapter(folder).requires_grad_()
    with forced(name):
        (-tlu.load_model(path).score(ids, adapter=adapter).mean()).backward()
    layers = [adapted.get_submodule(module) for module in adapter]
    expected = [factor.default.weight.grad for layer in layers for factor in (layer.lora_A, layer.lora_B)]
    ours = [factor.grad for factor in adapter.parameters()]
    similarity = cosine(*(torch.cat([part.flatten() for part in parts]) for parts in (ours, expected)))
    record_property("cosine", similarity)
    assert similarity > 0.99


@pytest.mark.parametrize("name", SETS)
def test_input_gradients_follow_transformers(name, reference, record_property):
    path, _, ids, expected, _ = reference
    with forced(name):
        module = tlu.load_model(path).to_transformers()
        rows = module.get_input_embeddings()(ids).detach().requires_grad_()
        (gradients,) = torch.autograd.grad(module(inputs_embeds=rows, labels=ids).loss, rows)
    record_property("cosine", cosine(gradients, expected))
    assert cosine(gradients, expected) > 0.99
