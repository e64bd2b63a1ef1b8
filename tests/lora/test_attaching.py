"""`attach` and `merge` on modules that are not Llamas, and their handles."""

import gc
import weakref
from copy import deepcopy

import pytest
import torch
import transformers
from torch import nn

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.tiny import reference_logits, tiny_model

IDS = list(range(0, 131, 7))


def assert_same_logits(model, expected, atol=1e-4):
    torch.testing.assert_close(
        reference_logits(model, IDS), reference_logits(expected, IDS), atol=atol, rtol=0
    )


@pytest.fixture
def model(llama):
    return deepcopy(llama)


@pytest.mark.parametrize("apply", [tlu.attach, tlu.merge])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_dora": True},
        {"lora_bias": True, "bias": "all"},
        {"target_modules": ["wte", "wpe", "c_proj"], "modules_to_save": ["ln_f", "c_fc"]},
        {"vocab_size": 140, "trainable_token_indices": [14, 135]},
    ],
)
def test_gpt2(apply, settings, tmp_path):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=131, n_positions=131, n_embd=24, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    adapted = peft_adapter(model, tmp_path, **settings)
    apply(model, tlu.load_adapter(tmp_path))
    assert_same_logits(model, adapted)


@pytest.mark.parametrize("apply", [tlu.attach, tlu.merge])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_plain_module(apply, dtype, tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(9, 5), nn.Linear(5, 7, bias=False), nn.Tanh(), nn.Linear(7, 3)).to(
        dtype
    )
    adapted = peft_adapter(deepcopy(module).float(), tmp_path, target_modules=["0", "1", "3"])
    apply(module, tlu.load_adapter(tmp_path))
    ids = torch.arange(9)
    assert module(ids).dtype == dtype
    torch.testing.assert_close(
        module(ids).float(), adapted(ids), atol=0.03 if dtype.itemsize == 2 else 1e-5, rtol=0
    )


def test_gradients_pass_through(model, trained):
    tlu.attach(model, tlu.load_adapter(trained[0]))
    inputs = torch.randn(1, 5, 54, generator=torch.Generator().manual_seed(0), requires_grad=True)
    ours, theirs = (
        torch.autograd.grad(m(inputs_embeds=inputs).logits.mean(), inputs) for m in (model, trained[1])
    )
    torch.testing.assert_close(ours, theirs)


def test_rerunning_a_cell_does_not_stack(model, llama, trained):
    handles = [tlu.attach(model, tlu.load_adapter(trained[0])) for _ in range(2)]
    assert_same_logits(model, trained[1])
    for handle in reversed(handles):
        handle.remove()
        assert_same_logits(model, llama, atol=0)
    assert vars(model).keys() == vars(llama).keys()
    for layer, original in zip(model.modules(), llama.modules(), strict=True):
        assert type(layer) is type(original) and vars(layer).keys() == vars(original).keys()
        assert not layer._forward_hooks


def test_different_adapters_add_up_and_come_off_in_any_order(model, llama, trained):
    adapter = tlu.load_adapter(trained[0])
    first, second = tlu.attach(model, adapter.scaled(-1)), tlu.attach(model, adapter)
    assert_same_logits(model, llama)
    first.remove()
    assert_same_logits(model, trained[1])
    second.remove()
    first.remove()
    assert_same_logits(model, llama, atol=0)


def test_a_failed_attach_changes_nothing(model, llama, trained, tmp_path):
    peft_adapter(llama, tmp_path, use_dora=True)
    with tlu.attach(model, tlu.load_adapter(trained[0])):
        with pytest.raises(tlu.AdapterError, match="DoRA"):
            tlu.attach(model, tlu.load_adapter(tmp_path))
        with pytest.raises(tlu.AdapterError, match=r"remove\(\)"):
            tlu.merge(model, tlu.load_adapter(trained[0]))
        assert_same_logits(model, trained[1])
    assert_same_logits(model, llama, atol=0)


@pytest.mark.parametrize("apply", [tlu.attach, tlu.merge])
def test_one_error_lists_the_mismatches(apply, model, llama, tmp_path):
    peft_adapter(tiny_model(num_key_value_heads=3), tmp_path, target_modules=["q_proj", "v_proj"])
    with pytest.raises(tlu.AdapterError) as caught:
        apply(model, tlu.load_adapter(tmp_path))
    assert "layers.3.self_attn.q_proj: the model has no such module" in str(caught.value)
    assert str(caught.value).count("54 -> 60 features in the adapter and 54 -> 40 in the model") == 3
    assert_same_logits(model, llama, atol=0)


def test_half_a_resize_is_refused(model, llama, tmp_path):
    peft_adapter(llama, tmp_path, vocab_size=140)
    with pytest.raises(tlu.AdapterError, match="resized in only some"):
        tlu.attach(model, tlu.load_adapter(tmp_path, exclude="lm_head"))


def test_the_base_model_is_saved_under_an_adapter_that_resizes_it(model, llama, tmp_path):
    expected = peft_adapter(llama, tmp_path / "adapter", vocab_size=140)
    with tlu.attach(model, tlu.load_adapter(tmp_path / "adapter")):
        for module in (model, deepcopy(model)):
            module.save_pretrained(tmp_path / "saved")
            assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), llama)
            assert module.config.vocab_size == 140
            assert_same_logits(module, expected)
    assert vars(model).keys() == vars(llama).keys()


def test_a_copy_keeps_its_adapter_and_a_dropped_module_is_freed(llama, trained):
    model, adapter = deepcopy(llama), tlu.load_adapter(trained[0])
    tlu.attach(model, adapter)
    copy, reference = deepcopy(model), weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    assert_same_logits(copy, trained[1])
    handle = tlu.attach(copy, adapter)
    assert_same_logits(copy, trained[1])
    handle.remove()
    assert_same_logits(copy, llama, atol=0)


@pytest.mark.parametrize("apply", [tlu.attach, tlu.merge])
def test_autocast_does_not_round_what_outlives_it(apply, model, llama, tmp_path):
    expected = peft_adapter(llama, tmp_path, use_dora=True)
    with torch.autocast("cpu", torch.bfloat16):
        apply(model, tlu.load_adapter(tmp_path))
    assert_same_logits(model, expected)
