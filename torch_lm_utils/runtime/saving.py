"""From a `Model` to a folder that `load_model` reads, and other tools too unless it is quantised."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from torch_lm_utils.errors import Error
from torch_lm_utils.models.readers import quantized_file
from torch_lm_utils.models.readers.checkpoint import named_weights, write_weights
from torch_lm_utils.models.weights import Weights
from torch_lm_utils.runtime.older_tools import older_config_fields, older_tokenizer_config
from torch_lm_utils.storage.formats.gguf_file import is_gguf
from torch_lm_utils.storage.formats.safetensors_file import saved_files
from torch_lm_utils.storage.overwriting import FileStamp, FolderKind, Target, stamps
from torch_lm_utils.storage.sources.source import Source
from torch_lm_utils.storage.sources.tokenizer_files import tokenizer_parts, write_files
from torch_lm_utils.text.tokenizer.assets import TextAssets, listed_eos

WEIGHTS = "model.safetensors"
_CONFIG, _GENERATION, _TEMPLATE = "config.json", "generation_config.json", "chat_template.jinja"
_TOKENIZER_CONFIG = "tokenizer_config.json"
# Apart from the tokenizer, what some loader would read from a model's folder.
_MODEL_PART = re.compile(
    r"""(config|adapter_config|export|origin|model\.weights)\.json
    | (model|pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?
    | (chunk_\d+|embedding|head|embedding_and_head)(_batch_\d+)?\.(pte|ptd|onnx|data)""",
    re.VERBOSE,
)
# These name files that are not saved, such as Python code, or hold paths on the machine that wrote them.
_DANGLING_FIELDS = (
    *("auto_map", "custom_pipelines", "transformers_weights", "_name_or_path", "name_or_path"),
    *("special_tokens_map_file", "tokenizer_file", "vocab_file", "merges_file"),
)


def model_parts(folder: Source) -> list[str]:
    """The files in `folder` that belong to a checkpoint or an export."""
    return [*filter(_MODEL_PART.fullmatch, folder.names()), *tokenizer_parts(folder)]


MODEL_FOLDER = FolderKind(
    model_parts,
    partial(saved_files, WEIGHTS),
    "Name a folder. llama.cpp's converter makes GGUF from a float one.",
)


def source_stamps(source: Path) -> frozenset[FileStamp]:
    """The files that a model is read from, as far as a save could replace them. A GGUF file stands alone."""
    if source.is_file() and not is_gguf(source):
        source = source.parent
    return stamps(source / WEIGHTS, source / _CONFIG)


def save_model(weights: Weights, assets: TextAssets, target: Target) -> None:
    """Write the config, the tokenizer's files and the weights, all in one step."""
    with target.folder(MODEL_FOLDER) as staging:
        write_side_files(weights, assets, staging)
        write_weights(weights, staging / WEIGHTS)


def write_side_files(weights: Weights, assets: TextAssets, folder: Path) -> None:
    """Write `config.json` and the tokenizer's files."""
    config = config_fields(weights) | (quantized_file.CONFIG_FIELDS if weights.is_quantized else {})
    files = {name: file.content for name, file in assets.files.items()} | {_CONFIG: _encoded(config)}
    for changes in (partial(_with_end_tokens, config), _template_for_tokenizer, _tokenizer_for_older_tools):
        with suppress(Error):  # Token ids need no tokenizer, so one that we cannot parse is saved as it is.
            files |= changes(assets)
    write_files(files, folder)


def config_fields(weights: Weights) -> dict[str, Any]:
    """The config with which transformers runs these weights."""
    config = _without_dangling(weights.config.fields)
    # A checkpoint may claim a tie and hold a head of its own. Other loaders would drop that head.
    config["tie_word_embeddings"] = weights.is_tied
    # An adapter may have shrunk the vocabulary, and torch refuses a padding row outside the embedding.
    if isinstance(pad := config.get("pad_token_id"), int) and pad >= weights.config.vocab_size:
        config["pad_token_id"] = None
    # Merging stores bfloat16 matrices as float16. Unless told, transformers runs in the first tensor's dtype.
    undeclared = not (config.get("dtype") or config.get("torch_dtype"))
    floats = [matrix for matrix in named_weights(weights).values() if isinstance(matrix, torch.Tensor)]
    if undeclared and any(tensor.dtype == torch.bfloat16 for tensor in floats):
        config["dtype"] = "bfloat16"
    return config | older_config_fields(config)


def _without_dangling(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in _DANGLING_FIELDS}


def _tokenizer_for_older_tools(assets: TextAssets) -> dict[str, bytes]:
    files = {}
    if config := assets.files.get(_TOKENIZER_CONFIG):
        files[_TOKENIZER_CONFIG] = _encoded(older_tokenizer_config(_without_dangling(config.json())))
    if pieces := assets.sentencepiece_model():
        files["tokenizer.model"] = pieces.content
    return files


def _with_end_tokens(config: dict[str, Any], assets: TextAssets) -> dict[str, bytes]:
    """The file from which transformers takes its end tokens, if it lacks any at which this model stops.

    It reads only generation_config.json, or else config.json, and never asks the tokenizer.
    """
    name = _GENERATION if _GENERATION in assets.files else _CONFIG
    fields = assets.generation_config.json() if name == _GENERATION else config
    listed = listed_eos(fields, name)
    missing = sorted(token for token in assets.eos_token_ids if token not in listed)
    return {name: _encoded(fields | {"eos_token_id": listed + missing})} if missing else {}


def _template_for_tokenizer(assets: TextAssets) -> dict[str, bytes]:
    """A chat template that only a multimodal processor's file holds, where `AutoTokenizer` will find it."""
    files = assets.files
    if "chat_template.json" not in files or _TEMPLATE in files:
        return {}
    if _TOKENIZER_CONFIG in files and files[_TOKENIZER_CONFIG].json().get("chat_template"):
        return {}
    template = files["chat_template.json"].json().get("chat_template")
    return {_TEMPLATE: template.encode()} if isinstance(template, str) else {}


def _encoded(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, indent=2).encode()
