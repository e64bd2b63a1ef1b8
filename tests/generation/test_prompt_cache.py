"""Reusing earlier prompts' states. The oracle is a fresh session, to the bit."""

from itertools import product

import pytest

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.parity import EXACT, random_ids
from support.steps import step_sizes
from support.tiny import save_tiny, tiny_model
from torch_lm_utils.generation.prompt_cache import PromptCache

IDS = random_ids(700)


def run(model, cache, ids, system_length=0, **settings):
    """Gives how many tokens were reused, the new ones, and the bytes of all their logits."""
    seen = []
    generation = model.session(**settings).generate(
        ids,
        max_new_tokens=5,
        ignore_eos=True,
        draft=False,
        logits_processor=lambda _, logits: seen.append(logits.numpy().tobytes()) or logits,
    )
    cache.reuse(generation.request, b"", system_length)
    with step_sizes() as sizes:
        new = generation.token_ids
    cache.keep(generation.request)
    assert sum(sizes) == generation.stats.prompt_tokens + 4
    return len(ids) - generation.stats.prompt_tokens, new, seen


@pytest.mark.parametrize(
    ("family", "quantize"),
    # A float expert's rounding depends on how many of a step's tokens choose it.
    [
        *product(["llama", "gemma3_text", "qwen3_5_text", "lfm2", "gemma4_text"], [None, "int8"]),
        ("granitemoe", "int8"),
    ],
)
def test_a_reused_state_gives_the_bits_of_a_fresh_one(family, quantize, tmp_path):
    reference = tiny_model(family, max_position_embeddings=1024)
    model = tlu.load_model(save_tiny(reference, tmp_path / "model"), quantize=quantize)
    peft_adapter(reference, tmp_path / "adapter")
    adapter, cache, reused = tlu.load_adapter(tmp_path / "adapter"), PromptCache(2**30), []
    for length in (9, 70, 70, 75, 200, 330, 515, 600, 525, 601, 150):
        for settings in (EXACT, {"adapter": adapter}):
            count, *found = run(model, cache, IDS[:length], **settings)
            assert found == list(run(model, PromptCache(0), IDS[:length], **settings)[1:]), (length, count)
        reused.append(count)
    assert reused[:2] == [0, 0] and reused[5] == (200 - 64 if model.config.recurrent_layers else 199)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text", "lfm2"])
def test_the_state_after_a_system_prompt_is_kept_and_gives_the_same_bits(family, tmp_path):
    model = tlu.load_model(save_tiny(tiny_model(family, max_position_embeddings=1024), tmp_path))
    for system, lengths in ((40, (600, 41, 90)), (200, (252, 201, 700)), (525, (530, 800, 526))):
        cache, reused = PromptCache(2**30), []
        for length in lengths:
            ids = [*IDS[:system], 5 + length % 50, *IDS[: length - system - 1]]
            count, *results = run(model, cache, ids, system)
            assert results == list(run(model, PromptCache(0), ids)[1:]), (system, length)
            reused.append(count)
        assert min(reused[1:]) >= system - 20, (system, reused)


@pytest.fixture
def native(folder):
    return tlu.load_model(folder, backend="native")


def test_a_reply_is_computed_again_and_no_other_adapter_gets_the_state(native, tunes):
    cache = PromptCache(2**30)
    _, new, _ = run(native, cache, IDS[:40], adapter=tunes[1][0])
    later = IDS[:40] + new + IDS[:30]
    assert [run(native, cache, later, adapter=tunes[i][0])[0] for i in (0, 2, 1)] == [0, 0, 39]


def test_a_shared_start_is_copied_and_a_conversation_that_goes_on_is_not(native):
    cache, other = PromptCache(2**30), IDS[:30] + IDS[300:340]
    run(native, cache, IDS[:70])
    size = cache.nbytes
    assert (run(native, cache, other)[0], cache.nbytes) == (30, 2 * size)
    assert (run(native, cache, IDS[:100])[0], run(native, cache, other + IDS[:30])[0]) == (69, 69)
    assert cache.nbytes == 2 * size


def test_what_was_used_longest_ago_leaves_the_budget(native):
    probe, prompts = PromptCache(2**30), [[i, *IDS[:40]] for i in (5, 6, 7)]
    run(native, probe, prompts[0])
    cache = PromptCache(2 * probe.nbytes)
    assert [run(native, cache, prompts[i])[0] > 0 for i in (0, 1, 0, 2, 0, 1)] == [0, 0, 1, 0, 1, 0]
    run(native, cache, IDS[:250])
    assert 0 < cache.nbytes <= 2 * probe.nbytes


def test_the_slices_of_a_cancelled_prompt_are_kept(native):
    cache, batch = PromptCache(2**30), native.batch()
    generation = batch.add(native.session(token_batch=40).generate(IDS[:200]))
    assert batch.add(native.generate([5], max_new_tokens=2, ignore_eos=True)).stop_reason == "length"
    generation.cancel()
    assert generation.stop_reason == "cancelled"
    cache.keep(generation.request)
    count, *found = run(native, cache, IDS[:200], token_batch=40)
    assert (count, *found) == (80, *run(native, PromptCache(0), IDS[:200], token_batch=40)[1:])
