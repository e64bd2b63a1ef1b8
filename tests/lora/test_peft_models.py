"""`load_adapter` of a PEFT model in memory."""

from copy import deepcopy

import peft
import pytest
import torch
from peft.helpers import rescale_adapter_scale
from torch import nn

import torch_lm_utils as tlu
from support.adapters import EXPERTS_AND_ROUTERS, peft_adapter
from support.tiny import reference_logits, tiny_model


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"use_rslora": True, "alpha_pattern": {"up_proj": 2}, "rank_pattern": {"k_proj": 6}}),
        ("llama", {"use_dora": True, "modules_to_save": ["lm_head"], "trainable_token_indices": [7]}),
        ("llama", {"target_modules": ["embed_tokens", "v_proj"], "bias": "all"}),
        ("granitemoe", {"target_modules": ["q_proj"], "target_parameters": EXPERTS_AND_ROUTERS}),
    ],
)
def test_it_gives_what_its_folder_does(family, settings, tmp_path, assert_acts_like):
    model = tiny_model(family, num_hidden_layers=1)
    adapted = peft_adapter(model, tmp_path, **settings)
    adapter = tlu.load_adapter(adapted)
    assert adapter.fingerprint == tlu.load_adapter(tmp_path).fingerprint
    assert_acts_like(adapter, model, adapted)


def test_a_write_on_one_side_never_reaches_the_other(trained):
    adapted = deepcopy(trained[1])
    first, second = tlu.load_adapter(adapted), tlu.load_adapter(adapted)
    fingerprint, logits = first.fingerprint, reference_logits(adapted, [1, 2])
    for factor in second.parameters():
        factor.zero_()
    assert reference_logits(adapted, [1, 2]).equal(logits)
    for parameter in adapted.parameters():
        parameter.data += 1
    assert first.fingerprint == fingerprint


def test_it_gives_the_active_adapter_at_its_present_scale(llama, trained, assert_acts_like):
    adapted = deepcopy(trained[1])
    adapted.add_adapter("other", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    adapted.set_adapter("other")
    with rescale_adapter_scale(adapted, 3):
        assert_acts_like(tlu.load_adapter(nn.DataParallel(adapted)), llama, adapted)
    adapted.base_model.set_adapter(["default", "other"])
    with pytest.raises(tlu.AdapterError, match=r"active adapters \['default', 'other'\]"):
        tlu.load_adapter(adapted)


def test_transformers_own_adapters_and_any_module(llama, tmp_path, assert_acts_like):
    adapted = deepcopy(llama)
    adapted.add_adapter(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    assert_acts_like(tlu.load_adapter(adapted), llama, adapted)

    module, x = nn.Sequential(nn.Linear(4, 3)), torch.randn(4)
    adapted = peft.get_peft_model(
        deepcopy(module), peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    )
    tlu.load_adapter(adapted).save(tmp_path)
    torch.testing.assert_close(peft.PeftModel.from_pretrained(module, tmp_path)(x), adapted(x))


def test_other_methods_and_plain_modules_are_refused(llama):
    with pytest.raises(tlu.UnsupportedError, match=r"is 'IA3'.*Only LORA"):
        tlu.load_adapter(peft.get_peft_model(deepcopy(llama), peft.IA3Config()))
    with pytest.raises(TypeError, match="no PEFT adapter"):
        tlu.load_adapter(llama)


def test_attach_neither_takes_a_peft_model_nor_turns_one_off(llama, trained):
    adapted = deepcopy(trained[1])
    with pytest.raises(TypeError, match="as load_adapter gives"):
        tlu.attach(llama, adapted)
    with pytest.raises(tlu.AdapterError, match="disable_adapter"):
        tlu.attach(adapted, None)
    with adapted.disable_adapter(), tlu.attach(adapted, None):
        assert reference_logits(adapted, [1, 2]).equal(reference_logits(llama, [1, 2]))
