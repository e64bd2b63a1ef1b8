"""`torch-lm finetune`."""

import json
import signal

import pytest

import torch_lm_utils as tlu
from support.examples import chat
from support.tiny import save_tiny, tiny_model
from support.tokenizers import add_tokenizer
from torch_lm_cli import main
from torch_lm_utils.training.reporting import Printer

EXAMPLES = [chat(f"Say {n}", "ab") for n in range(10)]


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "data.jsonl"
    path.write_text("".join(json.dumps(example) + "\n" for example in EXAMPLES))
    return path


def test_it_writes_an_adapter_that_chat_takes(run, saved, data, tmp_path):
    out = tmp_path / "out"
    printed = run("finetune", saved.model, data, out, "--learning-rate", 0.02, "--epochs", 6).out
    assert printed.count("held-out loss") == 7 and printed.endswith(f"Wrote {out}.\n")
    assert run("chat", saved.model, "Say 11", "--adapter", out, "--max-new-tokens", 5).out == "ab\n"
    assert "--force" in run("finetune", saved.model, data, out, status=2).err


def test_its_flags_are_the_librarys_arguments(run, saved, data, tmp_path):
    flags = "--rank 2 --alpha 5 --include mlp --layers 1-2 --seed 3 --epochs 1 --batch-size 4 --max-length 99"
    run("finetune", saved.model, data, tmp_path / "out", "--held-out", data, *flags.split())
    model = tlu.load_model(saved.model)
    adapter = tlu.new_adapter(model, rank=2, alpha=5, include="mlp", layers=[1, 2], seed=3)
    model.finetune(EXAMPLES, adapter=adapter, held_out=0, seed=3, epochs=1, batch_size=4)
    assert tlu.load_adapter(tmp_path / "out").fingerprint == adapter.fingerprint


def test_it_goes_on_after_ctrl_c_and_from_an_adapter(run, saved, data, tmp_path, monkeypatch):
    def interrupt(_, step):
        if step.number == 1:
            raise KeyboardInterrupt

    command = "finetune", saved.model, data, tmp_path / "out", "--epochs", 1
    with monkeypatch.context() as patch:
        patch.setattr(Printer, "__call__", interrupt)
        assert "--resume" in run(*command, status=130).err
    lines = run(*command, "--resume").out.splitlines()
    assert lines[0].startswith("step 1/2")
    further = run(*command, "--adapter", tmp_path / "out", "--force").out.splitlines()
    assert further[0].split()[-1] == lines[-2].split()[-1]


def test_sigterm_saves_the_run_and_the_same_command_names_resume(run, saved, data, tmp_path, monkeypatch):
    command = "finetune", saved.model, data, tmp_path / "out"
    monkeypatch.setattr(
        Printer, "__call__", lambda _, step: step.number and signal.raise_signal(signal.SIGTERM)
    )
    with pytest.raises(SystemExit, match="143"):
        main(list(map(str, command)))
    assert tlu.open_tensors(tmp_path / "out" / "training_state.safetensors").metadata["step"] == "1"
    assert "(see --resume)" in run(*command, status=2).err


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5", "lfm2_moe"])
def test_what_it_writes_converts_to_gguf(family, run, data, tmp_path):
    model = add_tokenizer(save_tiny(tiny_model(family, vocab_size=280), tmp_path / "model"))
    run("finetune", model, data, tmp_path / "out", "--epochs", 1)
    run("convert", tmp_path / "out", tmp_path / "out.gguf", "--config", model)
    loaded, examples = tlu.load_model(model), EXAMPLES[:1]
    adapters = (tlu.load_adapter(tmp_path / name, config=model) for name in ("out", "out.gguf"))
    trained, converted = (loaded.loss(examples, adapter=adapter) for adapter in adapters)
    assert converted == pytest.approx(trained, abs=1e-2) and trained < loaded.loss(examples)


def test_mistakes_are_named_before_the_model_is_loaded(run, saved, data, tmp_path):
    command = "finetune", tmp_path / "no-model", data, tmp_path / "out"
    assert "--rank" in run(*command, "--adapter", saved.adapter, "--rank", 4, status=2).err
    assert "--include" in run(*command, "--adapter", saved.adapter, "--include", "mlp", status=2).err
    data.write_text(data.read_text() + '{"question": "Why?"}')
    assert "line 11" in run(*command, status=2).err
    assert not (tmp_path / "out").exists()
