"""From a GGUF file to a config, and to tensors under transformers' names."""

from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.readers.gguf.config import read_config
from torch_lm_utils.models.readers.gguf.metadata import Metadata
from torch_lm_utils.models.readers.gguf.tensors import read_tensors
from torch_lm_utils.quant.matrix import Matrix
from torch_lm_utils.storage.formats.gguf_file import GgufFile


def read_gguf_config(file: GgufFile) -> DecoderConfig:
    """The config of the model that the header describes. It raises what `read_gguf` does."""
    return read_config(Metadata(file))


def read_gguf(file: GgufFile, quantize: str | None = None) -> tuple[DecoderConfig, dict[str, Matrix]]:
    """The model's config, and its tensors as `read_weights` takes them. `quantize` is what will follow.

    Raises:
        FormatError: The file is no model, or a key or tensor is missing or has the wrong type or size.
        UnsupportedError: The architecture is unknown, or the file has a key or tensor that we cannot apply.
    """
    metadata = Metadata(file)
    config = read_config(metadata)
    return config, read_tensors(metadata, config, quantize)
