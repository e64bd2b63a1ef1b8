import subprocess
import sys

import nbclient
import nbformat
import pytest

SLOW_LOOP = (
    "import time\n"
    "from torch_lm_utils.progress import progress\n"
    "for seconds in progress([0.6, 0], 'Waiting'): time.sleep(seconds)"
)


@pytest.mark.parametrize(("terminal", "enabled"), [(True, True), (True, False), (False, True)])
def test_a_bar_is_drawn_only_in_a_terminal_and_can_be_silenced(terminal, enabled, monkeypatch):
    """In a process of its own, because other tests turn the hub's switch off for the whole of this one."""
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "0" if enabled else "1")
    code = f"import sys\nsys.stderr.isatty = lambda: {terminal}\n{SLOW_LOOP}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert ("Waiting" in done.stderr) == (terminal and enabled)


def test_a_notebook_gets_a_bar_and_no_warning(monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_PROGRESS_BARS", raising=False)
    cell = nbformat.v4.new_code_cell(SLOW_LOOP)
    shown = str(nbclient.execute(nbformat.v4.new_notebook(cells=[cell])).cells[0].outputs)
    assert "Waiting" in shown
    assert "IProgress" not in shown
