import itertools
import json
import random

import numpy as np
import pytest
import torch
import transformers as hf

import torch_lm_utils as tlu
from torch_lm_utils import native
from torch_lm_utils.runtime.options import resolve_options
from torch_lm_utils.runtime.sampling import Sampler
from torch_lm_utils.storage.text_file import TextFile


def resolved(config, **given):
    options = resolve_options(given, TextFile(json.dumps(config).encode(), "here.json"))
    del options["max_new_tokens"]
    return options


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


def probabilities(sampler, logits, token_ids):
    ids, weights = sampler.candidates(logits, token_ids)
    dense = np.zeros(len(logits))
    dense[slice(None) if ids is None else list(ids)] = weights
    return dense / dense.sum()


@pytest.mark.parametrize("vocab", [7, 300, 5003])
def test_the_distribution_is_transformers(vocab):
    logits = random_logits(vocab)
    logits[3] = -np.inf
    logits.flags.writeable = False
    ids = [int(logits.argmax()), 1, 1, 5]
    grid = {
        "temperature": [0.6, 1.0, 2.5],
        "top_k": [0, 1, 50, 2000],
        "top_p": [0.0, 0.5, 0.95, 1.0],
        "min_p": [0.0, 0.05],
        "repetition_penalty": [1.0, 1.3],
    }
    for values in itertools.product(*grid.values()):
        options = dict(zip(grid, values, strict=True))
        ours, theirs = probabilities(Sampler(**options), logits, ids), expected(logits, ids, **options)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=0, err_msg=str(options))


def test_top_k_keeps_ties():
    logits = random_logits(3000).round()
    np.testing.assert_allclose(
        probabilities(Sampler(top_k=9), logits, []), expected(logits, [0], top_k=9), 1e-5
    )


@pytest.mark.parametrize("options", [{}, {"top_k": 20, "top_p": 0.9}])
def test_draws_follow_the_distribution(options):
    logits, draws = random_logits(5003), 8000
    sampler = Sampler(seed=1, **options)
    counts = np.bincount([sampler(logits, range(i)) for i in range(draws)], minlength=len(logits))
    share = expected(logits, [0], **options)
    assert not counts[share == 0].any()
    assert (abs(counts - draws * share) <= 5 * np.sqrt(draws * share) + 2).all()


@pytest.mark.parametrize(("vocab", "spread"), [(1, 1), (7, 3), (300, 1), (5003, 0.3), (20011, 4)])
def test_the_native_module_draws_what_its_numpy_twin_does(vocab, spread, monkeypatch):
    """The twin is the release's code, so this is also the promise that a seed keeps its text."""
    # No two are equal, as the order of ties is open.
    logits = np.random.default_rng(0).permutation(np.unique((random_logits(vocab, spread) * 2**16).round()))
    logits = logits / np.float32(2**16)
    logits[2:5] = -np.inf
    grid = {"temperature": [0, 0.6, 1.7], "top_k": [0, 1, 50, 3000], "top_p": [0, 0.9, 1], "min_p": [0, 0.05]}

    def texts():
        for seed, values in enumerate(itertools.product(*grid.values())):
            sampler = Sampler(seed=seed, **dict(zip(grid, values, strict=True)))
            yield [sampler(np.roll(logits, i), range(i)) for i in range(6)]

    ours = list(texts())
    monkeypatch.setattr(native, "module", None)
    assert ours == list(texts())


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_guess_is_the_likeliest_token_after_the_penalty(temperature):
    logits = random_logits(5003)
    ids, options = [int(logits.argmax())], {"repetition_penalty": 3.0}
    share = expected(logits, ids, temperature=temperature or 1.0, **options)
    token, probability = Sampler(temperature=temperature, **options).likeliest(logits, ids)
    assert token == share.argmax() != ids[0] and probability == pytest.approx(share.max(), rel=1e-5)


def test_the_penalty_follows_a_sequence_that_grows_and_shrinks():
    logits, sampler = random_logits(50), Sampler(repetition_penalty=1.7)
    for ids in ([4], [4, -1, 9], [4, -1, 9, 9, 30, 77], [8, 2]):
        theirs = expected(logits, [i for i in ids if i >= 0], repetition_penalty=1.7)
        np.testing.assert_allclose(probabilities(sampler, logits, ids), theirs, rtol=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [0, 1e-6, 1e-300])
def test_a_temperature_near_zero_is_greedy(temperature):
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
def test_logits_with_no_choice_are_an_error(temperature):
    logits = random_logits(300)
    logits[200] = np.nan
    with pytest.raises(tlu.Error, match="NaN"):
        Sampler(temperature=temperature)(logits, [])
    with pytest.raises(tlu.Error, match="all -inf"):
        Sampler(temperature=temperature)(np.full(9, -np.inf, np.float32), [])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (-1, float("nan"), float("inf"), "1")],
        *[("top_k", -1), ("top_k", 0.5), ("top_p", 1.1), ("min_p", -0.1)],
        *[("repetition_penalty", 0), ("seed", "x")],
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        resolved({}, **{name: value})


@pytest.mark.filterwarnings("error:here.json")
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"repetition_penalty": 1.5, "num_beams": 1},
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": None},
        {"do_sample": True, "top_k": 0, "min_p": 0.8},
    ],
)
def test_defaults_give_what_generate_uses(config):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=200, **sizes))
    model.generation_config = hf.GenerationConfig(**config)
    ids = [5, 6, 7]
    output = model.generate(
        torch.tensor([ids]),
        max_new_tokens=1,
        output_scores=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    theirs = output.scores[0][0].softmax(-1).numpy()
    if not config.get("do_sample"):
        theirs = np.eye(200)[output.sequences[0, -1]]
    sampler = Sampler(**resolved(config))
    np.testing.assert_allclose(probabilities(sampler, output.logits[0][0].numpy(), ids), theirs, rtol=1e-4)


def test_defaults_name_what_is_not_applied_and_what_is_wrong():
    with pytest.warns(UserWarning, match="here.json sets num_beams, typical_p,"):
        resolved({"do_sample": True, "num_beams": 4, "typical_p": 0.5, "min_length": 0})
    with pytest.raises(tlu.FormatError, match=r"here\.json: top_p"):
        resolved({"top_p": "high", "do_sample": True})


@pytest.mark.parametrize(
    ("name", "bad", "good"), [("top_k", -1, 5), ("temperature", "hot", 0.5), ("repetition_penalty", 0, 1.1)]
)
def test_a_bad_value_in_the_file_does_not_block_a_call_that_overrides_it(name, bad, good):
    config = {"do_sample": True, name: bad}
    assert resolved(config, **{name: good})[name] == good
    with pytest.raises(tlu.FormatError, match=f"here.json: {name} .* or pass {name}="):
        resolved(config)


def test_a_greedy_call_needs_nothing_of_the_sampling_values():
    config = {"do_sample": "yes", "top_k": -1, "max_new_tokens": -1}
    assert resolved(config, temperature=0, max_new_tokens=3) == {"temperature": 0, "repetition_penalty": 1}
