"""The parts of a layer, as data: their sizes, their settings and the names of their modules.

A layer is a mixer, which lets tokens see each other, and a feed-forward block, which works on each token
alone. `decoder/` defines what each block computes. Names are transformers' own, relative to the layer.
"""

from torch_lm_utils.models.blocks.base import Block, Branch, Fusion, Shapes
from torch_lm_utils.models.blocks.feed_forward import (
    Activation,
    Dense,
    Experts,
    FeedForward,
    Parallel,
    PerLayerGate,
)
from torch_lm_utils.models.blocks.layer import Layer
from torch_lm_utils.models.blocks.mixers import (
    Attention,
    DeltaRule,
    Mixer,
    QueryGrowth,
    Recurrent,
    Rope,
    ShortConvolution,
)

__all__ = [
    "Activation",
    "Attention",
    "Block",
    "Branch",
    "DeltaRule",
    "Dense",
    "Experts",
    "FeedForward",
    "Fusion",
    "Layer",
    "Mixer",
    "Parallel",
    "PerLayerGate",
    "QueryGrowth",
    "Recurrent",
    "Rope",
    "Shapes",
    "ShortConvolution",
]
