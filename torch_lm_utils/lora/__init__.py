"""LoRA adapters: reading, filtering, combining and writing them."""

from torch_lm_utils.lora.adapter import Adapter
from torch_lm_utils.lora.litert_names import is_lora_input_name
from torch_lm_utils.lora.loading import load_adapter

__all__ = ["Adapter", "is_lora_input_name", "load_adapter"]
