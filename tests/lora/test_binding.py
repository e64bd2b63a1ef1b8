"""Adapters on our own `Model`: swapping, quantised weights and merging."""

import re
from copy import copy, deepcopy

import peft
import pytest
import torch
import transformers

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.tiny import WRAPPERS, reference_logits, save_tiny, tiny_model
from support.tokenizers import add_tokenizer
from torch_lm_utils.decoder.binding import bind, fold
from torch_lm_utils.models.weights import EMBEDDING, HEAD
from torch_lm_utils.quant.matrix import to_float32

IDS = list(range(0, 131, 7))
Q, UP = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def checkpoint(llama, tmp_path_factory):
    return save_tiny(llama, tmp_path_factory.mktemp("llama"))


def weights_of(model):
    return model._engine.weights


def fed(model, adapter=None):
    return model.session(adapter=adapter, cache_dtype=torch.float32).feed(IDS, all_logits=True)


def assert_equal(logits, expected):
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_swaps_on_one_session_equal_fresh_ones(backend, llama, checkpoint, trained, tmp_path):
    other = peft_adapter(llama, tmp_path, seed=1, r=7, use_dora=True, modules_to_save=["embed_tokens"])
    first, second = tlu.load_adapter(trained[0]), tlu.load_adapter(tmp_path)
    session = tlu.load_model(checkpoint, backend=backend).session(cache_dtype=torch.float32)
    for step, (adapter, oracle) in enumerate(
        [(first, trained[1]), (second, other), (None, llama), (first, trained[1])]
    ):
        session.set_adapter(adapter)
        logits = session.feed(IDS[4 * step : 4 * step + 4])
        assert_equal(logits, reference_logits(oracle, IDS[: 4 * step + 4])[-1])


def test_a_misfit_is_one_error_and_leaves_the_session_as_it_was(checkpoint, trained, tmp_path):
    peft_adapter(tiny_model(intermediate_size=90), tmp_path, target_modules=["q_proj", "up_proj"])
    adapter = tlu.load_adapter(trained[0])
    session = tlu.load_model(checkpoint).session(adapter=adapter, cache_dtype=torch.float32)
    session.feed(IDS[:5])
    with pytest.raises(tlu.AdapterError, match=r"(?s)layers\.3.*no such module.*layers\.2.*54 -> 90"):
        session.set_adapter(tlu.load_adapter(tmp_path))
    assert_equal(session.feed(IDS[5:]), reference_logits(trained[1], IDS)[-1])


@pytest.mark.parametrize("family", WRAPPERS)
def test_lora_on_a_wrapper_s_encoders_is_refused_with_the_filter_that_leaves_it_out(family, tmp_path):
    base = tiny_model(family)
    oracle = peft_adapter(base, tmp_path / "adapter")
    model, adapter = (
        tlu.load_model(save_tiny(base, tmp_path / "model")),
        tlu.load_adapter(tmp_path / "adapter"),
    )
    if base.config.vision_config:
        with pytest.raises(tlu.AdapterError, match=r"(?s)no such module.*exclude=") as refusal:
            fed(model, adapter)
        adapter = adapter.filter(exclude=re.search(r"exclude='(.*)'", str(refusal.value))[1])
    assert_equal(fed(model, adapter), reference_logits(oracle, IDS))


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.filterwarnings("ignore")
def test_dora_on_quantised_weights(quantize, llama, checkpoint, tmp_path):
    """The oracle is PEFT on the same rounded weights, so the row norms have to be theirs."""
    peft_adapter(llama, tmp_path, use_dora=True)
    model, rounded = tlu.load_model(checkpoint, quantize=quantize, backend="torch"), deepcopy(llama)
    for path, linear in weights_of(model).linears.items():
        rounded.get_submodule(path).weight.data = to_float32(linear.weight)
    expected = reference_logits(peft.PeftModel.from_pretrained(rounded, tmp_path), IDS)
    assert_equal(fed(model, tlu.load_adapter(tmp_path)), expected)


def test_binding_copies_nothing_and_folding_only_what_changes(tmp_path):
    base = tiny_model(tie_word_embeddings=True)
    weights = weights_of(tlu.load_model(save_tiny(base, tmp_path / "model", dtype=torch.bfloat16)))
    oracle = peft_adapter(base, tmp_path / "adapter", target_modules=["q_proj", "lm_head"])
    adapter = tlu.load_adapter(tmp_path / "adapter")
    bound = bind(weights, adapter)
    assert all(bound.linears[path].weight is linear.weight for path, linear in weights.linears.items())
    assert bound.linears[Q].a is adapter[Q].a

    folded = fold(bound)
    assert all(folded.linears[path].weight is weights.linears[path].weight for path in (UP, EMBEDDING))
    assert not folded.config.tie_word_embeddings
    for path in (Q, HEAD):
        layer = oracle.base_model.model.get_submodule(path)
        exact = layer.weight + layer.get_delta_weight("default")
        assert folded.linears[path].weight.element_size() == 2
        torch.testing.assert_close(folded.linears[path].weight.float(), exact, rtol=2**-11, atol=1e-6)


def test_a_merged_lora_bias_gives_a_llama_biases(tmp_path):
    base = tiny_model(attention_bias=False, mlp_bias=False)
    oracle = peft_adapter(base, tmp_path / "adapter", target_modules=["v_proj"], lora_bias=True)
    model, adapter = (
        tlu.load_model(save_tiny(base, tmp_path / "model")),
        tlu.load_adapter(tmp_path / "adapter"),
    )
    expected = reference_logits(oracle, IDS)
    assert_equal(fed(model, adapter), expected)
    model.merged(adapter).save(tmp_path / "merged")
    assert_equal(fed(tlu.load_model(tmp_path / "merged")), expected)
    assert_equal(
        reference_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), IDS),
        expected,
    )


def test_a_family_without_biases_refuses_to_merge_one(tmp_path):
    base = tiny_model("mistral")
    peft_adapter(base, tmp_path / "adapter", lora_bias=True)
    with pytest.raises(tlu.AdapterError, match="mistral"):
        tlu.load_model(save_tiny(base, tmp_path / "model")).merged(tlu.load_adapter(tmp_path / "adapter"))


def test_a_resized_vocabulary_comes_with_its_tokenizer(tmp_path):
    base = tiny_model(vocab_size=280, tie_word_embeddings=True)
    add_tokenizer(save_tiny(base, tmp_path / "model"))
    oracle = peft_adapter(base, tmp_path / "adapter", vocab_size=281, trainable_token_indices=[280])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    model, adapter = tlu.load_model(tmp_path / "model"), tlu.load_adapter(tmp_path / "adapter")
    ids = tokenizer.encode("the <tool>")
    assert ids[-1] == 280 and 280 not in model.tokenizer.encode("the <tool>")
    generation = model.generate("the <tool>", adapter=adapter, max_new_tokens=1, temperature=0)
    assert generation.token_ids == [reference_logits(oracle, ids)[-1].argmax()]
    assert model.merged(adapter).tokenizer.encode("the <tool>") == ids


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_an_edit_in_place_reaches_new_and_running_sessions(backend, llama, checkpoint, trained):
    model, adapter = tlu.load_model(checkpoint, backend=backend), tlu.load_adapter(trained[0])
    running, chunk = (
        model.session(adapter=adapter, cache_dtype=torch.float32),
        model.chunk(range(1), token_batch=1, cache_length=4, adapter=adapter),
    )
    running.feed(IDS[:9])
    unread = running.generate([5], max_new_tokens=4, ignore_eos=True)
    for update in adapter.values():
        update.b.zero_()
    expected = reference_logits(llama, IDS)
    continued = [*IDS[:9], 5, *unread.token_ids]
    assert unread.token_ids == reference_logits(llama, continued)[9:13].argmax(-1).tolist()
    running.rollback(5)
    assert_equal(running.feed(IDS[9:]), expected[-1])
    assert_equal(fed(model, adapter), expected)
    assert_equal(fed(model.merged(adapter)), expected)
    with pytest.raises(tlu.AdapterError, match="edited in place"):
        chunk.run(model.embed([5]))


def zero_through_data(adapter):
    for update in adapter.values():
        update.b.data.zero_()


def zero_one_row_through_numpy(adapter):
    adapter[UP].b.numpy()[5:9] = 0


def take_a_fused_step(adapter):
    parameters = [update.b.requires_grad_() for update in adapter.values()]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(parameters, 0.05, fused=True).step()


@pytest.mark.parametrize("edit", [zero_through_data, zero_one_row_through_numpy, take_a_fused_step])
@pytest.mark.parametrize(("backend", "quantize"), [("native", None), ("native", "int8"), ("torch", "int4")])
@pytest.mark.filterwarnings("ignore")
def test_an_edit_that_torch_does_not_count_reaches_the_model(
    edit, backend, quantize, llama, checkpoint, tmp_path
):
    peft_adapter(llama, tmp_path, use_dora=True)
    model, adapter = (
        tlu.load_model(checkpoint, backend=backend, quantize=quantize),
        tlu.load_adapter(tmp_path),
    )
    running = model.session(adapter=adapter, cache_dtype=torch.float32)
    before = running.feed(IDS, all_logits=True)
    running.rollback(1)
    chunk = model.chunk(range(2), token_batch=2, cache_length=8, adapter=adapter)
    chunk.run(model.embed([5, 6]))
    edit(adapter)
    with pytest.raises(tlu.AdapterError, match="edited in place"):
        chunk.run(model.embed([7, 8]))
    adapter.save(tmp_path / "edited")
    expected = fed(model, tlu.load_adapter(tmp_path / "edited"))
    assert (expected - before).abs().max() > 0.01
    assert torch.equal(fed(model, adapter), expected)
    if edit is zero_one_row_through_numpy:
        running.set_adapter(adapter)
    assert_equal(running.feed(IDS[-1:]), expected[-1])


@pytest.mark.parametrize("strength", [1, 1e-4])
def test_a_merged_model_keeps_a_small_update_for_transformers_too(strength, llama, trained, tmp_path):
    model = tlu.load_model(save_tiny(deepcopy(llama), tmp_path / "base", dtype=torch.bfloat16))
    adapter = tlu.load_adapter(trained[0])
    model.merged(strength * adapter).save(tmp_path / "merged")
    base, merged = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / n) for n in ("base", "merged")
    )
    assert merged.dtype == (torch.bfloat16 if strength == 1 else torch.float32)
    change = merged.get_submodule(Q).weight.float() - base.get_submodule(Q).weight.float()
    expected = strength * adapter[Q].scale * adapter[Q].b @ adapter[Q].a
    assert torch.dist(change, expected) < 0.02 * expected.norm()


@pytest.mark.filterwarnings("ignore")
def test_quantising_again_may_not_round_the_update_away(checkpoint, trained):
    adapter, quantised = 0.01 * tlu.load_adapter(trained[0]), tlu.load_model(checkpoint, quantize="int4")
    with pytest.raises(tlu.AdapterError, match=r"would keep only .*float checkpoint"):
        quantised.merged(adapter, quantize="int4")
    quantised.merged(adapter)
    tlu.load_model(checkpoint).merged(adapter, quantize="int4")


def test_decoding_does_not_read_the_whole_adapter_for_each_token(checkpoint, trained, monkeypatch):
    model, adapter = tlu.load_model(checkpoint), tlu.load_adapter(trained[0])
    session = model.session(adapter=adapter)
    session.feed(IDS)
    reads, checksum = [], tlu.Adapter._checksum.fget
    monkeypatch.setattr(tlu.Adapter, "_checksum", property(lambda self: reads.append(1) or checksum(self)))
    assert len(session.generate([5], max_new_tokens=9, ignore_eos=True).token_ids) == 9
    assert len(reads) <= 1
    reads.clear()
    session.feed([5])
    model.head(model.embed([5], adapter=adapter), adapter=adapter)
    assert not reads


@pytest.mark.parametrize("route", [lambda x: x, copy, lambda x: x.filter("mlp")])
def test_an_adapter_is_read_again_only_once_it_can_have_been_edited(route, checkpoint, trained, monkeypatch):
    model, adapter = tlu.load_model(checkpoint), tlu.load_adapter(trained[0])
    session = model.session(adapter=adapter)
    with monkeypatch.context() as patch:
        patch.setattr(tlu.Adapter, "_present_checksum", None)
        assert repr(adapter) and adapter.fingerprint
        session.feed(IDS[:5])
    route(adapter)["model.layers.1.mlp.up_proj"].a.numpy()[1:] *= -30  # torch does not count this.
    expected = model.session(adapter=1 * adapter).feed(IDS)
    torch.testing.assert_close(session.feed(IDS[5:]), expected, atol=2e-3, rtol=0)


@pytest.mark.filterwarnings("ignore")
def test_an_export_may_not_round_the_update_away(checkpoint, trained, tmp_path):
    pytest.importorskip("onnxscript")
    model, adapter = tlu.load_model(checkpoint, quantize="int4"), 0.01 * tlu.load_adapter(trained[0])
    with pytest.raises(tlu.AdapterError, match="would keep only"):
        model.export(tmp_path / "out", runtime="onnx", quantize="int4", adapter=adapter)
    assert not list(tmp_path.iterdir())
