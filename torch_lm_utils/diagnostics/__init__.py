"""What `torch-lm inspect`, `bench` and `check` report about a user's own files and machine."""

from torch_lm_utils.diagnostics.agreement import check
from torch_lm_utils.diagnostics.contents import describe
from torch_lm_utils.diagnostics.speed import bench

__all__ = ["bench", "check", "describe"]
