"""Rotating a matrix and its input, so that both have fewer outliers and keep their product.

The input is multiplied by `input_scales`, one for each column, and the matrix divided by them. Then each
group of 32 columns, in both, goes through the orthonormal Hadamard transform, which is its own inverse.
"""

import math
from functools import cache, reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.quant.layout import GROUP_COLUMNS


def rotate_input(x: Tensor, input_scales: Tensor) -> Tensor:
    """What a rotated matrix multiplies for `x` `[n, columns]`, padded to whole groups."""
    return hadamard(x * input_scales)


def rotate_matrix(matrix: Tensor, input_scales: Tensor) -> Tensor:
    """`matrix` `[rows, columns]` rotated, in float32 and padded to whole groups."""
    return hadamard(matrix / input_scales)


def rotate_back(rotated: Tensor, input_scales: Tensor) -> Tensor:
    """The inverse of `rotate_matrix`."""
    return hadamard(rotated)[:, : len(input_scales)] * input_scales


def hadamard(x: Tensor) -> Tensor:
    """The transform of each group along the last axis, which is padded with zeros to whole ones."""
    if padding := -x.shape[-1] % GROUP_COLUMNS:
        x = F.pad(x, (0, padding))
    return (torch.unflatten(x, -1, (-1, GROUP_COLUMNS)) @ _sylvester(x.device)).flatten(-2)


@cache
def _sylvester(device: torch.device) -> Tensor:
    """The orthonormal Hadamard matrix of one group, by Sylvester's construction."""
    with torch.inference_mode(False):  # It is cached, and a later caller may need gradients.
        pair = torch.tensor([[1, 1], [1, -1]], dtype=torch.float32, device=device)
        return reduce(torch.kron, [pair] * int(math.log2(GROUP_COLUMNS))) / math.sqrt(GROUP_COLUMNS)
