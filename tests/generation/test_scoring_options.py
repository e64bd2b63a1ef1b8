"""`logprobs`, the presence and frequency penalties, and `ignore_eos`."""

from collections import Counter

import pytest
import torch

from support.parity import EXACT, random_ids, scripted
from support.tiny import reference_logits

IDS = random_ids(12)


def assert_scores(generation, session, oracle, alternatives):
    ids = generation.token_ids
    expected = reference_logits(oracle, session.tokens)[-len(ids) - 1 : -1].log_softmax(-1)
    assert [entry.token_id for entry in generation.logprobs] == ids
    for entry, row in zip(generation.logprobs, expected, strict=True):
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=1e-3)
        assert [value for _, value in entry.top] == pytest.approx(
            row.topk(alternatives)[0].tolist(), abs=1e-3
        )
        assert all(value == pytest.approx(row[token].item(), abs=1e-3) for token, value in entry.top)


@pytest.mark.parametrize("alternatives", [0, 3, 280])
def test_logprobs_are_the_models_own_whatever_chooses_the_token(model, tunes, alternatives):
    adapter, oracle = tunes[1]
    session = model.session(adapter=adapter, **EXACT)
    options = {
        "temperature": 2.0,
        "seed": 1,
        "frequency_penalty": 1,
        "logits_processor": lambda _, x: x.neg_(),
    }
    generation = session.generate(IDS, logprobs=alternatives, max_new_tokens=9, ignore_eos=True, **options)
    assert_scores(generation, session, oracle, alternatives)
    assert model.generate(IDS, max_new_tokens=1).logprobs is None


@pytest.mark.parametrize("stop", ["sea", "he s", "e s", "never"])
def test_logprobs_follow_the_tokens_that_a_stop_string_leaves(model, llama, stop):
    session, script = model.session(**EXACT), model.tokenizer.encode("in the sea", add_special_tokens=False)
    generation = session.generate(IDS, logprobs=2, stop=stop, logits_processor=scripted([*script, 2]))
    assert_scores(generation, session, llama, 2)


@pytest.mark.parametrize(("presence", "frequency"), [(0.4, 0), (0, 0.3), (-1.5, 0.2), (0.5, -2)])
def test_penalties_follow_openais_formula_and_spare_the_prompt(model, llama, presence, frequency):
    expected = []
    for _ in range(40):
        logits = reference_logits(llama, IDS + expected)[-1].clone()
        for token, count in Counter(expected).items():
            logits[token] -= count * frequency + presence
        expected.append(int(torch.argmax(logits)))
    options = {"presence_penalty": presence, "frequency_penalty": frequency, "ignore_eos": True}
    assert model.session(**EXACT).generate(IDS, max_new_tokens=40, **options).token_ids == expected


def test_ignore_eos_goes_on_through_it(model):
    generation = model.generate(
        IDS, logits_processor=scripted([50, 2, 51]), max_new_tokens=3, ignore_eos=True
    )
    assert (generation.token_ids, generation.stop_reason) == ([50, 2, 51], "length")


@pytest.mark.parametrize(
    "options",
    [
        {"logprobs": -1},
        {"logprobs": True},
        {"presence_penalty": 2.5},
        {"frequency_penalty": "1"},
        {"ignore_eos": 1},
    ],
    ids=str,
)
def test_a_bad_value_is_named(model, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        model.generate(IDS, **options)
