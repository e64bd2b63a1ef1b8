import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"
IN_EVERY_RUN = ("tour", "adapters", "chunks")

# What each notebook must print, for its prose to be true.
EXPECTED = {
    "tour": [r"same tokens: True", r"int8 +\d+ +\d+\.\d"],
    "adapters": [
        r" pirate: Arr.*matey",
        r" butler: If I may, madam",
        r" none: (?!Arr|If I may)",
        r"attached: If I may.*\n +afterwards: (?!If I may)",
        r"merged: Arr.*\n +extracted: Arr",
        r"pirate +0% +100% +0%\nbutler +0% +0% +100%",
    ],
    "chunks": [
        r"(?s)' March'.*same memory: True\nnext: ' March'",
        r"in a logit: (\de-0[4-9]|0e\+00)",
        r"with the adapter: [3-9]\d\.\d%\n.*without the adapter: \d\.\d%",
        r"(?s)onnx on cpu.*Paris",
    ],
    "images": [r"house", r"[Rr]ed", r"(?is)stop.*stop"],
    "inside": [
        r"layer 29 +' Paris'",
        r"gives [5-9]\d% of its weight",
        r"(?s)steered:.*(ocean|sea\b|beach)",
        r"stored as int8",
        r"(?s)all heads: loss 1\..*loss 2\.\d+ \(the induction head\)",
        r"depends most on ' France'",
    ],
    "training": [r"weights: +Q8_0", r"before: 0 of 20", r"after: (1[7-9]|20) of 20"],
}


def check_outputs(folder, name):
    (path,) = folder.glob(f"*-{name}.ipynb")
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert not [
        output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"
    ]
    text = "\n".join(output.get("text") or output.data["text/plain"] for output in outputs)
    assert not re.search(r"\r|/(home|root|tmp|Users)/", text)
    for pattern in EXPECTED[name]:
        assert re.search(pattern, text), pattern
    return text


@pytest.mark.parametrize("name", EXPECTED)
def test_a_notebook_is_committed_with_clean_outputs(name):
    check_outputs(FOLDER, name)


def test_the_committed_tour_gives_its_memory_back():
    """A run beside other tests need not, as pages stay while another process maps them."""
    assert re.search(r"released +[+-]\d{1,2} MB", check_outputs(FOLDER, "tour"))


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [name if name in IN_EVERY_RUN else pytest.param(name, marks=pytest.mark.release) for name in EXPECTED],
)
def test_a_notebook_runs_from_top_to_bottom(name, tmp_path):
    subprocess.run([sys.executable, FOLDER / "run.py", name, "--out", tmp_path], check=True)
    check_outputs(tmp_path, name)
