"""The files in a model's or an adapter's folder that say how text becomes tokens."""

from collections.abc import Mapping
from pathlib import Path

from torch_lm_utils.storage.formats.text_file import TextFile
from torch_lm_utils.storage.sources.source import Source

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
)
_BPE_FILES = ("vocab.json", "merges.txt")
SLOW_VOCABULARY_FILES = (*_BPE_FILES, "tokenizer.model")
"""A slow tokenizer's vocabulary. We use tokenizer.json instead, but llama.cpp's converter needs the last."""

TEMPLATE_FOLDER = "additional_chat_templates"
"""Holds a NAME.jinja for each chat template other than the default."""


def tokenizer_file_names(source: Source) -> list[str]:
    """The tokenizer files that `source` has, as paths relative to it. Nothing is downloaded."""
    present = source.names()
    needless = _BPE_FILES if "tokenizer.json" in present else ()
    wanted = [name for name in TOKENIZER_FILES + SLOW_VOCABULARY_FILES if name not in needless]
    templates = [name for name in source.names(TEMPLATE_FOLDER) if name.endswith(".jinja") and name[0] != "."]
    return [name for name in wanted if name in present] + [f"{TEMPLATE_FOLDER}/{name}" for name in templates]


def tokenizer_parts(source: Source) -> list[str]:
    """All the files in `source` that some tool would read as a part of its tokenizer."""
    return sorted({*tokenizer_file_names(source), *filter(source.find, _BPE_FILES)})


def read_tokenizer_files(source: Source) -> dict[str, TextFile]:
    """The files of `tokenizer_file_names`, by those names."""
    return {name: TextFile.read(path) for name in tokenizer_file_names(source) if (path := source.find(name))}


def write_files(contents: Mapping[str, bytes], folder: Path) -> None:
    """Write each content under its name in `folder`, making the subfolder of a name that has one."""
    for name, content in contents.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
