"""How the command behaves in a shell: help, mistakes, warnings and pipes."""

import os
import subprocess
import sys

import peft
import pytest
import torch

import torch_lm_utils as tlu
from support.tiny import tiny_model

COMMANDS = [
    "generate",
    "chat",
    "serve",
    "finetune",
    "inspect",
    "convert",
    "extract",
    "merge",
    "quantize",
    "weights",
    "info",
    "bench",
    "check",
]


def test_help_lists_the_commands_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "torch_lm_cli", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "torch_lm_cli" in imported
    assert not imported & {"torch", "torch_lm_utils", "numpy"}
    assert all(name in done.stdout for name in COMMANDS)


def test_the_version_is_the_package_s_and_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "torch_lm_cli", "--version"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == f"torch-lm {tlu.__version__}\n"
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize("command", [*COMMANDS, "weights save", "weights move", "weights inline"])
def test_each_command_has_help(run, command):
    assert run(*command.split(), "--help").out.startswith(f"usage: torch-lm {command}")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "COMMAND"),
        ("generate MODEL", "prompt"),
        ("chat MODEL one two", "two"),
        ("chat MODEL --temprature 1", "--temprature"),
        ("generate MODEL -", "empty"),
        ("generate /no/such/model hi", "not a file or a folder"),
        ("generate ADAPTER hi", "is an adapter"),
        ("generate MODEL hi --adapter MODEL", "is a model"),
        ("generate MODEL hi --include q_proj", "needs an --adapter"),
        ("generate MODEL hi --adapter ADAPTER --include (", "position 0"),
        ("generate MODEL hi --adapter ADAPTER --lora-scaling 2", "(see --lora-scaling)"),
        ("generate MODEL hi --adapter ADAPTER --layers 3-1", "0-3,7"),
        ("generate MODEL hi --temperature -1", "temperature"),
        ("generate MODEL hi --threads 0", "--threads"),
        ("generate MODEL hi --device tpu", "tpu"),
        ("generate MODEL hello --max-length 2", "max_length"),
        ("inspect MODEL --layers 1", "only for an adapter"),
        ("bench MODEL --prompt-tokens 1000000000000", "would pass"),
        ("check MODEL --max-kl nan", "max_kl"),
        ("weights verify MODEL", "model.weights.json"),
    ],
)
def test_a_mistake_is_one_line(run, saved, line, cause):
    paths = {"MODEL": saved.model, "ADAPTER": saved.adapter}
    out, err = run(*(paths.get(word, word) for word in line.split()), status=2)
    assert not out
    assert err.startswith("torch-lm: error: ") and err.count("\n") == 1
    assert cause in err


def test_control_characters_do_not_reach_the_terminal(run):
    err = run("inspect", "/no\x1b[2J\nsuch", status=2).err
    assert err.removesuffix("\n").isprintable()


def test_a_warning_is_one_line(run, tmp_path):
    model = peft.get_peft_model(tiny_model(num_hidden_layers=1), peft.LoraConfig(target_modules=["q_proj"]))
    torch.save(model.state_dict(), tmp_path / "whole.pt")
    (line,) = run("inspect", tmp_path / "whole.pt", "--lora-scaling", 1).err.splitlines()
    assert line.startswith("torch-lm: warning: ") and "a whole model's" in line


def test_a_closed_pipe_is_quiet(saved):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "torch_lm_cli", "generate", saved.model, "the"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
