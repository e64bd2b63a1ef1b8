"""Map a Hugging Face checkpoint, put any LoRA adapter on it, and decode it on native kernels."""

from torch_lm_utils import external, ops, plot
from torch_lm_utils.chunks.chunk import DecoderChunk
from torch_lm_utils.decoder.mask import MaskBuilder
from torch_lm_utils.decoder.rotary import RotaryTable
from torch_lm_utils.errors import AdapterError, ContextOverflowError, Error, FormatError, UnsupportedError
from torch_lm_utils.forking import close_openmp_pool_before_forks as _close_openmp_pool_before_forks
from torch_lm_utils.generation.batch import Batch
from torch_lm_utils.generation.generation import Generation
from torch_lm_utils.lora import Adapter, extract_adapter, is_lora_input_name, load_adapter
from torch_lm_utils.media.data import AudioData, VisionData, combine_audio, combine_vision
from torch_lm_utils.nn import attach, merge, quantize_module
from torch_lm_utils.runtime.info import info
from torch_lm_utils.runtime.loading import load_model
from torch_lm_utils.runtime.model import Model
from torch_lm_utils.runtime.session import Session
from torch_lm_utils.storage import TensorMap, map_region, open_tensors, save_tensors
from torch_lm_utils.training.new_adapter import new_adapter
from torch_lm_utils.version import __version__ as __version__

__all__ = [
    "Adapter",
    "AdapterError",
    "AudioData",
    "Batch",
    "ContextOverflowError",
    "DecoderChunk",
    "Error",
    "FormatError",
    "Generation",
    "MaskBuilder",
    "Model",
    "RotaryTable",
    "Session",
    "TensorMap",
    "UnsupportedError",
    "VisionData",
    "attach",
    "combine_audio",
    "combine_vision",
    "external",
    "extract_adapter",
    "info",
    "is_lora_input_name",
    "load_adapter",
    "load_model",
    "map_region",
    "merge",
    "new_adapter",
    "open_tensors",
    "ops",
    "plot",
    "quantize_module",
    "save_tensors",
]

_close_openmp_pool_before_forks()
