import importlib
import sys
import time

import nbclient
import nbformat
import pytest

from torch_lm_utils.progress import progress


@pytest.mark.parametrize(("terminal", "enabled"), [(True, True), (True, False), (False, True)])
def test_a_bar_is_drawn_only_in_a_terminal_and_can_be_silenced(terminal, enabled, capsys, monkeypatch):
    switches = importlib.import_module("huggingface_hub.utils.tqdm")
    monkeypatch.setattr(switches, "HF_HUB_DISABLE_PROGRESS_BARS", not enabled)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    for seconds in progress([0.6, 0], "Waiting"):
        time.sleep(seconds)
    assert ("Waiting" in capsys.readouterr().err) == (terminal and enabled)


def test_a_notebook_gets_a_bar_and_no_warning(monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_PROGRESS_BARS", raising=False)
    cell = nbformat.v4.new_code_cell(
        "import time\n"
        "from torch_lm_utils.progress import progress\n"
        "for seconds in progress([0.6, 0], 'Waiting'): time.sleep(seconds)"
    )
    shown = str(nbclient.execute(nbformat.v4.new_notebook(cells=[cell])).cells[0].outputs)
    assert "Waiting" in shown
    assert "IProgress" not in shown
