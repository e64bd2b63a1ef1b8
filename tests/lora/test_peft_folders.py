"""The folders that we write for PEFT: what they say about the base model, and what was in them before."""

import json
import warnings
from copy import deepcopy

import peft
import pytest
import torch
import transformers

import torch_lm_utils as tlu
from support import adapters
from support.adapters import peft_adapter
from support.stored import HOME
from support.tiny import reference_logits, save_tiny, tiny_model

IDS = list(range(0, 131, 7))


@pytest.fixture(scope="module")
def checkpoint(llama, tmp_path_factory):
    return save_tiny(llama, tmp_path_factory.mktemp("base"))


def assert_same_logits(model, expected):
    torch.testing.assert_close(
        reference_logits(model, IDS), reference_logits(expected, IDS), atol=1e-4, rtol=0
    )


def config_in(folder):
    return json.loads((folder / "adapter_config.json").read_text())


@pytest.mark.parametrize(
    ("task", "auto"), [("CAUSAL_LM", peft.AutoPeftModelForCausalLM), (None, peft.AutoPeftModel)]
)
def test_the_base_is_still_named_after_filters_and_sums(task, auto, checkpoint, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    expected = peft_adapter(base, tmp_path / "a", task_type=task, revision="v2")
    adapter = tlu.load_adapter(tmp_path / "a")
    (adapter.filter("mlp").scaled(0.5) + adapter.filter("attn") + adapter.filter("mlp").scaled(0.5)).save(
        tmp_path / "b"
    )
    for name in ("base_model_name_or_path", "revision", "task_type", "auto_mapping"):
        assert config_in(tmp_path / "b").get(name) == config_in(tmp_path / "a")[name]
    assert_same_logits(auto.from_pretrained(tmp_path / "b"), expected)
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "b"), expected)


@pytest.mark.parametrize("kind", ["folder", "file", "object"])
def test_config_names_the_base_of_another_format(kind, checkpoint, trained, tmp_path):
    configs = {"folder": checkpoint, "file": checkpoint / "config.json"}
    config = configs.get(kind) or transformers.AutoConfig.from_pretrained(checkpoint)
    tlu.load_adapter(adapters.save_gguf(trained[1], tmp_path / "a.gguf"), config=config).save(tmp_path / "b")
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "b"), trained[1])


@pytest.mark.parametrize("family", ["gemma3", "idefics3"])
def test_paths_become_those_of_a_multimodal_base(family, tmp_path):
    base = tiny_model(family, num_hidden_layers=2)
    expected = peft_adapter(base, tmp_path / "a", target_modules=r".*(language|text)_model.*[qv]_proj")
    adapter = tlu.load_adapter(adapters.litert_tensors(expected, "torch"))
    adapter.save(tmp_path / "b", config=save_tiny(base, tmp_path / "base"))
    assert_same_logits(
        peft.AutoPeftModel.from_pretrained(tmp_path / "b", attn_implementation="eager"), expected
    )


def test_a_sum_of_differently_named_layers(llama, trained, tmp_path):
    state = peft.get_peft_model_state_dict(trained[1])
    state = {name.replace("model.layers", "model.language_model.layers"): t for name, t in state.items()}
    total = tlu.load_adapter(trained[0], include="mlp") + tlu.load_adapter(
        state, include="attn", lora_scaling=1.5
    )
    with pytest.raises(tlu.AdapterError, match="config="):
        total.save(tmp_path)
    total.save(tmp_path, config=llama.config)
    assert_same_logits(peft.PeftModel.from_pretrained(deepcopy(llama), tmp_path), trained[1])


def test_a_blend_has_one_alpha_as_llama_cpp_s_converter_assumes(llama, tmp_path):
    settings = {
        "rank_pattern": {"o_proj": 7},
        "alpha_pattern": {"k_proj": 1, "up_proj": 0},
        "lora_bias": True,
    }
    expected = peft_adapter(llama, tmp_path / "a", **settings)
    adapter = tlu.load_adapter(tmp_path / "a")
    (2 * adapter.filter("mlp") + adapter.filter("attn") - adapter.filter("mlp")).save(tmp_path / "b")
    assert not config_in(tmp_path / "b").get("alpha_pattern")
    with warnings.catch_warnings(action="ignore"):
        assert_same_logits(peft.PeftModel.from_pretrained(deepcopy(llama), tmp_path / "b"), expected)


def test_an_adapter_at_strength_zero_loads_again(llama, trained, tmp_path):
    (0 * tlu.load_adapter(trained[0])).save(tmp_path)
    assert_same_logits(tlu.merge(deepcopy(llama), tlu.load_adapter(tmp_path)), llama)


@pytest.mark.parametrize(
    ("config", "name"), [("base", "base"), ("base/config.json", "base"), ("~/base", "~/base")]
)
def test_the_base_is_named_as_it_was_typed(config, name, llama, trained, tmp_path, monkeypatch):
    llama.config.save_pretrained(tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(HOME, str(tmp_path))
    tlu.load_adapter(peft.get_peft_model_state_dict(trained[1]), lora_scaling=1).save("a", config=config)
    assert config_in(tmp_path / "a")["base_model_name_or_path"] == name


def test_gpt2_s_transposed_weights_need_no_correction(tmp_path):
    config = transformers.GPT2Config(vocab_size=131, n_positions=131, n_embd=24, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    expected = peft_adapter(model, tmp_path / "a", fan_in_fan_out=True)
    tlu.load_adapter(tmp_path / "a").save(tmp_path / "b")
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_same_logits(peft.PeftModel.from_pretrained(model, tmp_path / "b"), expected)


def test_a_classifier_s_adapter_without_its_head(llama, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_config(deepcopy(llama.config))
    peft_adapter(model, tmp_path / "a", task_type="SEQ_CLS")
    for exclude, kind in ((None, peft.PeftModelForSequenceClassification), ("score", peft.PeftModel)):
        tlu.load_adapter(tmp_path / "a", exclude=exclude).save(tmp_path / "b")
        assert type(peft.PeftModel.from_pretrained(deepcopy(model), tmp_path / "b")) is kind


@pytest.fixture
def with_template(trained, tmp_path):
    tlu.load_adapter(trained[0]).save(tmp_path / "source")
    (tmp_path / "source/chat_template.jinja").write_text("the adapter's")
    return tlu.load_adapter(tmp_path / "source")


def test_an_earlier_adapter_s_tokenizer_is_not_taken_on(with_template, trained, tmp_path):
    with_template.save(tmp_path / "out")
    with_template.scaled(2).save(tmp_path / "out")
    tlu.load_adapter(trained[0]).save(tmp_path / "out")
    assert not tlu.load_adapter(tmp_path / "out").tokenizer_files


def test_a_model_s_folder_takes_an_adapter_only_on_request(with_template, llama, trained, tmp_path):
    template = save_tiny(llama, tmp_path / "model") / "chat_template.jinja"
    template.write_text("the model's")
    before = {path: path.read_bytes() for path in template.parent.iterdir()}
    for adapter in (tlu.load_adapter(trained[0]), with_template):
        with pytest.raises(FileExistsError, match=r"would load with this adapter.*overwrite=True"):
            adapter.save(tmp_path / "model")
    assert set(template.parent.iterdir()) == before.keys()
    tlu.load_adapter(trained[0]).save(tmp_path / "model", overwrite=True)
    assert (tmp_path / "model/adapter_config.json").exists()
    assert all(path.read_bytes() == content for path, content in before.items())


def test_a_tokenizer_without_a_model_is_replaced_on_request(with_template, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("saved first")
    with pytest.raises(FileExistsError, match=r"chat_template\.jinja"):
        with_template.save(tmp_path)
    with_template.save(tmp_path, overwrite=True)
    assert tlu.load_adapter(tmp_path).tokenizer_files == with_template.tokenizer_files
