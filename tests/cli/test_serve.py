"""`torch-lm serve` as a process. tests/server/ has what it serves."""

import errno
import os
import re
import signal
import socket
import subprocess
import sys

import openai
import pytest

from support.parity import reference_greedy
from support.tokenizers import open_tokenizer


@pytest.mark.posix
def test_it_serves_the_model_and_named_adapters_until_sigterm(saved):
    flags = ["--adapter", f"tuned={saved.adapter}", "--port", "0", "--cache-dtype", "float32"]
    command = [sys.executable, "-m", "torch_lm_cli", "serve", saved.model, *flags]
    environment = os.environ | {"TORCH_LM_API_KEY": "sesame"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/v1", process.stderr.readline())[0]
            with openai.OpenAI(base_url=url, api_key="sesame", max_retries=0) as client:
                assert [each.id for each in client.models.list()] == ["model", "tuned"]
                with pytest.raises(openai.AuthenticationError):
                    client.with_options(api_key="other").models.list()
                chunks = client.completions.create(model="tuned", prompt=[5, 6], max_tokens=8, stream=True)
                process.send_signal(signal.SIGTERM)
                text = "".join(chunk.choices[0].text for chunk in chunks)
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()
    assert text == open_tokenizer(saved.model).decode(reference_greedy(saved.adapted, [5, 6], 8))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api-key", ""], "API key must be"),
        (["--allow-origin", "*"], "An origin is a scheme"),
        (["--adapter", "ADAPTER"], "NAME=SOURCE"),
        (["--adapter", "model=ADAPTER"], "'model' is given twice"),
        (["--adapter", "a=/no/such/adapter"], "not a file or a folder"),
        (["--slots", "0"], "slots must be at least 1"),
        (["--max-length", "9999"], "max_length"),
    ],
    ids=str,
)
def test_a_mistake_shows_before_it_serves(run, saved, flags, cause):
    flags = [flag.replace("ADAPTER", str(saved.adapter)) for flag in flags]
    assert cause in run("serve", saved.model, "--port", 0, *flags, status=2).err


def test_an_address_beyond_loopback_needs_a_key(run, saved, monkeypatch):
    monkeypatch.delenv("TORCH_LM_API_KEY", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("It would have listened."))
    for host in ("0.0.0.0", "::", "", "site.test"):
        assert "needs an --api-key" in run("serve", saved.model, "--host", host, status=2).err


def test_a_port_that_is_taken_shows_before_the_model_is_loaded(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        error = run("serve", "/no/such/model", "--port", taken.getsockname()[1], status=2).err
    assert f"[Errno {errno.EADDRINUSE}]" in error
