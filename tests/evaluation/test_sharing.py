"""Scoring gives each answer what it would get alone, and computes what answers share once."""

import pytest
import torch

import torch_lm_utils as tlu
from support.parity import assert_close, random_ids
from support.tiny import reference_logits, save_tiny, tiny_model
from torch_lm_utils.evaluation.scoring import score_answers


def scored(model, pairs):
    found = list(score_answers(model.session(cache_dtype=torch.float32)._sequence, pairs))
    assert sorted(index for index, _ in found) == list(range(len(pairs)))
    return [result for _, result in sorted(found)]


def questions(count, shots, length):
    """Four answers of three tokens to each, after the same few-shot examples. No two start alike."""
    contexts = [[*random_ids(shots), i, *random_ids(length - 1, seed=i)] for i in range(count)]
    return [(context, [first, 7, 9]) for context in contexts for first in range(4)]


def counted(model, monkeypatch):
    """The tokens of each step, and the rows of each call of the head, as they come."""
    backend, steps, heads = model._engine.backend, [], []
    step, head = backend.step, backend.head
    monkeypatch.setattr(backend, "step", lambda *given: steps.append(len(given[1])) or step(*given))
    monkeypatch.setattr(backend, "head", lambda *given: heads.append(len(given[1])) or head(*given))
    return steps, heads


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "qwen3_5_text"])
def test_a_tangle_of_shared_prefixes_scores_as_each_pair_alone(family, target, tmp_path):
    oracle = tiny_model(family, max_position_embeddings=1024)
    model = tlu.load_model(save_tiny(oracle, tmp_path), **target)
    # Of two letters, so that pairs repeat, and contexts and answers are prefixes of each other.
    words = [random_ids(2 + seed % 5, seed, vocab_size=7) for seed in range(24)]
    pairs = [([5, 6, *word[: 1 + i % 2]], word[i % 2 :]) for i, word in enumerate(words)]
    long = [5, *random_ids(600)]  # Past a step, and past what a sliding layer can roll back.
    pairs += [(long[:300], long[300:]), (long[:300], [3, 4]), (long[:20], [130, 4]), pairs[0]]
    pairs.append(([5, 6], [int(reference_logits(oracle, [5, 6])[-1].argmax())]))
    found = scored(model, pairs)
    for (context, answer), (logprob, is_greedy) in zip(pairs, found, strict=True):
        logits = reference_logits(oracle, context + answer[:-1])[-len(answer) :]
        expected = logits.log_softmax(-1)[range(len(answer)), answer].sum()
        assert_close(torch.tensor(logprob), expected, atol=2e-3)
        assert is_greedy == (logits.argmax(-1).tolist() == answer)
    assert found[-1][1]


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2"])
@pytest.mark.parametrize(("count", "shots"), [(1, 0), (2, 70), (40, 70)])
def test_examples_questions_and_scored_rows_are_computed_once(family, count, shots, tmp_path, monkeypatch):
    model = tlu.load_model(save_tiny(tiny_model(family), tmp_path))
    steps, heads = counted(model, monkeypatch)
    scored(model, questions(count, shots, 20))
    assert sum(steps) == shots + count * (20 + 4 * 2)
    assert sum(heads) == count * (1 + 4 * 2)
    assert len(steps) <= 21  # Of up to 201 branches.
