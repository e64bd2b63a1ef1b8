import copy
import random

import pytest
import torch

import torch_lm_utils as tlu
from support.chunks import one_shot, random_rows, random_walk, refused, run_all, run_padded
from support.parity import assert_close
from support.tiny import FAMILIES, HYBRID_FAMILIES, reference_logits, save_tiny, tiny_model

LAYERS = range(1, 3)


@pytest.fixture
def oracle(saved):
    return saved()[0]


@pytest.fixture
def model(saved, target):
    return tlu.load_model(saved()[1], **target)


def exact_chunk(model, layers=LAYERS, token_batch=4, cache_length=6, **options):
    return model.chunk(
        layers, token_batch=token_batch, cache_length=cache_length, cache_dtype=torch.float32, **options
    )


@pytest.fixture
def chunk(model):
    return exact_chunk(model)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in HYBRID_FAMILIES])
def test_logits_depend_on_no_token_batch_split_or_padding(saved, target, family):
    oracle, folder = saved(family)
    model, ids = tlu.load_model(folder, **target), list(range(3, 130, 5))
    expected = reference_logits(oracle, ids)
    for token_batch, cuts, side in [(1, [4], "right"), (7, [1, 3, 4], "left"), (32, [2, 4], "right")]:
        hidden = model.embed(ids).cpu()
        for layers in map(range, [0, *cuts], cuts):
            hidden = run_all(exact_chunk(model, layers, token_batch, 30), hidden, side)
        assert_close(model.head(hidden), expected)


@pytest.mark.parametrize(("family", "cache_length"), [("llama", 5), ("gemma3_text", 12), ("qwen3", 100)])
def test_any_sequence_of_calls_matches_a_one_shot_pass(saved, target, family, cache_length):
    oracle, folder = saved(family)
    chunk = exact_chunk(tlu.load_model(folder, **target), token_batch=9, cache_length=cache_length)
    random_walk(chunk, oracle, random.Random(cache_length), [1, 2, 9, 24], steps=100)


@pytest.mark.parametrize("token_batch", [1, 4, 50])
@pytest.mark.parametrize("cache_length", [1, 6])
def test_a_token_sees_the_cache_length_before_it(oracle, model, token_batch, cache_length):
    rows, chunk = random_rows(140), exact_chunk(model, LAYERS, token_batch, cache_length)
    assert_close(run_all(chunk, rows), one_shot(oracle, LAYERS, rows, cache_length))


def test_a_hot_swap_keeps_the_cache(oracle, model):
    rows, chunk = random_rows(259), exact_chunk(model, token_batch=128, cache_length=300)
    outputs = []
    for part in rows.split([128, 1, 1, 1, 128]):
        chunk.set_token_batch(len(part))
        outputs.append(chunk.run(part))
    assert_close(torch.cat(outputs), one_shot(oracle, LAYERS, rows, 300))


def test_an_adapter_applies_as_in_peft(model, adapted):
    (oracle, adapter), rows = adapted(use_dora=True), random_rows(11)
    assert_close(run_all(exact_chunk(model, adapter=adapter), rows), one_shot(oracle, LAYERS, rows, 6))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_input_may_have_a_leading_one_any_strides_and_any_float_type(oracle, chunk, dtype):
    hidden = random_rows(4).T.contiguous().T[None].to(dtype).requires_grad_()
    given = hidden.detach().clone()
    output = chunk.run(hidden)
    assert_close(output, one_shot(oracle, LAYERS, given[0].float(), 6)[None])
    assert torch.equal(hidden, given)


def test_a_later_run_does_not_overwrite_a_result(chunk):
    results = [chunk.run(random_rows(4)), *chunk.cache()]
    copies = [result.clone() for result in results]
    chunk.reset()
    chunk.run(random_rows(4, seed=1))
    assert all(map(torch.equal, results, copies))


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_holds_for_one_run_and_takes_no_position(oracle, chunk, side):
    rows = random_rows(5)
    first = run_padded(chunk, rows[:1], side)
    assert (chunk.token_index, chunk.cache()[0].shape[2]) == (1, 1)
    assert_close(torch.cat([first, chunk.run(rows[1:]).cpu()]), one_shot(oracle, LAYERS, rows, 6))


def test_padding_evicts_nothing_from_a_full_cache(chunk):
    run_all(chunk, random_rows(8))
    before = chunk.cache()
    run_padded(chunk, random_rows(0))
    assert all(map(torch.equal, chunk.cache(), before))
    run_padded(chunk, random_rows(1))
    assert all(
        torch.equal(new[:, :, :-1], old[:, :, 1:]) for new, old in zip(chunk.cache(), before, strict=True)
    )


@pytest.mark.parametrize(("dtype", "atol"), [(None, 1e-2), (torch.bfloat16, 1e-1), (torch.float32, 1e-4)])
def test_the_cache_holds_what_transformers_caches(oracle, model, dtype, atol):
    rows, chunk = random_rows(9), model.chunk(range(2), token_batch=4, cache_length=16, cache_dtype=dtype)
    run_all(chunk, rows, "left")
    with torch.no_grad():
        output = oracle(inputs_embeds=rows[None], use_cache=True)
    layers = next(value for value in output.values() if hasattr(value, "layers")).layers[:2]
    keys, values = chunk.cache()
    assert keys.dtype == values.dtype == (dtype or torch.float16)
    assert_close(keys.float(), torch.cat([layer.keys for layer in layers]), atol)
    assert_close(values.float(), torch.cat([layer.values for layer in layers]), atol)


def test_rollback_is_exact_at_any_depth_until_the_cache_drops_an_entry(model):
    rows, chunk = random_rows(140), exact_chunk(model, token_batch=10, cache_length=140)
    first = run_all(chunk, rows)
    for count in (0, 10, 130, 140):
        chunk.rollback(count)
        assert chunk.token_index == 140 - count
        assert not count or torch.equal(run_all(chunk, rows[-count:]), first[-count:])


def test_rolled_back_rows_leave_no_trace(oracle, chunk):
    rows = random_rows(5)
    chunk.run(rows[:4])
    chunk.run(torch.full_like(rows[:4], torch.nan))
    chunk.rollback(4)
    assert_close(run_padded(chunk, rows[4:]), one_shot(oracle, LAYERS, rows, 6)[4:])


def test_a_rollback_too_deep_says_how_far_it_can_go(oracle, chunk):
    rows = random_rows(136)
    run_all(chunk, rows)
    with refused(chunk, ValueError, "dropped entries, and can go back at most 8"):
        chunk.rollback(9)
    chunk.rollback(8)
    assert_close(run_all(chunk, rows[-8:]), one_shot(oracle, LAYERS, rows, 6)[-8:])


def test_reset_returns_to_the_start(oracle, chunk):
    rows = random_rows(4, seed=1)
    run_all(chunk, random_rows(136))
    chunk.set_right_padding(1)
    chunk.reset()
    assert (chunk.token_index, chunk.cache()[0].numel()) == (0, 0)
    assert_close(chunk.run(rows), one_shot(oracle, LAYERS, rows, 6))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_has_its_own_cache(oracle, chunk, duplicate):
    rows = random_rows(8)
    chunk.run(rows[:4])
    twin = duplicate(chunk)
    chunk.rollback(3)
    chunk.run(random_rows(4, seed=1))
    assert_close(twin.run(rows[4:]), one_shot(oracle, LAYERS, rows, 6)[4:])
    assert (chunk.token_index, twin.token_index) == (5, 8)


def test_a_chunk_begun_in_inference_mode_goes_on_outside_it(oracle, model):
    rows = random_rows(8)
    with torch.inference_mode():
        chunk = exact_chunk(model)
        chunk.run(rows[:4])
    assert_close(chunk.run(rows[4:]), one_shot(oracle, LAYERS, rows, 6)[4:])


def test_only_real_tokens_count_towards_the_maximum_length(target, tmp_path):
    chunk = exact_chunk(tlu.load_model(save_tiny(tiny_model(max_position_embeddings=10), tmp_path), **target))
    run_all(chunk, random_rows(8))
    chunk.set_right_padding(1)
    with refused(chunk, tlu.ContextOverflowError, "3 more tokens at token index 8 would pass .*10"):
        chunk.run(random_rows(4))
    run_padded(chunk, random_rows(2))
    assert chunk.token_index == 10


@pytest.mark.parametrize(
    ("method", "argument", "error", "message"),
    [
        ("run", random_rows(3), ValueError, "exactly token_batch = 4 rows, not 3"),
        ("run", random_rows(5), ValueError, "exactly token_batch = 4 rows, not 5"),
        ("run", torch.ones(4, 53), ValueError, r"must be \[tokens, 54\]"),
        ("run", torch.ones(2, 4, 54), ValueError, r"not \[2, 4, 54\]"),
        ("run", torch.ones(4, 54).long(), TypeError, "floating-point"),
        ("run", [1, 2, 3, 4], TypeError, "not list"),
        ("set_left_padding", 1, ValueError, "only at token index 0, not 4"),
        ("set_right_padding", 5, ValueError, "more than a token batch of 4"),
        ("set_right_padding", -1, ValueError, "at least 0"),
        ("set_right_padding", 1.0, TypeError, "must be an integer"),
        ("set_token_batch", 0, ValueError, "at least 1"),
        ("set_token_batch", 1, ValueError, "Padding of 2 rows is more than a token batch of 1"),
        ("rollback", 5, ValueError, "has run only 4"),
        ("rollback", -1, ValueError, "at least 0"),
    ],
)
def test_a_misuse_is_named_and_changes_nothing(chunk, method, argument, error, message):
    chunk.run(random_rows(4))
    chunk.set_right_padding(2)
    with refused(chunk, error, message):
        getattr(chunk, method)(argument)


@pytest.mark.parametrize(("first", "second"), [("left", "right"), ("right", "left")])
def test_a_run_has_one_kind_of_padding(chunk, first, second):
    getattr(chunk, f"set_{first}_padding")(1)
    with refused(chunk, ValueError, "both left and right"):
        getattr(chunk, f"set_{second}_padding")(1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layers": [0, 1]}, TypeError, "must be a range"),
        ({"layers": range(0, 4, 2)}, ValueError, "consecutive"),
        ({"layers": range(2, 5)}, ValueError, r"within range\(4\)"),
        ({"layers": range(2, 2)}, ValueError, r"not range\(2, 2\)"),
        ({"token_batch": 0}, ValueError, "token_batch must be at least 1"),
        ({"cache_length": 0}, ValueError, "cache_length must be at least 1"),
        ({"cache_length": 2**40}, ValueError, "cache_length must be at most"),
        ({"cache_dtype": torch.uint8}, ValueError, "cache_dtype must be one of"),
        ({"programs": ["a.pt2"]}, TypeError, "must map each token batch"),
        ({"programs": {}}, ValueError, "programs is empty"),
        ({"programs": {4: 3.0}}, TypeError, "not float"),
        ({"programs": {4: "missing.pt2"}}, FileNotFoundError, "missing.pt2"),
    ],
)
def test_wrong_arguments_are_named(saved, options, error, message):
    with pytest.raises(error, match=message):
        tlu.load_model(saved()[1]).chunk(**{"layers": LAYERS, "token_batch": 4, "cache_length": 6} | options)
