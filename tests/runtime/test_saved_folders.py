"""What transformers makes of the folders that `Model.save` writes."""

import json

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.tiny import EAGER, FAMILIES, reference_logits, save_tiny, tiny_model
from support.tokenizers import CHATML, add_tokenizer

IDS = list(range(5, 25))
CHAT = [{"role": "user", "content": "hi there"}]
VOCABULARY = 280


def checkpoint(folder, family="llama", *, dtype=torch.float32, **fields):
    wrapper = {"idefics3": {"image_token_id": 4}, "gemma3": {"image_token_index": 4}}.get(family, {})
    reference = tiny_model(family, **{"vocab_size": VOCABULARY} | wrapper | fields)
    add_tokenizer(save_tiny(reference, folder, dtype=dtype))
    return reference


def edit(path, *dropped, **fields):
    kept = {name: value for name, value in json.loads(path.read_text()).items() if name not in dropped}
    path.write_text(json.dumps(kept | fields))


def loaded(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(folder, **EAGER, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def their_reply(folder, tokens=8):
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        CHAT, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )["input_ids"]
    output = loaded(folder).generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, do_sample=False
    )
    return output[0, prompt.shape[1] :].tolist()


def our_reply(model, tokens=8):
    session = model.session(cache_dtype=torch.float32)
    generation = session.chat(CHAT, max_new_tokens=tokens, temperature=0)
    assert isinstance(generation.text, str)
    return list(generation.token_ids)


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_chats_as_we_do(tmp_path, family):
    checkpoint(tmp_path / "source", family)
    model = tlu.load_model(tmp_path / "source")
    model.save(tmp_path / "saved")
    assert their_reply(tmp_path / "saved") == our_reply(model)
    config = json.loads((tmp_path / "saved/config.json").read_text())
    assert config["architectures"] == [type(loaded(tmp_path / "saved")).__name__]


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_transformers_stops_at_the_end_token_that_an_adapter_brought(tmp_path, has_generation_config):
    peft_adapter(checkpoint(tmp_path / "base"), tmp_path / "adapter")
    if not has_generation_config:
        (tmp_path / "base/generation_config.json").unlink()
    model = tlu.load_model(tmp_path / "base")
    reply = our_reply(model.merged(tlu.load_adapter(tmp_path / "adapter")))
    end = AutoTokenizer.from_pretrained(tmp_path / "base").convert_ids_to_tokens(reply[3])
    add_tokenizer(tmp_path / "adapter", eos_token=end)
    model.merged(tlu.load_adapter(tmp_path / "adapter")).save(tmp_path / "merged")
    assert their_reply(tmp_path / "merged") == reply[: reply.index(reply[3]) + 1]
    assert loaded(tmp_path / "merged").generation_config.eos_token_id == [2, reply[3]]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("size", [VOCABULARY + 3, VOCABULARY + 40])
def test_a_resized_vocabulary_is_declared(tmp_path, size, tied):
    fields = {"vocab_size": VOCABULARY + 20, "tie_word_embeddings": tied}
    oracle = peft_adapter(checkpoint(tmp_path / "base", **fields), tmp_path / "adapter", vocab_size=size)
    edit(tmp_path / "base/config.json", pad_token_id=VOCABULARY + 10)
    tlu.load_model(tmp_path / "base").merged(tlu.load_adapter(tmp_path / "adapter")).save(tmp_path / "merged")
    ids = [*IDS, size - 1]
    assert_close(
        reference_logits(loaded(tmp_path / "merged"), ids), reference_logits(oracle, ids), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("dropped", [(), ("dtype",)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_merged_model_runs_in_the_dtype_of_its_base(tmp_path, dtype, dropped):
    reference = checkpoint(tmp_path / "base", dtype=dtype)
    peft_adapter(reference, tmp_path / "adapter", target_modules=["lm_head", "q_proj"])
    edit(tmp_path / "base/config.json", *dropped)
    tlu.load_model(tmp_path / "base").merged(tlu.load_adapter(tmp_path / "adapter")).save(tmp_path / "merged")
    assert loaded(tmp_path / "merged").dtype == dtype


def test_the_config_names_no_file_that_stayed_with_the_source(tmp_path):
    reference = checkpoint(tmp_path / "source", "phi3")
    (tmp_path / "source/model.safetensors").rename(tmp_path / "source/phi.safetensors")
    code = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    edit(tmp_path / "source/config.json", auto_map=code, transformers_weights="phi.safetensors")
    tlu.load_model(tmp_path / "source").save(tmp_path / "saved")
    model = loaded(tmp_path / "saved", trust_remote_code=True)
    assert_close(reference_logits(model, IDS), reference_logits(reference, IDS))


def test_a_processors_template_reaches_the_tokenizer(tmp_path):
    checkpoint(tmp_path / "source", "idefics3")
    add_tokenizer(tmp_path / "source", chat_template=None)
    (tmp_path / "source/chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    model = tlu.load_model(tmp_path / "source")
    for _ in range(2):
        model.save(tmp_path / "saved")
    assert their_reply(tmp_path / "saved") == our_reply(model)


def test_named_templates_reach_the_tokenizer(tmp_path):
    checkpoint(tmp_path / "source")
    templates = {"default": CHATML, "tool_use": "{{ tools }}"}
    AutoTokenizer.from_pretrained(tmp_path / "source", chat_template=templates).save_pretrained(
        tmp_path / "source"
    )
    tlu.load_model(tmp_path / "source").save(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template == templates


@pytest.mark.parametrize("family", FAMILIES)
def test_the_older_spelling_alone_describes_the_same_model(tmp_path, family):
    checkpoint(tmp_path / "source", family)
    model = tlu.load_model(tmp_path / "source")
    model.save(tmp_path / "saved")
    assert tlu.load_model(tmp_path / "saved").config.layers == model.config.layers
    if model.config.model_type.startswith(("gemma4", "lfm3")):  # These never had another spelling.
        return
    edit(tmp_path / "saved/config.json", "rope_parameters", "dtype")
    assert tlu.load_model(tmp_path / "saved").config.layers == model.config.layers


def test_transformers_refuses_a_quantised_folder_and_says_what_reads_it(tmp_path):
    checkpoint(tmp_path / "source")
    tlu.load_model(tmp_path / "source", quantize="int8").save(tmp_path / "saved")
    with pytest.raises(ValueError, match=r"torch_lm_utils\.load_model"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved")("hi").input_ids


@pytest.mark.parametrize("added", [[], ["<new>"]])
def test_the_sentencepiece_model_is_kept_while_it_is_true(tmp_path, added):
    peft_adapter(checkpoint(tmp_path / "base"), tmp_path / "adapter")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "base")
    tokenizer.add_tokens(added)
    tokenizer.save_pretrained(tmp_path / "adapter")
    (tmp_path / "base/tokenizer.model").write_bytes(b"pieces")
    model = tlu.load_model(tmp_path / "base")
    model.save(tmp_path / "plain")
    model.merged(tlu.load_adapter(tmp_path / "adapter")).save(tmp_path / "merged")
    assert (tmp_path / "plain/tokenizer.model").read_bytes() == b"pieces"
    assert (tmp_path / "merged/tokenizer.model").exists() == (not added)


def test_no_local_path_is_passed_on(tmp_path):
    checkpoint(source := tmp_path / "source")
    edit(source / "config.json", _name_or_path=str(source))
    edit(source / "tokenizer_config.json", name_or_path=str(source), tokenizer_file=str(source / "t.json"))
    tlu.load_model(source).save(tmp_path / "saved")
    assert not [path for path in (tmp_path / "saved").iterdir() if bytes(source) in path.read_bytes()]


def test_a_tokenizer_that_cannot_be_parsed_does_not_stop_a_save(tmp_path):
    checkpoint(tmp_path / "source")
    (tmp_path / "source/tokenizer.json").write_text("{}")
    tlu.load_model(tmp_path / "source").save(tmp_path / "saved")
    assert (tmp_path / "saved/tokenizer.json").read_text() == "{}"
