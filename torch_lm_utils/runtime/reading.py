"""From a model's files to its weights, and to what it says about text."""

import re
from pathlib import Path
from typing import NamedTuple

from torch_lm_utils.decoder.binding import bind
from torch_lm_utils.errors import AdapterError, Error, FormatError
from torch_lm_utils.garbage import collector_paused
from torch_lm_utils.lora import Adapter, load_adapter
from torch_lm_utils.media.vision import MODEL_TYPES, VisionEncoder
from torch_lm_utils.models.config.fields import Fields
from torch_lm_utils.models.readers.checkpoint import read_weights
from torch_lm_utils.models.readers.config_file import parse_config
from torch_lm_utils.models.readers.gguf import read_gguf
from torch_lm_utils.models.readers.mlx import is_mlx, mlx_tensors
from torch_lm_utils.models.weights import HEAD, Weights
from torch_lm_utils.storage import TensorMap, open_tensors
from torch_lm_utils.storage.formats.gguf_file import GgufFile
from torch_lm_utils.storage.formats.json_file import read_json
from torch_lm_utils.storage.formats.pickle_file import PICKLED
from torch_lm_utils.storage.sources.model_source import ModelSource
from torch_lm_utils.storage.sources.source import Source
from torch_lm_utils.storage.sources.tokenizer_files import (
    SLOW_VOCABULARY_FILES,
    TOKENIZER_FILES,
    read_tokenizer_files,
)
from torch_lm_utils.storage.system.paths import StrPath
from torch_lm_utils.text.gguf.vocabulary import gguf_text_assets
from torch_lm_utils.text.tokenizer.assets import TextAssets

# Any of these may be given in place of its folder. Any other file is taken to hold all the weights.
_SIDE_FILES = ("config.json", *TOKENIZER_FILES, *SLOW_VOCABULARY_FILES)
_ADAPTER_CONFIG = "adapter_config.json"
_SHARD_OR_TEXT = re.compile(r".*(-\d+-of-\d+\.(safetensors|bin)|\.md|\.txt)")


class Checkpoint(NamedTuple):
    """All that a model's files hold."""

    weights: Weights
    assets: TextAssets
    vision: VisionEncoder | None = None
    adapter: Adapter | None = None


def read_model(files: ModelSource, weight_dir: StrPath | None, quantize: str | None) -> Checkpoint:
    """The GGUF model that `files` mean, or else their Hugging Face checkpoint. It is not quantised yet."""
    with files.reading():
        file = files.gguf()
        if file is None:
            return _read_checkpoint(files, weight_dir)
    return read_gguf_model(file, quantize)


@collector_paused()
def read_gguf_model(file: GgufFile, quantize: str | None = None) -> Checkpoint:
    """Everything comes from the file. Its header is checked before any weight is repacked."""
    config, tensors = read_gguf(file, quantize)
    assets = gguf_text_assets(file, config.fields)
    return Checkpoint(read_weights(config, tensors, file.origin, file.parts), assets)


def is_mlx_checkpoint(files: Source, weight_dir: StrPath | None) -> bool:
    """Whether mlx wrote it. Even in floats, transformers would misread some families."""
    path, tensors = _find_config(files), open_tensors(_weight_files(files), weight_dir=weight_dir)
    return is_mlx(Fields(read_json(path), str(path)), tensors)


def _read_checkpoint(files: Source, weight_dir: StrPath | None) -> Checkpoint:
    config_path = _find_config(files)
    fields = read_json(config_path)
    config = parse_config(fields, str(config_path))
    files = _weight_files(files)
    tensors = open_tensors(files, weight_dir=weight_dir)
    if any(".lora_" in name for name in tensors):
        raise _not_a_model(files)
    if config.tie_word_embeddings and PICKLED in tensors.metadata:
        tensors = _without_tied_head(tensors)
    given = Fields(fields, str(config_path))
    named = mlx_tensors(config, given, tensors, str(files)) if is_mlx(given, tensors) else tensors
    weights = read_weights(config, named, str(files), tensors._files())
    # A multimodal model's tokenizer goes by the wrapper's model_type, not by its text decoder's.
    assets = TextAssets({**config.fields, "model_type": fields["model_type"]}, read_tokenizer_files(files))
    vision = VisionEncoder(files, fields, tensors) if assets.model_type in MODEL_TYPES else None
    return Checkpoint(weights, assets, vision, _read_adapter(files, weights))


def _read_adapter(files: Source, weights: Weights) -> Adapter | None:
    """The adapter that lies beside the weights, which transformers applies too."""
    settings = files.find(_ADAPTER_CONFIG)
    if settings is None:
        return None
    names = [name for name in files.names() if name.startswith("adapter_model.")]
    for name in names:
        files.find(name)  # From the hub, this downloads it.
    try:
        if not names:
            raise AdapterError("Its adapter_model.safetensors is missing.")
        adapter = load_adapter(settings, config=weights.config.fields)
        if adapter.format != "peft":  # torchtune, for one, saves merged weights beside its adapter.
            raise AdapterError(f"It is {adapter.format}'s, so the weights may have it merged in already.")
        bind(weights, adapter)
    except Error as error:
        raise AdapterError(
            f"{files} holds an adapter that cannot be applied. To load the model without it, move "
            f"{_ADAPTER_CONFIG} elsewhere. {error}"
        ) from error
    return adapter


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
    if given.startswith("adapter") or (path is None and files.find(_ADAPTER_CONFIG)):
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
