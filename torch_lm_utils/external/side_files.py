"""The files beside a manifest that make its tensors a model: the config, the tokenizer and any adapter.

All the manifests and checkpoints of a folder load with the same ones, so a folder holds only one such set.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from torch_lm_utils.display import listing
from torch_lm_utils.errors import FormatError
from torch_lm_utils.external.store import is_stored_weight
from torch_lm_utils.storage.formats.manifest import read_manifest
from torch_lm_utils.storage.overwriting import refusal
from torch_lm_utils.storage.sources.checkpoint import is_weights_name
from torch_lm_utils.storage.sources.source import Source
from torch_lm_utils.storage.sources.tokenizer_files import tokenizer_file_names

_CONFIG = "config.json"
_NAMES = (
    _CONFIG,
    "preprocessor_config.json",
    "processor_config.json",
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_UNIMPORTANT_FIELDS = dict.fromkeys(("_name_or_path", "transformers_version"))


def model_side_files(source: Source) -> dict[str, bytes]:
    """The contents of a model's side files by name, or nothing if the source is no model."""
    config = source.find(_CONFIG)
    return _read(source) if config and b'"model_type"' in config.read_bytes() else {}


def replaced_side_files(manifest: Path, wanted: Mapping[str, bytes], overwrite: bool) -> list[str]:
    """The files that have to go for `manifest` to load with `wanted`. Raises if they may not."""
    folder = manifest.parent
    present = _read(Source(folder)) if wanted and folder.is_dir() else {}
    compared = {**wanted, **present} if _CONFIG in present else present
    differing = [name for name in compared if not _same(wanted.get(name), present.get(name))]
    if not differing:
        return []
    problem = f"{folder} holds another model's config or tokenizer, which differs in {listing(differing)}."
    others = [name for name in Source(folder).names() if name not in (manifest.name, *present)]
    if users := [name for name in others if _is_model(folder / name)]:
        raise FileExistsError(
            f"{problem} {listing(users)} needs it. Give each model a folder; they can share one weight_dir=."
        )
    if not overwrite:
        raise refusal(problem)
    return list(present)


def _read(source: Source) -> dict[str, bytes]:
    names = [*_NAMES, *tokenizer_file_names(source)]
    return {name: path.read_bytes() for name in names if (path := source.find(name))}


def _same(one: bytes | None, other: bytes | None) -> bool:
    """Whether they are the same file, apart from the layout of JSON and from what wrote it."""
    if one == other or one is None or other is None:
        return one == other
    with suppress(ValueError, TypeError, RecursionError):
        return bool(json.loads(one) | _UNIMPORTANT_FIELDS == json.loads(other) | _UNIMPORTANT_FIELDS)
    return False


def _is_model(path: Path) -> bool:
    if path.suffix == ".json":
        with suppress(FormatError):
            return bool(read_manifest(path).references)
    return is_weights_name(path.name) and not is_stored_weight(path)
