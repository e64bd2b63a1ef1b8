"""LoRA adapters: reading, filtering, combining and writing them, and putting them on any module."""

from torch_lm_utils.lora.adapter import Adapter
from torch_lm_utils.lora.attaching import attach, merge
from torch_lm_utils.lora.litert_names import is_lora_input_name
from torch_lm_utils.lora.loading import load_adapter

__all__ = ["Adapter", "attach", "is_lora_input_name", "load_adapter", "merge"]
