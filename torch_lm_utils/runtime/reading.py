"""From a model's files to its weights, and to what it says about text."""

import re
import warnings
from pathlib import Path

from torch_lm_utils.errors import FormatError
from torch_lm_utils.models.checkpoint import read_weights
from torch_lm_utils.models.config_file import parse_config
from torch_lm_utils.models.fields import Fields
from torch_lm_utils.models.gguf import read_gguf
from torch_lm_utils.models.mlx import is_mlx, mlx_tensors
from torch_lm_utils.models.weights import HEAD, Weights
from torch_lm_utils.runtime.vision import MODEL_TYPES, VisionEncoder
from torch_lm_utils.storage import TensorMap, open_tensors
from torch_lm_utils.storage.gguf_file import GgufFile
from torch_lm_utils.storage.json_file import read_json
from torch_lm_utils.storage.model_source import ModelSource
from torch_lm_utils.storage.pickle_file import PICKLED
from torch_lm_utils.storage.source import Source, StrPath
from torch_lm_utils.storage.tokenizer_files import (
    SLOW_VOCABULARY_FILES,
    TOKENIZER_FILES,
    read_tokenizer_files,
)
from torch_lm_utils.text.assets import TextAssets
from torch_lm_utils.text.gguf_vocabulary import gguf_text_assets

# Any of these may be given in place of its folder. Any other file is taken to hold all the weights.
_SIDE_FILES = ("config.json", *TOKENIZER_FILES, *SLOW_VOCABULARY_FILES)
_SHARD_OR_TEXT = re.compile(r".*(-\d+-of-\d+\.(safetensors|bin)|\.md|\.txt)")


def read_model(
    files: ModelSource, weight_dir: StrPath | None, quantize: str | None
) -> tuple[Weights, TextAssets]:
    """The GGUF model that `files` mean, or else their Hugging Face checkpoint. It is not quantised yet."""
    with files.reading():
        file = files.gguf()
        if file is None:
            return _read_checkpoint(files, weight_dir)
    return read_gguf_model(file, quantize)


def read_gguf_model(file: GgufFile, quantize: str | None = None) -> tuple[Weights, TextAssets]:
    """Everything comes from the file. Its header is checked before any weight is repacked."""
    config, tensors = read_gguf(file, quantize)
    assets = gguf_text_assets(file, config.fields)
    return read_weights(config, tensors, file.origin), assets


def vision_encoder(files: Source, assets: TextAssets, weight_dir: StrPath | None) -> VisionEncoder | None:
    """For the model that `read_model` gave with these `assets`, if it takes pictures."""
    return VisionEncoder(_weight_files(files), weight_dir) if assets.model_type in MODEL_TYPES else None


def is_mlx_checkpoint(files: Source, weight_dir: StrPath | None) -> bool:
    """Whether mlx wrote it. Even in floats, transformers would misread some families."""
    path, tensors = _find_config(files), open_tensors(_weight_files(files), weight_dir=weight_dir)
    return is_mlx(Fields(read_json(path), str(path)), tensors)


def _read_checkpoint(files: Source, weight_dir: StrPath | None) -> tuple[Weights, TextAssets]:
    config_path = _find_config(files)
    fields = read_json(config_path)
    config = parse_config(fields, str(config_path))
    files = _weight_files(files)
    tensors = open_tensors(files, weight_dir=weight_dir)
    if any(".lora_" in name for name in tensors):
        raise _not_a_model(files)
    if files.find("adapter_config.json"):
        warnings.warn(
            f"{files} also holds an adapter, which is not applied. Pass adapter=load_adapter(...) to use it.",
            stacklevel=4,
        )
    if config.tie_word_embeddings and PICKLED in tensors.metadata:
        tensors = _without_tied_head(tensors)
    given = Fields(fields, str(config_path))
    named = mlx_tensors(config, given, tensors, str(files)) if is_mlx(given, tensors) else tensors
    weights = read_weights(config, named, str(files))
    # A multimodal model's tokenizer goes by the wrapper's model_type, not by its text decoder's.
    text_fields = {**config.fields, "model_type": fields["model_type"]}
    return weights, TextAssets(text_fields, read_tokenizer_files(files))


def _weight_files(files: Source) -> Source:
    if files.file and (files.file.name in _SIDE_FILES or _SHARD_OR_TEXT.fullmatch(files.file.name)):
        return Source(files.file.parent)
    return files


def _without_tied_head(tensors: TensorMap) -> TensorMap:
    """`torch.save` lists a tied pair under both names, where safetensors leaves the head out."""
    views = {name: (tensor.data_ptr(), tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
    heads = [name for name in views if name.endswith(f"{HEAD}.weight")]
    tied = [f"^{re.escape(name)}$" for name in heads if list(views.values()).count(views[name]) > 1]
    return tensors.filter(exclude=tied) if tied else tensors


def _find_config(files: Source) -> Path:
    given = files.file.name if files.file else ""
    path = files.find("config.json")
    if given.startswith("adapter") or (path is None and files.find("adapter_config.json")):
        raise _not_a_model(files)
    if path is None:
        raise FileNotFoundError(
            f"{files} has no config.json{' beside it' if given else ''}, so it is not a model."
        )
    return path


def _not_a_model(files: Source) -> FormatError:
    return FormatError(
        f"{files} is an adapter, not a model. Load its base model, and pass adapter=load_adapter(...)."
    )
