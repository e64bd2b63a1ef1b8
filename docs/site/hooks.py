"""Gives the site the repository's layout, so that one relative link works in both.

The notebooks, and the source files that the manual links to, become pages too.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
_SOURCE_LINK = re.compile(r"\]\(([^):]+\.py)\)")


class _PageFile(File):
    def is_documentation_page(self) -> bool:
        return True


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb"), ROOT / "LICENSE"]
    linked = {
        (page.parent / link).resolve()
        for page in pages
        for link in _SOURCE_LINK.findall(page.read_text(encoding="utf-8"))
    }
    pages += filter(Path.exists, linked)  # MkDocs reports the links to any others.

    def file_at(path: Path, kind: type[File]) -> File:
        return kind(path.relative_to(ROOT).as_posix(), str(ROOT), config.site_dir, config.use_directory_urls)

    theme = [file for file in files if file.src_dir != config.docs_dir]
    assets = [file_at(path, File) for path in (*ROOT.glob("docs/*.png"), *ROOT.glob("docs/site/*.css"))]
    return Files([*theme, *assets, *(file_at(path, _PageFile) for path in pages)])


def on_page_read_source(page: Page, config: MkDocsConfig) -> str:
    path, text = page.file.src_uri, page.file.content_string
    if path.endswith(".md"):
        return text
    if path.endswith(".ipynb"):
        return "\n\n".join(block for cell in json.loads(text)["cells"] for block in _blocks(cell))
    return f"# {path}\n\n{_fenced(text, 'python' if path.endswith('.py') else 'text')}"


def _blocks(cell: dict[str, Any]) -> Iterator[str]:
    """A notebook's cell and its stored outputs, as Markdown."""
    source = "".join(cell["source"])
    yield _fenced(source, "python") if cell["cell_type"] == "code" else source
    for output in cell.get("outputs", ()):
        data = output.get("data", {})
        if "image/png" in data:
            yield f'<img alt="A plot" src="data:image/png;base64,{data["image/png"].strip()}">'
        else:
            yield _fenced("".join(output.get("text") or data["text/plain"]), "text")


def _fenced(text: str, language: str) -> str:
    return f"````{language}\n{text.rstrip()}\n````"
