"""What acts on someone else's `nn.Module`."""

from torch_lm_utils.nn.attaching import attach
from torch_lm_utils.nn.merging import merge
from torch_lm_utils.nn.quantizing import quantize_module

__all__ = ["attach", "merge", "quantize_module"]
