"""Exports of every kind of layer and weight for LiteRT-LM, in its stock engine."""

import copy
import json

import pytest
import torch
import transformers
from peft import PeftModel

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.exports import each_quantisation
from support.litert import (
    PROMPTS,
    TARGET,
    assert_engine_follows,
    reference_scores,
    reference_text,
    run_engine,
    save_writer,
)
from support.tiny import save_tiny, tiny_model
from support.tokenizers import CHATML, add_sentencepiece_tokenizer
from torch_lm_cli import main
from torch_lm_utils.export.litert import lowering

pytestmark = pytest.mark.release
SHAPE = {"runtime": "litert-lm", "token_batches": [8], "cache_length": 128}
# Between them, these have every option of the blocks that export.
FAMILIES = (
    "llama",
    "gemma3_text",
    "qwen3_5_text",
    "gemma2",
    "gemma4_text",
    "lfm3",
    "phi3",
    "ministral3",
    "olmo3",
)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_equals_transformers_and_peft(family, tmp_path):
    oracle = save_writer(tmp_path / "model", family, num_hidden_layers=4 if family == "gemma4_text" else 3)
    model, out, sidecar = tlu.load_model(tmp_path / "model"), tmp_path / "out", tmp_path / "a.tflite"
    model.export(out, **SHAPE, lora_rank=4)
    adapted = peft_adapter(oracle, tmp_path / "adapter")
    tlu.load_adapter(tmp_path / "adapter").save(sidecar, "litert", out)
    assert_engine_follows(out, model.tokenizer, [(None, oracle), (sidecar, adapted)])
    assert main(["check", str(out), "--adapter", str(sidecar)]) == 0


def test_commands_train_an_adapter_and_take_it_to_the_engine(tmp_path):
    oracle = save_writer(tmp_path / "model", num_hidden_layers=2)
    model, data, tuned, out = (str(tmp_path / name) for name in ("model", "data.jsonl", "tuned", "out"))
    (tmp_path / "data.jsonl").write_text(f"{json.dumps({'text': PROMPTS[1] + TARGET})}\n" * 8)
    assert main(["finetune", model, data, tuned, "--learning-rate", "0.01"]) == 0
    assert main(["export", model, out, "--runtime", "litert-lm", "--lora-rank", "32"]) == 0
    tunes = [
        (tmp_path / "tuned.tflite", PeftModel.from_pretrained(copy.deepcopy(oracle), tuned)),
        (tmp_path / "other.tflite", peft_adapter(oracle, tmp_path / "other", r=20)),
    ]
    for sidecar, _ in tunes:
        assert main(["convert", str(sidecar.with_suffix("")), str(sidecar), "--config", out]) == 0
    tokenizer = tlu.load_model(model).tokenizer
    assert_engine_follows(tmp_path / "out", tokenizer, [*tunes, (None, oracle)])
    before, after = (reference_scores(each, tokenizer, PROMPTS[1]).sum() for each in (oracle, tunes[0][1]))
    assert after > before + 1


def test_any_adapter_is_merged_in_and_no_sidecar_is_then_written(tmp_path):
    oracle, out = save_writer(tmp_path / "model", num_hidden_layers=1), tmp_path / "out"
    adapted = peft_adapter(oracle, tmp_path / "adapter", use_dora=True, modules_to_save=["lm_head"])
    model = tlu.load_model(tmp_path / "model")
    model.export(out, **SHAPE, adapter=tlu.load_adapter(tmp_path / "adapter"))
    assert_engine_follows(out, model.tokenizer, [(None, adapted)])
    assert main(["check", str(out)]) == 2
    assert main(["check", str(out), "--adapter", str(tmp_path / "adapter")]) == 0
    peft_adapter(oracle, tmp_path / "plain")
    with pytest.raises(tlu.AdapterError, match="no LoRA inputs"):
        tlu.load_adapter(tmp_path / "plain").save(tmp_path / "a.tflite", "litert", out)


def test_a_prompt_can_fill_the_cache_in_batches_of_the_default_sizes(tmp_path):
    oracle = save_writer(tmp_path / "model", "qwen3_5_text", num_hidden_layers=2, full_attention_interval=2)
    prompt = (PROMPTS[2] * 6)[:-12]
    model = tlu.load_model(tmp_path / "model")
    ids = model.tokenizer.encode(prompt)
    model.export(tmp_path / "out", runtime="litert-lm", cache_length=len(ids) + 2)
    [text] = run_engine(tmp_path / "out", [{"prompt": prompt}])
    assert text == reference_text(oracle, model.tokenizer, ids, 2)


@each_quantisation
def test_quantised_weights_lose_about_what_our_own_do(loading, exporting, tmp_path):
    folder, prompts = tmp_path / "model", [PROMPTS[2][:end] for end in range(1, 40, 3)]
    oracle = save_writer(folder, num_hidden_layers=2, tie_word_embeddings=True)
    tlu.load_model(folder, **loading).export(tmp_path / "out", **SHAPE, **exporting)
    scores = torch.tensor(
        run_engine(tmp_path / "out", [{"prompt": text, "target": TARGET} for text in prompts])
    )
    model = tlu.load_model(folder, quantize=(loading | exporting)["quantize"])
    ours, target = [], model.tokenizer.encode(TARGET, add_special_tokens=False)
    for prompt in prompts:
        session = model.session()
        session.feed(model.tokenizer.encode(prompt))
        ours.append(session.score(target))
    expected = torch.stack([reference_scores(oracle, model.tokenizer, prompt) for prompt in prompts])
    assert (scores - expected).square().mean() < 2.5 * (torch.stack(ours) - expected).square().mean()


def test_a_table_that_is_too_large_for_one_tensor_is_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(lowering, "_MAX_VALUES", 2100)
    oracle, model = save_writer(tmp_path, num_hidden_layers=1), tlu.load_model(tmp_path)
    model.export(tmp_path / "out", **SHAPE)
    assert_engine_follows(tmp_path / "out", model.tokenizer, [(None, oracle)])


def test_a_reply_keeps_the_spaces_of_a_sentencepiece_vocabulary(tmp_path):
    oracle = tiny_model(vocab_size=272, num_hidden_layers=1)
    head = oracle.lm_head.weight.data
    head[:268], head[269], head[270:] = 0, -head[268], 0  # So that each token is " the" or " a".
    model = tlu.load_model(add_sentencepiece_tokenizer(save_tiny(oracle, tmp_path), chat_template=CHATML))
    model.export(tmp_path / "out", **SHAPE)
    [text] = run_engine(tmp_path / "out", [{"prompt": "the sea", "count": 8}])
    expected = reference_text(oracle, model.tokenizer, model.tokenizer.encode("the sea"), 8)
    assert text.strip() == expected.strip()
    assert main(["check", str(tmp_path / "out")]) == 0


@pytest.mark.hub
def test_smollm2_holds_a_conversation_in_int4(tmp_path):
    name, questions = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        ["What is the capital of France?", "And of Italy?"],
    )
    tlu.load_model(name).export(tmp_path, runtime="litert-lm", quantize="int4")
    assert (tmp_path / "model.litertlm").stat().st_size < 130e6
    [turns] = run_engine(tmp_path, [{"chat": questions, "count": 64}])
    assert "Paris" in turns[0][0] and "Italy" in turns[1][0]
    texts = [
        text for question, (reply, _) in zip(questions, turns, strict=True) for text in (question, reply)
    ]
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    ids = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(messages)["input_ids"]
    assert turns[1][1] == len(ids) - 1  # All but the line break after the last stop token.
    assert main(["check", str(tmp_path)]) == 0
