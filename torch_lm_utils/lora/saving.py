"""What a saved adapter replaces, and how a later save recognises it."""

from functools import partial
from pathlib import Path

from torch_lm_utils.storage.formats.safetensors_file import saved_files
from torch_lm_utils.storage.overwriting import FolderKind, Target, refusal
from torch_lm_utils.storage.sources.source import Source
from torch_lm_utils.storage.sources.tokenizer_files import tokenizer_parts
from torch_lm_utils.storage.system.paths import local_path

MARK = "torch_lm_utils.adapter"
"""In the first bytes of each GGUF or LiteRT adapter that we write."""
_MARK_WITHIN = 256
PEFT_WEIGHTS = "adapter_model.safetensors"
_PEFT_FILES = ("adapter_config.json", PEFT_WEIGHTS, "adapter_model.bin")


def _peft_parts(folder: Source) -> list[str]:
    """Beside a model, the tokenizer's files are the model's."""
    names = list(filter(folder.find, _PEFT_FILES))
    return names if folder.find("config.json") else names + tokenizer_parts(folder)


PEFT_FOLDER = FolderKind(
    _peft_parts,
    partial(saved_files, PEFT_WEIGHTS),
    "Name a folder, or pass format='gguf' or format='litert'.",
)


def check_peft_folder(target: Target) -> None:
    """Raise unless an adapter may be saved to this folder."""
    if (local_path(target.path) / "config.json").is_file() and not target.overwrite:
        raise refusal(f"{target.path} holds a model, which would load with this adapter from then on.")
    target.check_folder(PEFT_FOLDER)


def has_mark(path: Path) -> bool:
    """Whether we wrote this GGUF or LiteRT adapter."""
    with path.open("rb") as file:
        return MARK.encode() in file.read(_MARK_WITHIN)
