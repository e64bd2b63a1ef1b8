"""Every family and layout of checkpoint against transformers."""

from functools import cache

import pytest
import torch

import torch_lm_utils as tlu
from support.adapters import EXPERTS_AND_ROUTERS, peft_adapter
from support.parity import EXACT, assert_close, mean_kl, random_ids
from support.tiny import FAMILIES, reference_logits, save_tiny, tiny_model

IDS = random_ids(48)
family_model = cache(tiny_model)


def prefill_then_decode(model, **options):
    session = model.session(**EXACT, **options)
    prefill = session.feed(IDS[:19], all_logits=True)
    return torch.cat([prefill, torch.stack([session.feed([token]) for token in IDS[19:]])])


@pytest.mark.parametrize("spelling", ["new", "old"])
@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_through_prefill_and_decode_past_its_window(family, spelling, target, tmp_path):
    reference = family_model(family)
    model = tlu.load_model(save_tiny(reference, tmp_path, spelling=spelling), **target)
    assert model.backend == target.get("backend", "torch")
    assert_close(prefill_then_decode(model, token_batch=7, chunks=2), reference_logits(reference, IDS))


@pytest.mark.parametrize("family", FAMILIES)
def test_family_takes_a_peft_adapter(family, target, tmp_path):
    model = tlu.load_model(save_tiny(family_model(family), tmp_path / "model"), **target)
    settings = {"target_modules": r".*((text|language)_model|model\.model|^model)\.layers.*_proj"}
    if "moe" in family:
        settings["target_parameters"] = EXPERTS_AND_ROUTERS
    oracle = peft_adapter(family_model(family), tmp_path / "adapter", **settings)
    adapter, expected = tlu.load_adapter(tmp_path / "adapter"), reference_logits(oracle, IDS)
    assert (expected - reference_logits(family_model(family), IDS)).abs().max() > 0.1
    for token_batch, chunks in [(1, 4), (7, 2), (None, 1)]:
        assert_close(
            prefill_then_decode(model, adapter=adapter, token_batch=token_batch, chunks=chunks), expected
        )


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = {"rope_theta": 500.0, "original_max_position_embeddings": 32}
VARIANTS = {
    "tied": {"tie_word_embeddings": True},
    "no biases": {"attention_bias": False, "mlp_bias": False},
    "one KV head": {"num_key_value_heads": 1},
    "no grouping": {"num_key_value_heads": 6},
    "300 query heads for a KV head": {
        "num_attention_heads": 300,
        "num_key_value_heads": 1,
        "hidden_size": 300,
        "head_dim": 2,
    },
    "smallest": {"hidden_size": 6, "intermediate_size": 1, "head_dim": 2},
    "over a tile": {"hidden_size": 138, "intermediate_size": 259, "head_dim": 66, "vocab_size": 517},
    "linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}},
    "llama3": {"rope_parameters": {"rope_type": "llama3", **LLAMA3, **TRAINED}},
    "yarn": {"rope_parameters": {"rope_type": "yarn", "factor": 8.0, **TRAINED}},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_llama_variant(variant, target, tmp_path):
    reference = tiny_model(num_hidden_layers=2, **VARIANTS[variant])
    model = tlu.load_model(save_tiny(reference, tmp_path), **target)
    assert_close(prefill_then_decode(model), reference_logits(reference, IDS))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_are_computed_in_float32(dtype, target, tmp_path):
    reference = tiny_model()
    model = tlu.load_model(save_tiny(reference, tmp_path, dtype=dtype), **target)
    assert_close(prefill_then_decode(model), reference_logits(reference, IDS))


@pytest.mark.parametrize("chunks", [1, 2, 3])
@pytest.mark.parametrize("token_batch", [1, 7, 128, 1000])
def test_results_do_not_depend_on_the_token_batch_or_the_chunks(model, tunes, token_batch, chunks):
    adapter, oracle = tunes[1]
    ids = random_ids(140)
    session = model.session(adapter=adapter, token_batch=token_batch, chunks=chunks, **EXACT)
    assert_close(session.feed(ids, all_logits=True), reference_logits(oracle, ids))


@pytest.mark.parametrize(("dtype", "bound"), [(None, 1e-4), (torch.bfloat16, 1e-3)])
def test_16_bit_cache_is_close(model, llama, dtype, bound):
    logits = model.session(cache_dtype=dtype).feed(IDS, all_logits=True)
    assert logits.dtype == torch.float32
    assert mean_kl(logits, reference_logits(llama, IDS)) < bound


def test_embed_and_head_are_the_two_ends(model, tunes):
    for adapter, oracle in tunes:
        with torch.no_grad():
            assert_close(model.embed(IDS, adapter=adapter), oracle.get_input_embeddings()(torch.tensor(IDS)))
        hidden = model.session(adapter=adapter, **EXACT).hidden_states(IDS, layers=[-1])
        assert_close(model.head(hidden, adapter=adapter), reference_logits(oracle, IDS)[None])
        assert_close(model.head(hidden[0, -1], adapter=adapter), reference_logits(oracle, IDS)[-1])
    assert model.head(model.embed([])).shape == (0, 280)


def test_long_context_model_allocates_only_what_it_uses(target, tmp_path):
    reference = tiny_model(max_position_embeddings=2**24, num_hidden_layers=1)
    session = tlu.load_model(save_tiny(reference, tmp_path), **target).session(**EXACT)
    ids = random_ids(400)
    logits = [session.feed(ids[start : start + 50], all_logits=True) for start in range(0, 400, 50)]
    assert_close(torch.cat(logits), reference_logits(reference, ids))
    assert len(session._sequence.cursor.state.caches[0].slots) < 2 * len(ids)


def test_torch_defaults_and_modes_change_nothing(folder, llama, target):
    expected = reference_logits(llama, IDS)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            session = tlu.load_model(folder, **target).session(**EXACT)
            session.feed(IDS[:20])
        logits = session.feed(IDS[20:], all_logits=True)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(logits, expected[20:])
