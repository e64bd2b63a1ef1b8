"""Imports run one way, in the order of docs/architecture.md, and no files import each other in a circle."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
ORDER = [
    "storage",
    "external",
    "ops",
    "quant",
    "models",
    "lora",
    "decoder",
    "nn",
    "export",
    "text",
    "media",
    "sampling",
    "sequence",
    "generation",
    "chunks",
    "training",
    "runtime",
    "evaluation",
    "server",
    "diagnostics",
]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "torch_lm_utils").rglob("*.py")
}


def imports_of(module):
    """Those inside functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module in FILES:
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in FILES else node.module for name in names)


def package_of(module):
    return module.partition(".")[2].partition(".")[0]


def test_no_files_import_each_other_in_a_circle():
    order = TopologicalSorter({module: set(imports_of(module)) for module in FILES}).static_order()
    assert set(order) == set(FILES)


def test_a_package_imports_only_those_before_it():
    pairs = {(package_of(module), package_of(other)) for module in FILES for other in imports_of(module)}
    ordered = [pair for pair in pairs if set(pair) <= set(ORDER)]
    assert not [(user, used) for user, used in ordered if ORDER.index(user) < ORDER.index(used)]
    assert not [used for user, used in ordered if user == "text" and used not in ("text", "storage")]


def test_text_files_are_read_and_written_with_a_named_encoding():
    """ruff checks this too, but only where it can tell that a value is a path."""
    for path in [*FILES.values(), *(ROOT / "torch_lm_cli").rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("read_text", "write_text"):
                assert "encoding" in [keyword.arg for keyword in node.keywords], f"{path}:{node.lineno}"


def test_every_package_has_its_place_and_at_most_18_files():
    folders = Counter(path.parent for path in FILES.values())
    assert {folder.name for folder in folders if folder.parent == ROOT / "torch_lm_utils"} == set(ORDER)
    assert max(folders.values()) <= 18
