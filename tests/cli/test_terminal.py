"""`torch-lm chat` in a real pseudo-terminal. The oracle is the library, given the whole conversation."""

import os
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import torch_lm_utils as tlu
from support.chats import turn
from support.parity import EXACT
from torch_lm_cli.commands.terminal import converse

pexpect = pytest.importorskip("pexpect")
pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")

UP, LEFT, CTRL_C, ALT_ENTER = "\x1b[A", "\x1b[D", "\x03", "\x1b\r"
# prompt_toolkit turns bracketed pasting on for each prompt, and off when that ends.
PROMPT_STARTS, PROMPT_ENDS = "\x1b[?2004h", "\x1b[?2004l"
JOB = str(Path(__file__).with_name("terminal_job.py"))


@pytest.fixture(scope="module")
def terminal(saved, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    arguments = [JOB, "chat", str(saved.model), "--cache-dtype", "float32", "--max-length", "200"]
    environment = os.environ | {"HOME": str(home), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    child = pexpect.spawn(sys.executable, arguments, env=environment, encoding="utf-8", timeout=300)
    child.expect_exact(PROMPT_STARTS)

    def press(keys):
        """Gives what is shown between the end of the editing and the next prompt."""
        child.send(keys)
        child.expect_exact(PROMPT_ENDS)
        child.expect_exact(PROMPT_STARTS)
        return child.before

    with child:
        yield SimpleNamespace(child=child, press=press)
        child.send(CTRL_C)
        child.expect_exact(PROMPT_STARTS)
        child.send("/bye\r")
        child.expect(pexpect.EOF)
    assert child.exitstatus == 0 and not list(home.iterdir())


@pytest.fixture
def check(saved, terminal):
    """Call it with keys, and the user's turns that the conversation must have after them."""
    model, options = tlu.load_model(saved.model), runpy.run_path(JOB)["OPTIONS"]
    terminal.press("/clear\r")

    def check(keys, *questions, system=None, adapter=None):
        messages = []
        for question in questions:
            messages.append(turn("user", question))
            reply = model.session(adapter=adapter, **EXACT).chat(messages, system=system, **options)
            messages.append(turn("assistant", reply.text))
        assert re.findall(r"([a-z]{8})\r\n\[", terminal.press(keys)) == [reply.text]
        return reply.text

    return check


def test_editing_history_and_pasting(check):
    check(f"the sa{LEFT}e\r", "the sea")
    check(f"{UP}\r", "the sea", "the sea")
    check("\x1b[200~ one\r two\rthree\x1b[201~\r", "the sea", "the sea", " one\n two\nthree")


def test_ctrl_c_clears_the_line_or_ends_the_reply(terminal, check):
    terminal.press(f"never sent{CTRL_C}")
    for message in ("wait", "wait later"):
        terminal.child.send(f"{message}\r")
        terminal.child.expect_exact("waiting")
        terminal.child.sendintr()
        terminal.child.expect_exact(PROMPT_STARTS)
    assert "Forgot" in terminal.press("/undo\r")  # Only a reply that has begun is kept.
    check(f"a{ALT_ENTER}b\r", "a\nb")


def test_ctrl_d_leaves_and_a_dumb_terminal_gets_a_plain_prompt(monkeypatch):
    import tty

    keyboard, device = os.openpty()
    tty.setraw(device)
    stdin, stdout = os.fdopen(device), os.fdopen(os.dup(device), "w")
    with os.fdopen(keyboard, "r+b", 0) as screen, stdin, stdout:
        monkeypatch.setenv("TERM", "dumb")
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr(sys, "stdout", stdout)
        screen.write(b"\x04")
        converse(None)
        assert screen.read(999).removeprefix(b"\x1b[?12l\x1b[?25h").strip() == b">"  # That shows the cursor.


def test_undo_and_mistakes(terminal, check):
    check("one\r", "one")
    terminal.press("/undo\r")
    assert "nothing to undo" in terminal.press("/undo\r")
    check("two\r", "two")
    check(" /three\r", "two", "/three")
    terminal.press("/Undo\r")
    assert "/adapter PATH" in terminal.press("/help\r")
    for typed, cause in (
        ("/udno", "no command"),
        ("/adapter /no/such", "not a file"),
        ("x" * 200, "would pass"),
    ):
        assert cause in terminal.press(f"{typed}\r")
    check("/etc/hosts\r", "two", "/etc/hosts")


def test_a_models_text_cannot_send_escape_codes(terminal):
    assert r"\x1b]0;a\x07\r\x9b" in terminal.press("escape\r")


def test_the_adapter_and_the_system_prompt_can_be_changed(saved, terminal, check):
    plain = check("one\r", "one")
    terminal.press("/undo\r")
    terminal.press(f"/adapter '{saved.adapter}'\r")
    adapted = check("one\r", "one", adapter=tlu.load_adapter(saved.adapter))
    for command in ("/adapter", "/system Be brief.", "/clear"):
        terminal.press(f"{command}\r")
    assert "Be brief." in terminal.press("/system\r")
    assert len({plain, adapted, check("one\r", "one", system="Be brief.")}) == 3
