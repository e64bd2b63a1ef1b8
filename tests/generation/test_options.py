"""The options of a generation, and the settings in `generation_config.json`, against transformers."""

import json

import pytest
import torch
import transformers

import torch_lm_utils as tlu
from support.parity import EXACT, random_ids, reference_greedy, scripted

IDS = random_ids(12)


@pytest.fixture
def configured(own_folder):
    def load(config):
        (own_folder / "generation_config.json").write_text(json.dumps(config))
        return tlu.load_model(own_folder)

    return load


SETTINGS = {
    "suppress_tokens": lambda plain: {"suppress_tokens": plain[:3]},
    "begin_suppress_tokens": lambda plain: {"begin_suppress_tokens": plain[:2]},
    "bad_words_ids": lambda plain: {"bad_words_ids": [plain[2:4], [plain[7]], [2]]},
    "sequence_bias": lambda plain: {"sequence_bias": [[[plain[1], 9], 30.0], [[plain[0]], -0.5]]},
    "no_repeat_ngram_size": lambda plain: {"no_repeat_ngram_size": 1},
    "bigrams": lambda plain: {"no_repeat_ngram_size": 2, "sequence_bias": [[[7], 30.0]]},
    "min_new_tokens": lambda plain: {"min_new_tokens": 5, "sequence_bias": [[[2], 30.0]]},
    "min_length": lambda plain: {"min_length": 15, "sequence_bias": [[[2], 30.0]]},
    "max_length": lambda plain: {"max_length": 17, "max_new_tokens": None},
    "repetition_penalty": lambda plain: {"repetition_penalty": 0.3},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_of_the_file_gives_transformers_text(configured, own_folder, llama, name):
    plain = reference_greedy(llama, IDS, 20)
    model = configured({"eos_token_id": 2, "max_new_tokens": 20} | SETTINGS[name](plain))
    oracle = transformers.AutoModelForCausalLM.from_pretrained(own_folder)
    expected = [token for token in oracle.generate(torch.tensor([IDS]))[0, len(IDS) :].tolist() if token != 2]
    assert model.session(**EXACT).generate(IDS).token_ids == expected != plain


def test_the_files_stop_strings_end_the_text_unless_the_call_has_its_own(configured):
    model = configured({"stop_strings": ["sea"], "max_length": 5})
    script = model.tokenizer.encode("in the sea, at the end", add_special_tokens=False)
    assert model.generate(IDS, logits_processor=scripted(script)).text == "in the "
    assert model.generate(IDS, logits_processor=scripted(script), stop="end").text == "in the sea, at the "


def test_llama_cpps_penalty_covers_only_its_last_tokens(configured):
    model = configured({"repetition_penalty": 9.0, "penalty_last_n": 2, "max_new_tokens": 6})
    favourites = torch.zeros(280).index_put([torch.tensor([7, 8, 9, 10])], torch.tensor([5.0, 4, 3, 2]))
    assert model.generate([5], logits_processor=lambda *_: favourites).token_ids == [7, 8, 9, 7, 8, 9]


@pytest.mark.parametrize(
    "config",
    [
        {"repetition_penalty": 1.5, "num_beams": 1},
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": None},
        {"do_sample": True, "top_k": 0, "min_p": 0.3},
    ],
    ids=str,
)
def test_the_defaults_draw_what_transformers_would(configured, own_folder, config):
    model, draws = configured(config), 4000
    output = transformers.AutoModelForCausalLM.from_pretrained(own_folder).generate(
        torch.tensor([IDS]),
        max_new_tokens=1,
        output_scores=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    theirs = output.scores[0][0].softmax(-1)
    if not config.get("do_sample"):
        theirs = torch.eye(280)[output.sequences[0, -1]]
    sampler, logits = model.generate(IDS).request.options.sampler, output.logits[0][0].numpy()
    uniforms = iter((i + 0.5) / draws for i in range(draws))
    sampler._uniform = lambda position: next(uniforms)
    counts = torch.tensor([sampler(logits.copy(), IDS) for _ in range(draws)]).bincount(minlength=280)
    assert (counts - draws * theirs).abs().max() <= 1.01 and not counts[theirs == 0].any()


@pytest.mark.parametrize(
    ("config", "way_out"),
    [
        ({"num_beams": 4}, {"temperature": 0}),
        ({"do_sample": True, "typical_p": 0.5}, {"temperature": 0}),
        ({"guidance_scale": 2}, None),
    ],
    ids=str,
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(configured, llama, config, way_out):
    session = configured(config).session(**EXACT)
    with pytest.raises(tlu.UnsupportedError, match=f"generation_config.json sets {[*config][-1]}"):
        session.generate(IDS)
    if way_out:
        assert session.generate(IDS, max_new_tokens=4, **way_out).token_ids == reference_greedy(llama, IDS, 4)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (-1, float("nan"), float("inf"), "1")],
        *[("top_k", -1), ("top_k", 0.5), ("top_p", 1.1), ("min_p", -0.1)],
        *[("repetition_penalty", 0), ("seed", "x")],
    ],
)
def test_bad_arguments_are_named(folder, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        tlu.load_model(folder).generate(IDS, **{name: value})


@pytest.mark.parametrize(
    ("name", "bad", "good"),
    [
        ("top_k", -1, 5),
        ("temperature", "hot", 0.5),
        ("repetition_penalty", 0, 1.1),
        ("suppress_tokens", [280], None),
        ("bad_words_ids", [5], None),
        ("sequence_bias", {"(5,)": 1}, None),
    ],
)
def test_a_bad_value_in_the_file_is_named_and_does_not_block_a_call_that_overrides_it(
    configured, name, bad, good
):
    model = configured({"do_sample": True, name: bad})
    with pytest.raises(tlu.FormatError, match=f"generation_config.json: {name}.* Correct the file"):
        model.generate(IDS)
    if good:
        assert model.generate(IDS, max_new_tokens=1, ignore_eos=True, **{name: good}).stop_reason == "length"


def test_a_greedy_call_needs_nothing_of_the_sampling_values(configured, llama):
    session = configured({"do_sample": "yes", "top_k": -1, "max_new_tokens": -1}).session(**EXACT)
    assert session.generate(IDS, temperature=0, max_new_tokens=3).token_ids == reference_greedy(llama, IDS, 3)
