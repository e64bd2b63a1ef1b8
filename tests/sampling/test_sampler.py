import itertools
import random
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as hf

import torch_lm_utils as tlu
from torch_lm_utils import native
from torch_lm_utils.sampling.processors import Penalties
from torch_lm_utils.sampling.sampler import Sampler


@pytest.fixture(params=["native", "torch"])
def kind(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(native, "module", None)
    return request.param


def sampler_of(repetition_penalty=1.0, **options):
    return Sampler(**options, penalties=Penalties(repetition_penalty, 0, 0, window=99, prompt_length=0))


def random_logits(vocab, spread=3):
    return (np.random.default_rng(vocab).standard_normal(vocab) * spread).astype(np.float32)


def expected(logits, ids, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0):
    steps = [
        hf.RepetitionPenaltyLogitsProcessor(repetition_penalty),
        hf.TemperatureLogitsWarper(temperature),
        hf.TopKLogitsWarper(top_k or len(logits)),
        hf.TopPLogitsWarper(top_p),
        hf.MinPLogitsWarper(min_p),
    ]
    scores = hf.LogitsProcessorList(steps)(torch.tensor([ids]), torch.tensor(logits).double()[None])
    return scores.softmax(-1)[0].numpy()


def assert_draws_as_transformers(kind, logits, ids, **options):
    """Lay its probabilities end to end. A random number at either end of a token's part must draw it."""
    theirs = expected(logits, [i for i in ids if 0 <= i < len(logits)], **options)
    is_sorted = kind == "torch" or options.get("top_p", 1) < 1
    order = np.argsort(-theirs) if is_sorted else np.arange(len(theirs))
    ends = theirs[order].cumsum()

    def draw(uniform):
        with mock.patch.object(Sampler, "_uniform", return_value=uniform):
            return sampler_of(**options)(logits.copy(), ids)

    large = np.flatnonzero(theirs[order] > 1e-4)
    for rank in large[[0, len(large) // 2, -1]]:
        first, last = ends[rank] - theirs[order[rank]] + 1e-5, ends[rank] - 1e-5
        assert theirs[draw(first)] == theirs[draw(last)] == theirs[order[rank]], options
    assert theirs[draw(0)] and theirs[draw(1 - 2**-48)], options


@pytest.mark.parametrize("vocab", [7, 300, 5003])
def test_the_distribution_is_transformers(kind, vocab):
    logits = random_logits(vocab)
    logits[3] = -np.inf
    ids = [int(logits.argmax()), 1, 1, 5]
    grid = {
        "temperature": [0.6, 1.0, 2.5],
        "top_k": [0, 1, 50, 2000],
        "top_p": [0.0, 0.5, 0.95, 1.0],
        "min_p": [0.0, 0.05],
        "repetition_penalty": [1.0, 1.3],
    }
    for values in itertools.product(*grid.values()):
        assert_draws_as_transformers(kind, logits, ids, **dict(zip(grid, values, strict=True)))


def test_top_k_keeps_ties(kind):
    assert_draws_as_transformers(kind, random_logits(3000).round(), [0], top_k=9)


@pytest.mark.parametrize("options", [{}, {"top_k": 20, "top_p": 0.9}])
def test_draws_follow_the_distribution(options):
    logits, draws = random_logits(5003), 8000
    sampler = Sampler(seed=1, **options)
    counts = np.bincount([sampler(logits, range(i)) for i in range(draws)], minlength=len(logits))
    share = expected(logits, [0], **options)
    assert not counts[share == 0].any()
    assert (abs(counts - draws * share) <= 5 * np.sqrt(draws * share) + 2).all()


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_guess_is_the_likeliest_token_after_the_penalty(temperature):
    logits = random_logits(5003)
    ids, options = [int(logits.argmax())], {"repetition_penalty": 3.0}
    share = expected(logits, ids, temperature=temperature or 1.0, **options)
    token, probability = sampler_of(temperature=temperature, **options).likeliest(logits, ids)
    assert token == share.argmax() != ids[0] and probability == pytest.approx(share.max(), rel=1e-5)


def test_the_penalty_follows_a_sequence_that_grows_and_shrinks():
    logits, sampler = random_logits(50), sampler_of(temperature=0, repetition_penalty=9.0)
    first, second, third = (int(token) for token in np.argsort(-logits)[:3])
    for ids, best in [
        ([first], second),
        ([first, -1, second, 77], third),
        ([first, -1], second),
        ([], first),
    ]:
        assert sampler(logits.copy(), ids) == best


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [0, 1e-6, 1e-300])
def test_a_temperature_near_zero_is_greedy(kind, temperature):
    logits = random_logits(5003)
    logits[0] = np.finfo(np.float32).min
    assert Sampler(temperature=temperature)(logits, []) == logits.argmax()


def test_a_seed_fixes_the_choices_and_no_global_state_is_used():
    def run(seed):
        sampler = Sampler(seed=seed)
        return [sampler(random_logits(300, 1), range(i)) for i in range(20)]

    before = random.getstate()
    assert run(5) == run(5) != run(6)
    assert run(-5) == run(-5) != run(5)
    assert run(None) != run(None)
    assert random.getstate() == before


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_with_no_choice_are_an_error(kind, temperature):
    logits = random_logits(300)
    logits[200] = np.nan
    with pytest.raises(tlu.Error, match="NaN"):
        Sampler(temperature=temperature)(logits, [])
    with pytest.raises(tlu.Error, match="all -inf"):
        Sampler(temperature=temperature)(np.full(9, -np.inf, np.float32), [])


def test_an_infinite_logit_is_certain(kind):
    logits = random_logits(300)
    logits[17] = np.inf
    assert Sampler(seed=0)(logits, []) == 17
