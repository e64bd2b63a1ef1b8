"""External weights: store each tensor once, and share it between models and exported programs."""

from torch_lm_utils.external.loading import load, read
from torch_lm_utils.external.programs import externalize, internalize
from torch_lm_utils.external.saving import SaveReport, save
from torch_lm_utils.external.upkeep import inline, move, prune, verify

__all__ = [
    "SaveReport",
    "externalize",
    "inline",
    "internalize",
    "load",
    "move",
    "prune",
    "read",
    "save",
    "verify",
]
