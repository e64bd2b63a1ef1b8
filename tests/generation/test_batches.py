import pytest
import torch

import torch_lm_utils as tlu
from support.parity import EXACT, assert_close, mean_kl, random_ids, reference_greedy
from support.steps import step_sizes
from support.tiny import reference_logits


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8, 9])
def test_batch_matches_peft_with_mixed_adapters_lengths_and_chunks(model, tunes, size):
    own = [tunes[i % len(tunes)] for i in range(size)]
    sessions = [
        model.session(adapter=adapter, chunks=1 + i // 3 % 3, token_batch=4 + i, **EXACT)
        for i, (adapter, _) in enumerate(own)
    ]
    for step, counts in enumerate([[1 + 5 * i for i in range(size)], [1] * size, [2] * size]):
        logits = model.feed_batch(sessions, [random_ids(n, 9 * step + i) for i, n in enumerate(counts)])
        expected = [reference_logits(own[i][1], each.tokens)[-1] for i, each in enumerate(sessions)]
        assert_close(logits, torch.stack(expected))
    assert [session.position for session in sessions] == [4 + 5 * i for i in range(size)]


def test_batch_mixes_cache_dtypes_windows_embeddings_and_pending_swaps(model, tunes):
    options = [{}, EXACT, {"max_length": 6, "slide": True}, {"cache_dtype": torch.bfloat16}]
    sessions = [model.session(**each) for each in options]
    model.feed_batch(sessions, torch.tensor([random_ids(20, seed) for seed in range(4)]))
    sessions[1].set_adapter(tunes[2][0])
    inputs = [[5], [6], [7, 8], model.embed([9])]
    alone = torch.stack([session.fork().feed(own) for session, own in zip(sessions, inputs, strict=True)])
    assert_close(model.feed_batch(sessions, inputs), alone, atol=1e-2)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_quantised_batch_equals_running_alone(folder, target, tunes, kind):
    model, exact = tlu.load_model(folder, quantize=kind, **target), tlu.load_model(folder)
    sessions = [model.session(adapter=tunes[i % 4][0], **EXACT) for i in range(8)]
    model.feed_batch(sessions, [random_ids(3 + i, i) for i in range(8)])
    alone = [model.session(adapter=each.adapter, **EXACT).feed([*each.tokens, 9]) for each in sessions]
    floats = [exact.session(adapter=each.adapter, **EXACT).feed([*each.tokens, 9]) for each in sessions]
    together = model.feed_batch(sessions, [[9]] * 8)
    assert mean_kl(together, torch.stack(alone)) < mean_kl(together, torch.stack(floats))


def test_generate_batch_is_greedy_search_for_each(model, tunes):
    sessions = [model.session(adapter=adapter, max_length=30, **EXACT) for adapter, _ in tunes]
    prompts = [random_ids(count, count) for count in (1, 7, 25, 12)]
    generations = model.generate_batch(sessions, prompts, max_new_tokens=10)
    assert generations[2].stop_reason == "context" and sessions[0].position == 6
    sessions[2].reset()
    for generation, prompt, (_, oracle) in zip(generations, prompts, tunes, strict=True):
        assert generation.token_ids == reference_greedy(oracle, prompt, min(10, 30 - len(prompt)))


def test_the_list_of_generations_is_the_callers_own(model, llama):
    prompts = [random_ids(count, count) for count in (3, 7, 12)]
    generations = model.generate_batch([model.session(**EXACT) for _ in prompts], prompts, max_new_tokens=5)
    for prompt in prompts[::-1]:
        assert generations.pop().token_ids == reference_greedy(llama, prompt, 5)


def test_a_step_takes_at_most_512_rows_or_one_token_batch(model, llama):
    prompts = [random_ids(count, count) for count in (250, 240, 100, 1, 200, 230)]
    sessions = [model.session(token_batch=200 if i else 1000, **EXACT) for i in range(6)]
    with step_sizes() as sizes:
        logits = model.feed_batch(sessions, prompts)
    assert sizes == [250 + 200 + 1, 40 + 100 + 200, 200, 30]
    assert_close(logits, torch.stack([reference_logits(llama, prompt)[-1] for prompt in prompts]))


def test_sampled_batch_equals_running_alone(model, tunes):
    options = {"temperature": 1.0, "seed": 5, "stop": "e", "max_new_tokens": 20}
    sessions, prompts = [model.session(adapter=adapter, **EXACT) for adapter, _ in tunes], list("abcd")
    alone = [list(sessions[i].fork().generate(prompt, **options)) for i, prompt in enumerate(prompts)]
    assert [list(each) for each in model.generate_batch(sessions, prompts, **options)] == alone


@pytest.mark.parametrize("method", ["feed_batch", "generate_batch"])
def test_bad_batches_change_no_session(model, folder, method):
    first, second, foreign = model.session(), model.session(max_length=4), tlu.load_model(folder).session()
    for sessions, inputs, message in [
        ([first, second], [[5]], "one for each of its 2 sessions"),
        ([first, second], "ab", "a list of inputs"),
        ([], [], "a list of inputs"),
        ([first, first], [[5], [5]], "only once"),
        ([first, foreign], [[5], [5]], "from this model"),
        ([first, second], [[5], []], "empty"),
        ([first, second], [[5], [280]], "out of range"),
        ([first, second], [[5], [5] * 5], "max_length of 4"),
    ]:
        with pytest.raises(ValueError, match=message):
            getattr(model, method)(sessions, inputs)
        assert first.position == second.position == 0
