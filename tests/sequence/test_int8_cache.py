"""`cache_dtype=torch.int8`, against transformers with keys and values that are rounded the same way."""

import copy
from pathlib import Path

import pytest
import torch
import transformers
from transformers.masking_utils import eager_mask

import torch_lm_utils as tlu
from support.instruction_sets import SUPPORTED, forced
from support.parity import EXACT, assert_close, mean_kl, random_ids
from support.steps import step_sizes
from support.tiny import reference_logits, save_tiny, tiny_model
from torch_lm_utils.generation.prompt_cache import PromptCache

INT8 = {"cache_dtype": torch.int8}
IDS = random_ids(420)


def rounded(heads):
    """What is left of keys or values `[..., head_dim]` in the cache."""
    span = heads.shape[-1] & -heads.shape[-1]
    transform = (
        torch.tensor([[(-1) ** (i & j).bit_count() for i in range(span)] for j in range(span)]) / span**0.5
    )
    spread = (heads.unflatten(-1, (-1, span)) @ transform).flatten(-2)
    scales = (spread.abs().amax(-1, keepdim=True) / 127).bfloat16().float()
    return (((spread / scales).round() * scales).unflatten(-1, (-1, span)) @ transform).flatten(-2)


def rounded_logits(oracle, ids):
    def attention(module, query, key, value, *arguments, **options):
        eager = transformers.models.llama.modeling_llama.eager_attention_forward
        return eager(module, query, rounded(key), rounded(value), *arguments, **options)

    transformers.AttentionInterface.register("int8_cache", attention)
    transformers.AttentionMaskInterface.register("int8_cache", eager_mask)
    oracle = copy.deepcopy(oracle)
    oracle.set_attn_implementation("int8_cache")
    return reference_logits(oracle, ids)


def all_logits(model, ids, **options):
    """Through a long step, a short one and single tokens."""
    session = model.session(**options)
    return torch.cat([session.feed(part, all_logits=True) for part in (ids[:-9], ids[-9:-4], *zip(ids[-4:]))])


def assert_costs_as_rounding(model, oracle, ids):
    """The kernels round queries and the softmax's weights too."""
    expected = reference_logits(oracle, ids)
    cost = mean_kl(rounded_logits(oracle, ids), expected)
    assert cost / 2 < mean_kl(all_logits(model, ids, **INT8), expected) < 2.5 * cost


def test_its_error_is_that_of_rounding_keys_and_values(llama, folder, target):
    assert_costs_as_rounding(tlu.load_model(folder, **target), llama, IDS[:200])


def test_rollbacks_forks_and_files_go_on_to_the_bit(model, tmp_path):
    session = model.session(max_length=20, slide=True, keep_first=3, token_batch=33, **INT8)
    session.feed(IDS[:400])
    session.save(tmp_path / "session")
    fork, restored, expected = session.fork(), model.restore(tmp_path / "session"), session.feed([9])
    session.feed(IDS[:30])
    session.rollback(31)
    for twin in (session, fork, restored):
        with step_sizes() as sizes:
            assert torch.equal(twin.feed([9]), expected)
        assert sizes == [1]
    exact = model.session(max_length=20, slide=True, keep_first=3, **EXACT)
    assert mean_kl(expected, exact.feed([*IDS[:400], 9])) < 1e-3


def test_it_takes_about_half_the_memory(model):
    def nbytes(dtype):
        session = model.session(cache_dtype=dtype)
        session.feed(IDS[:100])
        return session._sequence.cursor.state.nbytes

    assert nbytes(torch.int8) / nbytes(torch.float16) == (20 + 2) / (2 * 20)


def test_attention_weights_are_close_to_the_exact_ones(model):
    weights, exact = (model.session(**options).attention(IDS[:30]) for options in (INT8, EXACT))
    assert_close(weights, exact, 0.03)
    assert_close(weights.sum(-1), torch.ones(weights.shape[:-1]), 1e-5)


def test_torch_computes_on_the_rounded_entries(llama, folder):
    """Now and then, a value lies so near the middle of two codes that each side takes another."""
    ours, theirs = (
        all_logits(tlu.load_model(folder, backend="torch"), IDS[:40], **INT8),
        rounded_logits(llama, IDS[:40]),
    )
    assert mean_kl(ours, theirs) < mean_kl(theirs, reference_logits(llama, IDS[:40])) / 4


def test_a_chunk_gives_its_entries_as_floats_and_refuses_programs(model):
    rows, shape = model.embed(IDS[:4]), {"token_batch": 4, "cache_length": 8}
    chunk, exact = (model.chunk(range(1), **shape, **options) for options in (INT8, EXACT))
    assert chunk.cache(0)[0].shape == (2, 0, 20)
    assert_close(chunk.run(rows), exact.run(rows), 0.05)
    for entries, expected in zip(chunk.cache(), exact.cache(), strict=True):
        assert_close(entries, rounded(expected.cpu()), 1e-5)
    for call in (
        chunk.export,
        lambda: chunk.export_inputs(rows),
        lambda: model.chunk(range(1), **shape, **INT8, programs={4: print}),
    ):
        with pytest.raises(tlu.UnsupportedError, match=r"cache_dtype cannot be torch\.int8"):
            call()


@pytest.mark.parametrize("head_dim", [2, 6, 64, 96])
def test_any_head_size_on_every_instruction_set(head_dim, tmp_path):
    oracle = tiny_model(head_dim=head_dim, num_hidden_layers=1)
    folder = save_tiny(oracle, tmp_path)
    for name in SUPPORTED:
        with forced(name):
            assert_costs_as_rounding(tlu.load_model(folder, backend="native"), oracle, IDS[:150])


@pytest.mark.parametrize("family", ["gemma2", "gemma4_text", "qwen3_5_text"])
def test_soft_caps_windows_shared_caches_and_recurrent_layers(family, tmp_path, target):
    oracle = tiny_model(family)
    model = tlu.load_model(save_tiny(oracle, tmp_path), **target)
    assert mean_kl(all_logits(model, IDS[:40], chunks=2, **INT8), reference_logits(oracle, IDS[:40])) < 1e-3


def test_drafts_and_batches_leave_the_text_as_it_is(folder):
    model, prompts = tlu.load_model(folder, backend="native"), [IDS[:6] * 5, IDS[:140]]
    options = {"max_new_tokens": 20, "ignore_eos": True, "temperature": 0}
    alone = [model.session(**INT8).generate(prompt, draft=False, **options) for prompt in prompts]
    drafted = [model.session(**INT8).generate(prompt, draft=model, **options) for prompt in prompts]
    batch = model.batch()
    shared = [batch.add(model.session(**INT8).generate(prompt, **options)) for prompt in prompts]
    assert [str(text) for text in alone] == [str(text) for text in drafted] == [str(text) for text in shared]


def test_the_prompt_cache_gives_the_bits_of_a_fresh_session(folder):
    model, cache = tlu.load_model(folder, backend="native"), PromptCache(2**30)
    options = {"max_new_tokens": 4, "ignore_eos": True, "temperature": 0, "logprobs": 0}
    for length in (100, 180):
        fresh, reusing = (model.session(**INT8).generate(IDS[:length], **options) for _ in range(2))
        cache.reuse(reusing.request)
        assert (reusing.token_ids, reusing.logprobs) == (fresh.token_ids, fresh.logprobs)
        cache.keep(reusing.request)
    assert reusing.stats.prompt_tokens < 90


def test_each_backend_goes_on_from_the_stored_sample(target):
    """It holds the tokens 3 to 11, of which the first two are kept in a window of 8."""
    fixtures = Path(__file__).parents[1] / "fixtures"
    model = tlu.load_model(fixtures / "quantized_v1", **target)
    session = model.restore(fixtures / "session_v4.safetensors")
    with step_sizes() as sizes:
        logits = session.feed([12])
    assert sizes == [1]
    exact = model.session(max_length=8, slide=True, keep_first=2, **EXACT)
    assert mean_kl(logits, exact.feed(list(range(3, 13)))) < 1e-3


def test_it_holds_what_overflows_float16_and_passes_nan_on(tmp_path, target):
    oracle = tiny_model(num_hidden_layers=1, attention_bias=False)
    oracle.model.layers[0].self_attn.v_proj.weight.data *= 2**20
    oracle.model.layers[0].self_attn.o_proj.weight.data /= 2**20
    assert_costs_as_rounding(
        tlu.load_model(save_tiny(oracle, tmp_path / "large"), **target), oracle, IDS[:60]
    )
    for name in ("k_proj", "v_proj"):
        broken = copy.deepcopy(oracle)
        getattr(broken.model.layers[0].self_attn, name).weight.data[3, 3] = torch.nan
        model = tlu.load_model(save_tiny(broken, tmp_path / name), **target)
        assert model.session(**INT8).feed(IDS[:5]).isnan().all()


def test_a_model_whose_keys_need_float32_refuses_it(tmp_path):
    oracle = tiny_model("qwen2", num_hidden_layers=1)
    oracle.model.layers[0].self_attn.k_proj.bias.data[9] = 200
    model = tlu.load_model(save_tiny(oracle, tmp_path))
    for make in (
        model.session,
        lambda **options: model.chunk(range(1), token_batch=1, cache_length=4, **options),
    ):
        with pytest.raises(tlu.UnsupportedError, match=r"torch\.int8 would ruin"):
            make(**INT8)
