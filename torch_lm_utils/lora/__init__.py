"""LoRA adapters: reading, filtering, combining and writing them, and putting them on any module."""

from torch_lm_utils.lora.adapter import Adapter
from torch_lm_utils.lora.litert_names import is_lora_input_name

__all__ = ["Adapter", "is_lora_input_name"]
