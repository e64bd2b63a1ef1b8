"""Bytes on disk as tensors: regions, safetensors files, shards, hub ids and manifests."""

from torch_lm_utils.storage.checkpoint import open_tensors
from torch_lm_utils.storage.region import map_region
from torch_lm_utils.storage.safetensors_file import save_tensors
from torch_lm_utils.storage.tensor_map import TensorMap

__all__ = ["TensorMap", "map_region", "open_tensors", "save_tensors"]
