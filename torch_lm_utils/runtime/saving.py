"""From a `Model` to a folder that `load_model` and transformers read alike."""

import json
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from torch_lm_utils.errors import Error
from torch_lm_utils.export.description import DESCRIPTION
from torch_lm_utils.models.checkpoint import write_weights
from torch_lm_utils.models.weights import HEAD, Weights
from torch_lm_utils.storage import TensorMap, open_tensors
from torch_lm_utils.storage.atomic import atomic_folder, refuse_leftovers
from torch_lm_utils.storage.manifest import USUAL_NAME
from torch_lm_utils.storage.source import Source, StrPath, local_path
from torch_lm_utils.storage.tokenizer_files import SLOW_VOCABULARY_FILES, tokenizer_file_names, write_files
from torch_lm_utils.text.assets import TextAssets

_CONFIG, _GENERATION, _TEMPLATE = "config.json", "generation_config.json", "chat_template.jinja"
# A loader would take these for rivals to the new checkpoint.
_RIVALS = ("adapter_config.json", "model.safetensors.index.json", USUAL_NAME, DESCRIPTION)
# These name files of the source, which are not saved: Python code, and weights under another name.
_DANGLING_FIELDS = ("auto_map", "custom_pipelines", "transformers_weights")


def save_model(weights: Weights, assets: TextAssets, folder: StrPath) -> None:
    """Write the config, the weights and the tokenizer's files to `folder`, all in one step.

    Files of the same names are replaced, even if they are mapped, and no other file is deleted. If a part
    of another checkpoint would be left over, `FileExistsError` is raised and nothing changes.
    """
    with atomic_folder(folder, owned=partial(checkpoint_files, assets)) as staging:
        write_weights(weights, staging / "model.safetensors")
        write_side_files(_config(weights, open_tensors(staging)), assets, staging)


def check_folder(weights: Weights, assets: TextAssets, folder: StrPath) -> None:
    """Refuse a folder as `save_model` would, but without writing to it, and so before minutes of work."""
    target = local_path(folder)
    nearest = next(path for path in (target, *target.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file; give the name of a folder to write")
    if not os.access(nearest, os.W_OK):
        raise PermissionError(f"{nearest} cannot be written to. Choose another place.")
    with TemporaryDirectory() as scratch:
        write_side_files(dict(weights.config.fields), assets, Path(scratch))
        refuse_leftovers(Path(scratch), target, partial(checkpoint_files, assets))


def write_side_files(fields: dict[str, Any], assets: TextAssets, folder: Path) -> None:
    """Write `config.json` with these fields, and the tokenizer's files."""
    config = {name: value for name, value in fields.items() if name not in _DANGLING_FIELDS}
    files = {name: file.content for name, file in assets.files.items()} | {_CONFIG: _encoded(config)}
    with suppress(Error):  # Token ids need no tokenizer, so one that we cannot parse is saved as it is.
        files |= _with_end_tokens(config, assets) | _template_for_tokenizer(assets)
    write_files(files, folder)


def checkpoint_files(assets: TextAssets, folder: Source) -> list[str]:
    """Those in `folder` that a loader would take for a part of a model with these assets."""
    outranked = SLOW_VOCABULARY_FILES if "tokenizer.json" in assets.files else ()
    tokenizer = [name for name in tokenizer_file_names(folder) if name not in outranked]
    return tokenizer + [name for name in _RIVALS if folder.find(name)]


def _config(weights: Weights, stored: TensorMap) -> dict[str, Any]:
    config = dict(weights.config.fields)
    # A checkpoint may claim a tie and hold a head of its own. Other loaders would drop that head.
    if f"{HEAD}.weight" in stored or f"{HEAD}.codes" in stored:
        config["tie_word_embeddings"] = False
    # An adapter may have shrunk the vocabulary, and torch refuses a padding row outside the embedding.
    if isinstance(pad := config.get("pad_token_id"), int) and pad >= weights.config.vocab_size:
        config["pad_token_id"] = None
    # Merging stores bfloat16 matrices as float16. Unless told, transformers runs in the first tensor's dtype.
    undeclared = not (config.get("dtype") or config.get("torch_dtype"))
    if undeclared and any(stored.spec(name).dtype == torch.bfloat16 for name in stored):
        config["dtype"] = "bfloat16"
    return config


def _with_end_tokens(config: dict[str, Any], assets: TextAssets) -> dict[str, bytes]:
    """The file from which transformers takes its end tokens, if it lacks any at which this model stops.

    It reads only generation_config.json, or else config.json, and never asks the tokenizer.
    """
    name = _GENERATION if _GENERATION in assets.files else _CONFIG
    fields = assets.generation_config.json() if name == _GENERATION else config
    stated = fields.get("eos_token_id")
    listed = stated if isinstance(stated, list) else [] if stated is None else [stated]
    missing = sorted(token for token in assets.eos_token_ids if token not in listed)
    return {name: _encoded(fields | {"eos_token_id": listed + missing})} if missing else {}


def _template_for_tokenizer(assets: TextAssets) -> dict[str, bytes]:
    """A chat template that only a multimodal processor's file holds, where `AutoTokenizer` will find it."""
    files = assets.files
    if "chat_template.json" not in files or _TEMPLATE in files:
        return {}
    if "tokenizer_config.json" in files and files["tokenizer_config.json"].json().get("chat_template"):
        return {}
    template = files["chat_template.json"].json().get("chat_template")
    return {_TEMPLATE: template.encode()} if isinstance(template, str) else {}


def _encoded(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, indent=2).encode()
