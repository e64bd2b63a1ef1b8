"""Bytes on disk as tensors: regions, safetensors files, shards, hub ids and manifests."""

from torch_lm_utils.storage.formats.safetensors_file import save_tensors
from torch_lm_utils.storage.sources.checkpoint import open_tensors
from torch_lm_utils.storage.system.region import map_region
from torch_lm_utils.storage.tensor_map import TensorMap

__all__ = ["TensorMap", "map_region", "open_tensors", "save_tensors"]
