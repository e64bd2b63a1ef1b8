"""Buffer ops, on any device. Each is also `torch.ops.torch_lm_utils.<name>`."""

from torch_lm_utils.ops.combine import combine_embeddings
from torch_lm_utils.ops.copy import copy_buffer
from torch_lm_utils.ops.expand import expand_buffer

__all__ = ["combine_embeddings", "copy_buffer", "expand_buffer"]
