"""The manual's examples run, and its links lead somewhere."""

import re
import textwrap
from pathlib import Path

import pytest

import torch_lm_utils as tlu

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8") for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
EXAMPLE = re.compile(r"^ *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def pages_with_examples():
    for page, text in PAGES.items():
        if code := "".join(EXAMPLE.findall(text)):
            marks = [pytest.mark.hub] if "HuggingFaceTB/" in code else []
            slow = [pytest.mark.release] if page.name == "export.md" else []
            yield pytest.param(page, id=page.name, marks=marks + slow)


@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in EXAMPLE.finditer(PAGES[page]):
        blank_lines = "\n" * PAGES[page].count("\n", 0, example.start(1))  # A traceback then shows the page.
        exec(compile(blank_lines + textwrap.dedent(example[1]), page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page], flags=re.DOTALL)
    targets = re.findall(r"\]\(([^):#]+)[#)]", prose)
    assert not [target for target in targets if not (page.parent / target).exists()]
    for target, anchor in re.findall(r"\]\(([^):#]*)#([^)]+)\)", prose):
        headings = re.findall(r"^#+ (.*)", PAGES[(page.parent / target).resolve() if target else page], re.M)
        assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], target


def test_the_files_that_contributors_are_sent_to_exist():
    named = set(re.findall(r"`([\w/]+(?:/|\.(?:py|h|cpp|cmake|txt)))`", PAGES[ROOT / "CONTRIBUTING.md"]))
    folders = [ROOT / name for name in ("torch_lm_utils", "csrc", "tests")]
    missing = [name for name in named if not any(any(folder.rglob(name)) for folder in folders)]
    assert not [name for name in missing if not (ROOT / name).exists()]


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^::: torch_lm_utils\.(\w+)$", PAGES[ROOT / "docs/api.md"], re.MULTILINE)
    assert sorted(listed) == sorted(tlu.__all__)
