"""Which model an export was made from, for `torch-lm check` alone.

An export is shipped, so its `origin.json` names only a model on the hub. For a local one it holds a key,
under which the paths are kept in this user's cache.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from torch_lm_utils.storage.formats.json_file import read_json
from torch_lm_utils.storage.sources.source import Source
from torch_lm_utils.storage.system.atomic import atomic_file

ORIGIN = "origin.json"


def write_origin(origin: Mapping[str, Any], folder: Path) -> None:
    """`origin` has the arguments of `load_model`, with absolute paths, and `has_adapter`."""
    text = json.dumps(origin, indent=1)
    if "weight_dir" in origin or Path(origin.get("source", "")).is_absolute():
        key = hashlib.sha256(text.encode()).hexdigest()
        # Without this file, `check` asks for the model.
        with suppress(OSError), atomic_file(_cached(key)) as staged:
            staged.write_text(text, encoding="utf-8")
        text = json.dumps({"key": key, "has_adapter": origin["has_adapter"]}, indent=1)
    (folder / ORIGIN).write_text(text, encoding="utf-8")


def read_origin(files: Source) -> dict[str, Any]:
    """As much of what `write_origin` was given as this machine knows."""
    path = files.find(ORIGIN)
    origin = read_json(path) if path else {}
    key = str(origin.get("key"))
    is_cached = re.fullmatch("[0-9a-f]{64}", key) and _cached(key).is_file()
    return read_json(_cached(key)) | origin if is_cached else origin


def _cached(key: str) -> Path:
    return Path(torch.hub.get_dir()).with_name("torch_lm_utils") / f"{key}.json"
