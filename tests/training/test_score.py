"""`Model.score` and its gradients, against PEFT's."""

import pytest
import torch
import torch.nn.functional as F

import torch_lm_utils as tlu
from support.adapters import EXPERTS_AND_ROUTERS, peft_adapter
from support.gguf_files import gguf_model, with_weights_of, write_gguf
from support.parity import assert_close, dequantized, random_ids
from support.tiny import FAMILIES, WRAPPERS, reference_logits, save_tiny, tiny_model
from torch_lm_utils.training import attention, scoring
from torch_lm_utils.training.scoring import Scored, score

IDS, START = random_ids(70), 5
BACKENDS = ("native", "torch")


def loss_of(scores):
    """Not a plain mean, so that each token's own gradient matters."""
    return (scores * torch.linspace(-1, 2, len(scores), device=scores.device)).sum()


def reference_scores(model, ids=IDS, start=START):
    logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
    return -F.cross_entropy(logits[start - 1 : -1], torch.tensor(ids[start:]), reduction="none")


def reference_gradients(adapted, folder):
    """PEFT's scores, and its gradients in our shapes: it saves them in the place of its factors."""
    scores = reference_scores(adapted)
    loss_of(scores).backward()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    adapted.save_pretrained(folder / "gradients", save_embedding_layers=False)
    return scores.detach(), torch.cat(
        [part.flatten() for part in tlu.load_adapter(folder / "gradients").parameters()]
    )


def our_gradients(model, folder):
    adapter = tlu.load_adapter(folder).requires_grad_()
    scores = model.score(IDS, adapter=adapter, start=START)
    gradients = torch.autograd.grad(loss_of(scores), list(adapter.parameters()), materialize_grads=True)
    return scores.detach(), torch.cat([part.flatten() for part in gradients])


def check_against_peft(oracle, folder, **settings):
    save_tiny(oracle, folder / "model")
    expected_scores, expected = reference_gradients(
        peft_adapter(oracle, folder, strength=0.05, **settings), folder
    )
    for backend in BACKENDS:
        scores, gradients = our_gradients(tlu.load_model(folder / "model", backend=backend), folder)
        assert_close(scores, expected_scores)
        assert (gradients - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_and_gradients_equal_pefts(family, tmp_path):
    settings = {"target_parameters": EXPERTS_AND_ROUTERS} if family == "granitemoe" else {}
    if family in WRAPPERS:
        settings["target_modules"] = r".*(language|text)_model.*\.(q_proj|o_proj|down_proj|out_proj|w1)"
    check_against_peft(tiny_model(family), tmp_path, **settings)


@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe", "gemma4_text", "qwen3_5_text"])
def test_in_small_pieces(family, tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK_TOKENS", 16)
    monkeypatch.setattr(scoring, "_LOGITS", 1)
    check_against_peft(tiny_model(family), tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head", "embed_tokens", "v_proj"]},
        {"target_modules": ["lm_head"]},
        {"use_dora": True},
        {"layers_to_transform": [3], "target_modules": ["k_proj"]},
    ],
    ids=["ends", "head", "dora", "last-layer"],
)
def test_other_kinds_of_adapter(settings, tmp_path):
    check_against_peft(tiny_model("llama"), tmp_path, **settings)


def check_close_to_peft(model, oracle, folder):
    expected_scores, expected = reference_gradients(peft_adapter(oracle, folder, strength=0.02), folder)
    scores, gradients = our_gradients(model, folder)
    assert (scores - expected_scores).abs().median() < 0.05
    assert F.cosine_similarity(gradients, expected, dim=0) > 0.99


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_quantised_gradients_follow_pefts_on_the_dequantised_weights(kind, backend, tmp_path):
    oracle = tiny_model("llama")
    tlu.load_model(save_tiny(oracle, tmp_path / "model"), quantize=kind).save(tmp_path / kind)
    model = tlu.load_model(tmp_path / kind, backend=backend)
    check_close_to_peft(model, dequantized(oracle, tmp_path / kind), tmp_path)


def test_a_gguf_file_trains_packed(tmp_path):
    pytest.importorskip("gguf")
    oracle = gguf_model()
    write_gguf(oracle, tmp_path / "model.gguf", "Q5_1")
    model = tlu.load_model(tmp_path / "model.gguf")
    check_close_to_peft(model, with_weights_of(tmp_path / "model.gguf", oracle), tmp_path)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    oracle = tiny_model("llama")
    return oracle, save_tiny(oracle, tmp_path_factory.mktemp("llama"))


def test_with_no_adapter_nothing_has_a_gradient(llama, target):
    scores = tlu.load_model(llama[1], **target).score(torch.tensor(IDS))
    assert not scores.requires_grad
    assert_close(scores, reference_logits(llama[0], IDS).log_softmax(-1)[range(69), IDS[1:]])


def test_a_new_adapter_scores_exactly_as_its_base_does(llama):
    model = tlu.load_model(llama[1], quantize="int4")
    scores = model.score(IDS, adapter=tlu.new_adapter(model))
    with torch.inference_mode():
        assert torch.equal(scores, model.score(IDS))


@pytest.mark.parametrize("family", ["llama", "lfm2_moe", "gemma4_text"])
def test_sequences_that_share_a_pass_do_not_see_each_other(family, tmp_path):
    oracle = tiny_model(family)
    model = tlu.load_model(save_tiny(oracle, tmp_path))
    sequences = [Scored(IDS[:30], [3, 4, 20]), Scored(IDS[:9], []), Scored(IDS[30:], [1, 39])]
    expected = [reference_scores(oracle, ids, 1)[[t - 1 for t in targets]] for ids, targets in sequences]
    assert_close(score(model._engine, None, sequences), torch.cat(expected).detach())


def test_several_scores_make_one_loss_under_autocast_and_twice(llama):
    model = tlu.load_model(llama[1])
    adapter = tlu.new_adapter(model, seed=0)
    parameters = list(adapter.parameters())

    def margin():
        return model.score(IDS[:30], adapter=adapter).sum() - model.score(IDS[30:], adapter=adapter).sum()

    expected = torch.autograd.grad(F.logsigmoid(margin() / 100), parameters)
    with torch.autocast("cpu"):
        loss = F.logsigmoid(margin() / 100)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, parameters, retain_graph=True), expected)


def test_bad_arguments(llama):
    model = tlu.load_model(llama[1])
    assert model.score(IDS, start=len(IDS)).shape == model.score([7]).shape == (0,)
    for ids, start in ((IDS, 0), (IDS, 71), ([5, 131], 1), ([-1, 5], 1)):
        with pytest.raises(ValueError, match=r"start must be|out of range"):
            model.score(ids, start=start)
    with pytest.raises(tlu.ContextOverflowError, match="257 tokens"):
        model.score([5] * 257)
    with pytest.raises(TypeError, match="not text"):
        model.score("Hello")
    with pytest.raises(TypeError, match="Expected an Adapter"):
        model.score(IDS, adapter="folder")
