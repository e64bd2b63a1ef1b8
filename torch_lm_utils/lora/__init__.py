"""LoRA adapters: reading, filtering, combining, extracting and writing them."""

from torch_lm_utils.lora.adapter import Adapter
from torch_lm_utils.lora.extraction import extract_adapter
from torch_lm_utils.lora.litert_names import is_lora_input_name
from torch_lm_utils.lora.loading import load_adapter

__all__ = ["Adapter", "extract_adapter", "is_lora_input_name", "load_adapter"]
