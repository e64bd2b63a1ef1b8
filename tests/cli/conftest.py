import io
from types import SimpleNamespace

import pytest
import torch

from support.adapters import peft_adapter
from support.tiny import save_tiny, tiny_model
from support.tokenizers import add_tokenizer
from torch_lm_cli import main


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A tiny checkpoint and a PEFT adapter of it, with their oracles."""
    root = tmp_path_factory.mktemp("à b")
    base = tiny_model(vocab_size=280)
    add_tokenizer(save_tiny(base, root / "model"))
    adapted = peft_adapter(base, root / "adapter")
    return SimpleNamespace(model=root / "model", adapter=root / "adapter", base=base, adapted=adapted)


@pytest.fixture
def run(capsys, monkeypatch):
    """Run a command line in this process, check its exit status, and give its `.out` and `.err`."""

    def run(*arguments, stdin="", status=0):
        piped = io.BytesIO(stdin if isinstance(stdin, bytes) else stdin.encode())
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(piped, "ascii", "surrogateescape", newline="\n"))
        capsys.readouterr()
        try:
            found = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            found = exit.code
        captured = capsys.readouterr()
        assert found == status, captured
        return captured

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)
