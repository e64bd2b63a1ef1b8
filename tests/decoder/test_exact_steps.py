"""A token's logits are the same to the bit in any short native step, which is what drafts stand on."""

import itertools

import pytest
import torch

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.instruction_sets import SUPPORTED, forced
from support.parity import random_ids
from support.tiny import save_tiny, tiny_model

PROMPT, IDS = random_ids(240), random_ids(180, seed=1)
CASES = {
    "llama": {"num_attention_heads": 18, "num_key_value_heads": 1},
    "mistral": {"sliding_window": 150},
    "gemma2": {},
    "granitemoe": {},
    "qwen3_5_moe_text": {},
    "gemma4_text": {},
    "lfm3": {},
}


def logits_in_steps(model, sizes, **options):
    session, logits = model.session(**options), []
    session.feed(PROMPT)
    for size in itertools.cycle(sizes):
        if not (ids := IDS[session.position - len(PROMPT) :][:size]):
            return torch.cat(logits)
        logits.append(session.feed(ids)[None] if size == 1 else session.feed(ids, all_logits=True))


def assert_exact(model, **options):
    assert torch.equal(
        logits_in_steps(model, [8, 5, 2, 7, 3, 6, 4], **options), logits_in_steps(model, [1], **options)
    )


def saved_tiny(family, folder):
    reference = tiny_model(family, max_position_embeddings=512, **CASES[family])
    return reference, save_tiny(reference, folder, dtype=torch.bfloat16)


@pytest.mark.parametrize("family", CASES)
def test_in_every_kind_of_layer_with_and_without_an_adapter(family, tmp_path):
    reference, folder = saved_tiny(family, tmp_path / "model")
    peft_adapter(reference, tmp_path / "adapter")
    assert_exact(tlu.load_model(folder, backend="native"), adapter=tlu.load_adapter(tmp_path / "adapter"))
    assert_exact(tlu.load_model(folder, backend="native", quantize="int4"))


@pytest.mark.parametrize("name", SUPPORTED)
def test_on_every_instruction_set_while_a_session_slides(name, tmp_path):
    with forced(name):
        model = tlu.load_model(saved_tiny("llama", tmp_path)[1], backend="native")
    assert_exact(model, max_length=131, slide=True)
