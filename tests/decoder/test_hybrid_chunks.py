"""Chunks of layers that are recurrent, borrow a cache, or take per-layer inputs."""

import copy
import random
import re
from unittest import mock

import pytest
import torch

import torch_lm_utils as tlu
from support.chunks import random_rows, run_all, run_padded
from support.parity import assert_close, random_ids
from support.tiny import HYBRID_FAMILIES, WRAPPERS, reference_logits, save_tiny, tiny_model
from torch_lm_utils.decoder.state import State

EXACT = {"cache_length": 256, "cache_dtype": torch.float32}


def run_ids(model, chunks, ids, side):
    hidden = model.embed(ids).cpu()
    per_layer = model.per_layer_inputs(ids).cpu() if model.config.per_layer_inputs else None
    for chunk in chunks:
        hidden = run_padded(chunk, hidden, side, per_layer)
    return model.head(hidden).cpu()


@pytest.mark.parametrize("family", [family for family in HYBRID_FAMILIES if family not in WRAPPERS])
def test_any_run_padding_swap_rollback_and_copy_matches_one_pass(saved, target, family):
    (oracle, folder), rng = saved(family), random.Random(0)
    model, held = tlu.load_model(folder, **target), []
    cuts = [range(4)] if family == "gemma4_text" else [range(1), range(1, 3), range(3, 4)]
    chunks = [model.chunk(layers, token_batch=9, **EXACT) for layers in cuts]
    for action in rng.choices(["run", "swap", "rollback", "copy", "reset"], [24, 5, 8, 2, 1], k=60):
        if action == "run":
            ids = random_ids(min(rng.randint(0, chunks[0].token_batch), 256 - len(held)), rng.random())
            logits, held = run_ids(model, chunks, ids, "right" if held else "left"), held + ids
            if ids:
                assert_close(logits, reference_logits(oracle, held)[-len(ids) :])
        elif action == "copy":
            chunks = copy.deepcopy(chunks)
        else:
            count = len(held) if action == "reset" else rng.randint(0, min(len(held), rng.choice([3, 90])))
            size, held = rng.choice([1, 9, 70]), held if action == "swap" else held[: len(held) - count]
            for chunk in chunks:
                chunk.set_token_batch(size) if action == "swap" else chunk.rollback(count)


def test_the_first_layers_of_gemma_4_can_be_a_chunk_of_their_own(tmp_path):
    oracle, ids = tiny_model("gemma4_text", num_hidden_layers=6, num_kv_shared_layers=2), random_ids(20)
    model = tlu.load_model(save_tiny(oracle, tmp_path))
    chunks = [model.chunk(layers, token_batch=24, **EXACT) for layers in (range(2), range(2, 6))]
    assert_close(run_ids(model, chunks, ids, "left"), reference_logits(oracle, ids))
    with pytest.raises(tlu.UnsupportedError, match=r"4 borrows the cache of layer 2.*Keep range\(2, 6\)"):
        model.chunk(range(3, 6), token_batch=4, **EXACT)
    for given in (None, torch.ones(24, 2, 10)):
        with pytest.raises(ValueError, match=r"per_layer_inputs must be \[24, 6, 10\]"):
            chunks[0].run(torch.ones(24, 54), given)
    assert chunks[0].token_index == 20


def test_media_rows_go_through_a_chunk_with_the_padding_token_s_per_layer_embeddings(saved, target):
    (oracle, folder), ids = saved("gemma4_text"), torch.tensor([9, 3, 3, 20])
    model = tlu.load_model(folder, **target)
    hidden = model.embed(ids).cpu()
    hidden[1:3] = random_rows(2)
    with torch.no_grad():
        per_layer = oracle.model.embed_tokens_per_layer(ids).view(1, 4, 4, 10)
        expected = oracle(inputs_embeds=hidden[None], per_layer_inputs=per_layer).logits[0]
    chunk = model.chunk(range(4), token_batch=4, **EXACT)
    assert_close(model.head(chunk.run(hidden, model.per_layer_inputs(ids, embeddings=hidden))), expected)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm3"])
def test_any_part_of_the_last_run_can_be_undone_and_a_refusal_says_how_far_one_can_go(saved, family):
    model = tlu.load_model(saved(family)[1])
    chunk = model.chunk(range(4), token_batch=50, cache_length=6, cache_dtype=torch.float32)
    rows = model.embed(random_ids(250))
    outputs = torch.cat([chunk.run(batch) for batch in rows.split(50)])
    with pytest.raises(ValueError, match="can go back at most") as refusal:
        chunk.rollback(240)
    for count in (1, 17, 50, int(re.search(r"at most (\d+)", str(refusal.value))[1])):
        twin = copy.copy(chunk)
        twin.rollback(count)
        assert_close(run_padded(twin, rows[-count:][:50]), outputs[-count:][:50])


@pytest.mark.parametrize("runs", [3, 4, 5, 6])
def test_the_last_run_can_be_undone_piece_by_piece_in_another_token_batch(saved, runs):
    oracle, folder = saved("qwen3_5_text")
    model, ids = tlu.load_model(folder), random_ids(40 * runs)
    chunk, rows = model.chunk(range(2), token_batch=40, cache_length=6), model.embed(ids)
    run_all(chunk, rows)
    chunk.set_token_batch(1)
    for count in (10, 5, 25):
        chunk.rollback(count)
    with torch.no_grad():
        expected = oracle(torch.tensor([ids]), output_hidden_states=True).hidden_states[2][0]
    assert_close(chunk.run(rows[-40:-39])[0], expected[-40])


def test_an_interrupt_at_the_end_of_a_run_leaves_rollbacks_exact(saved):
    oracle, folder = saved("lfm2")
    model, ids, advance = tlu.load_model(folder), random_ids(27), State.advance
    chunk = model.chunk(range(4), token_batch=9, **EXACT)
    run_all(chunk, model.embed(ids[:18]))

    def interrupted(state, count):
        advance(state, count)
        raise KeyboardInterrupt

    with mock.patch.object(State, "advance", interrupted), pytest.raises(KeyboardInterrupt):
        chunk.run(model.embed(ids[18:]))
    chunk.rollback(chunk.token_index - 12)
    assert_close(run_ids(model, [chunk], ids[12:21], "right"), reference_logits(oracle, ids)[12:21])


def test_cache_needs_a_layer_where_layers_differ(saved):
    oracle, folder = saved("qwen3_5_text")
    model, ids = tlu.load_model(folder), random_ids(5)
    chunk = model.chunk(range(4), token_batch=5, **EXACT)
    chunk.run(model.embed(ids))
    with torch.no_grad():
        theirs = next(
            own for own in oracle(torch.tensor([ids]), use_cache=True).values() if hasattr(own, "layers")
        )
    assert_close(chunk.cache(2)[0], theirs.layers[2].keys[0])
    with pytest.raises(ValueError, match=r"among \[2\]"):
        chunk.cache()


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm3", "gemma4_text", "gemma4_unified_text"])
def test_a_program_carries_the_state_past_padding_and_a_rollback(saved, family):
    (oracle, folder), ids = saved(family), random_ids(20)
    model = tlu.load_model(folder)
    program = model.chunk(range(4), token_batch=9, **EXACT).export()
    chunk = model.chunk(range(4), token_batch=9, **EXACT, programs={9: program})
    logits = [
        run_ids(model, [chunk], ids[:7], "left"),
        run_ids(model, [chunk], [*ids[7:12], 5, 6], "right")[:5],
    ]
    chunk.rollback(2)
    logits.append(run_ids(model, [chunk], ids[12:], "right"))
    assert_close(torch.cat(logits), reference_logits(oracle, ids))
