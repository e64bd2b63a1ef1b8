"""A real Q8_0 file as a transformers model: its memory, a pipeline, and TRL's trainer."""

import psutil
import pytest
import torch
import transformers

import torch_lm_utils as tlu
from support.gguf_files import write_gguf
from support.modules import formats
from support.parity import mean_kl
from support.tiny import reference_logits

pytestmark = [pytest.mark.release, pytest.mark.hub]
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_q8_0_file_runs_in_a_pipeline_and_trains_in_trl(tmp_path):
    import datasets
    import peft
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    original = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    model = tlu.load_model(write_gguf(original, tmp_path / "model.gguf", "Q8_0"))
    ids = tokenizer.encode("The capital of France is")
    expected = model.session().feed(ids, all_logits=True)

    before = psutil.Process().memory_info().rss
    converted = model.to_transformers()
    assert mean_kl(reference_logits(converted, ids), expected) < 0.01
    assert psutil.Process().memory_info().rss - before < 100e6

    pipeline = transformers.pipeline("text-generation", converted, tokenizer=tokenizer)
    [result] = pipeline("The capital of France is", max_new_tokens=2, do_sample=False)
    assert "Paris" in result["generated_text"]

    example = {"prompt": "A pirate greets you:", "completion": " Arr, matey!"}
    settings = {"max_steps": 4, "learning_rate": 2e-3, "logging_steps": 1, "use_cpu": True, "report_to": []}
    trainer = trl.SFTTrainer(
        converted,
        trl.SFTConfig(str(tmp_path / "run"), **settings),
        train_dataset=datasets.Dataset.from_list([example]),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
    )
    trainer.train()
    assert list(formats(converted).values()) == ["Q8_0"] * 211
    ids = tokenizer.encode(example["prompt"] + example["completion"])
    adapter = tlu.load_adapter(tmp_path / "run" / "checkpoint-4")
    with torch.no_grad():
        assert model.score(ids, adapter=adapter, start=5).mean() > model.score(ids, start=5).mean() + 1
