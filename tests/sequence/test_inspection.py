"""`Session.attention` and `Model.weights` against transformers."""

import numpy as np
import pytest
import torch

import torch_lm_utils as tlu
from support.parity import EXACT, assert_close, random_ids
from support.tiny import FAMILIES, WRAPPERS, save_tiny, tiny_model

IDS = random_ids(40)
DECODERS = [family for family in FAMILIES if family not in WRAPPERS]


def reference_attention(oracle, ids):
    with torch.no_grad():
        found = oracle(input_ids=torch.tensor([ids]), output_attentions=True, use_cache=False).attentions
    return torch.cat([weights for weights in found if weights is not None])


@pytest.fixture(scope="module", params=DECODERS)
def family(request, tmp_path_factory):
    oracle = tiny_model(request.param)
    return oracle, save_tiny(oracle, tmp_path_factory.mktemp(request.param))


def test_attention_equals_transformers(family, target):
    oracle, folder = family
    session, expected = (
        tlu.load_model(folder, **target).session(token_batch=11, **EXACT),
        reference_attention(oracle, IDS),
    )
    session.feed(IDS[:15])
    session.rollback(2)
    assert_close(session.attention(IDS[13:]), expected[:, :, 13:], atol=1e-4)
    assert session.tokens == IDS


def test_attention_of_chosen_layers_with_an_adapter(model, tunes):
    adapter, oracle = tunes[3]
    weights = model.session(adapter=adapter, **EXACT).attention(IDS, layers=[-1, 0])
    assert_close(weights, reference_attention(oracle, IDS)[[-1, 0]], atol=1e-4)


def test_attention_refuses_a_recurrent_layer_and_a_huge_result(tmp_path):
    oracle = tiny_model("lfm2", max_position_embeddings=50_000)
    session = tlu.load_model(save_tiny(oracle, tmp_path)).session()
    with pytest.raises(ValueError, match=r"Layer 0 is recurrent.* are \[1\]"):
        session.attention(IDS, layers=[0])
    with pytest.raises(ValueError, match=r"limit is 4\.0 GB"):
        session.attention([5] * 40_000)
    with pytest.raises(TypeError, match=r"such as \[1\]"):
        session.attention(IDS, layers=1)
    assert not session.position


def test_weights_equal_transformers_state_dict(family):
    oracle, folder = family
    torch.testing.assert_close(
        dict(tlu.load_model(folder).weights), dict(oracle.state_dict()), atol=0, rtol=0
    )


@pytest.mark.parametrize("calibration", [None, ["the rain in the west " * 20]])
def test_quantised_weights_are_those_that_the_model_runs(folder, llama, calibration):
    model = tlu.load_model(folder, quantize="int4", calibration=calibration, backend="torch")
    oracle = tiny_model(vocab_size=280, num_hidden_layers=3, seed=1)
    oracle.load_state_dict(model.weights)
    with torch.no_grad():
        assert_close(model.session(**EXACT).feed(IDS), oracle(torch.tensor([IDS])).logits[0, -1])
    name = "model.layers.1.mlp.up_proj.weight"
    error = model.weights[name] - llama.state_dict()[name]
    assert 0 < error.norm() < 0.2 * llama.state_dict()[name].norm()


def test_weights_cannot_be_changed(model, llama):
    name = "model.layers.0.self_attn.q_proj.weight"
    model.weights[name].zero_()
    assert_close(model.weights[name], llama.state_dict()[name], atol=0)
    with pytest.raises(TypeError):
        model.weights[name] = torch.zeros(1)
    assert "lm_head.weight" in repr(model.weights)
    assert "q_proj" not in model.weights


@pytest.mark.parametrize("wrap", [torch.tensor, np.array, list])
def test_ids_can_be_a_batch_of_one(model, wrap):
    ids = wrap([IDS])
    for name in ("feed", "score", "hidden_states", "attention"):
        found, expected = (getattr(model.session(), name)(own) for own in (ids, IDS))
        torch.testing.assert_close(found, expected, atol=0, rtol=0, equal_nan=True)
    assert model.embed(ids).equal(model.embed(IDS))
    assert model.tokenizer.decode(ids) == model.tokenizer.decode(torch.tensor([IDS]).T)
    assert model.tokenizer.decode(ids) == model.tokenizer.decode(IDS)
    assert model.tokenizer.stream(ids).step(50) == model.tokenizer.stream(IDS).step(50)
    first, second = (model.generate(own, temperature=0, max_new_tokens=3).token_ids for own in (ids, IDS))
    assert first == second
    with pytest.raises((TypeError, ValueError), match="Token ids must be"):
        model.session().feed(wrap([IDS, IDS]))
