"""/v1/completions through OpenAI's client."""

import pytest

from support.parity import random_ids, reference_greedy
from support.serving import serving
from support.tiny import reference_logits


def test_a_text_gets_sixteen_tokens_whole_or_streamed(client, tiny):
    tokenizer, fields = tiny.model.tokenizer, {"model": "tuned", "prompt": "the sea", "best_of": 1}
    expected = tokenizer.decode(reference_greedy(tiny.oracles["tuned"], tokenizer.encode("the sea"), 16))
    response = client.completions.create(**fields)
    assert (response.object, response.choices[0].text) == ("text_completion", expected)
    chunks = [chunk.choices[0] for chunk in client.completions.create(stream=True, echo=True, **fields)]
    assert "".join(chunk.text for chunk in chunks) == "the sea" + expected
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]


def test_each_prompt_gets_n_choices(client, tiny):
    prompts, options = ["a", [5, 6, 7]], {"temperature": 1.0, "stop": "e"}
    response = client.completions.create(model="owner/base", prompt=prompts, n=2, seed=3, **options)
    assert [choice.text for choice in response.choices] == [
        tiny.model.generate(prompt, seed=seed, max_new_tokens=16, **options).text
        for prompt in prompts
        for seed in (3, 4)
    ]
    assert response.usage.prompt_tokens == 2 + 3


@pytest.mark.parametrize("ends_at_once", [False, True])
def test_an_echo_scores_prompts_as_lm_eval_reads_them(tiny, ends_at_once):
    oracle, prompts = tiny.oracles["tuned"], [random_ids(50), random_ids(2)]
    prompts[0] += reference_greedy(oracle, prompts[0], 2)
    fields = {"max_tokens": 1, "logprobs": 1, "echo": True, "temperature": 0, "seed": 1234}
    with serving(tiny.model, tiny.adapters, token_batch=20) as client:
        client.completions.create(model="tuned", prompt=prompts)  # A cached start would have no scores.
        bias = {"2": 100 if ends_at_once else -100}
        choices = client.completions.create(model="tuned", prompt=prompts, logit_bias=bias, **fields).choices
    for prompt, choice in zip(prompts, choices, strict=True):
        rows = reference_logits(oracle, prompt)[:-1].log_softmax(-1)
        scores, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
        assert (scores[0], tops[0]) == (None, None)
        assert scores[1:-1] == pytest.approx(rows[range(len(rows)), prompt[1:]].tolist(), abs=1e-2)
        is_greedy = [score == max(top.values()) for score, top in zip(scores[1:-1], tops[1:-1], strict=True)]
        assert is_greedy == [best == token for best, token in zip(rows.argmax(-1), prompt[1:], strict=True)]


@pytest.mark.parametrize("stream", [False, True])
def test_offsets_point_at_the_tokens(client, say, stream):
    say(" in the sea")
    for echo in (False, True):
        found = client.completions.create(model="tuned", prompt="é at", logprobs=0, echo=echo, stream=stream)
        choices = [chunk.choices[0] for chunk in found] if stream else found.choices
        text = "".join(choice.text for choice in choices)
        pairs = [
            pair for c in choices for pair in zip(c.logprobs.tokens, c.logprobs.text_offset, strict=True)
        ]
        if echo:
            assert (pairs.pop(0), pairs.pop()) == (("<|begin|>", 0), ("<|im_end|>", len(text)))
        assert text == "é at" * echo + " in the sea" == "".join(token for token, _ in pairs)
        assert all(text.startswith(token, offset) for token, offset in pairs)


def test_no_new_token_is_needed_to_score_a_prompt(client):
    (choice,) = client.completions.create(
        model="tuned", prompt="ab", max_tokens=0, logprobs=0, echo=True
    ).choices
    assert (choice.text, choice.logprobs.tokens) == ("ab", ["<|begin|>", "a", "b"])
