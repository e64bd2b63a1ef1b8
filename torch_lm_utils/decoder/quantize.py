"""Turning float matrices into int8 or int4 ones.

A group's scale is found by search. Each trial maps the group's largest weight to a point at or near the most
negative code (so the scale has a sign, and the extra negative code is not wasted), rounds the weights, and
refits the scale to those codes by least squares. The trial with the least squared error wins.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils import native
from torch_lm_utils.decoder.native_engine import kernels, native_matrix
from torch_lm_utils.decoder.quantized import BLOCK_ROWS, GROUP_COLUMNS, Quantized, layout
from torch_lm_utils.decoder.weights import HEAD, Weights
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.progress import progress

_BITS = {"int8": 8, "int4": 4}
_TRIALS = range(-8, 5)
_TRIAL_SPACING = {8: 0.5, 4: 0.2}
_STEP_ELEMENTS = 2**18


def check_kind(kind: str | None) -> None:
    if kind not in (None, *_BITS):
        raise ValueError(f"quantize must be 'int8', 'int4' or None, not {kind!r}.")


def quantize_weights(weights: Weights, kind: str | None) -> Weights:
    """Every matrix quantised, one at a time. The head keeps 8 bits, since its errors reach the logits whole."""
    check_kind(kind)
    if kind is None:
        return weights
    head = weights.linears[HEAD].weight
    done: dict[int, Quantized] = {}
    linears = {}
    for path, linear in progress(weights.linears.items(), f"Quantising to {kind}"):
        matrix, bits = linear.weight, 8 if linear.weight is head else _BITS[kind]
        if id(matrix) not in done:
            if isinstance(matrix, Quantized) and matrix.bits != bits:
                raise UnsupportedError(
                    f"{path} is already int{matrix.bits}. Quantise the original checkpoint to {kind} instead."
                )
            done[id(matrix)] = matrix if isinstance(matrix, Quantized) else quantize(matrix, bits, path)
        linears[path] = replace(linear, weight=done[id(matrix)])
    return replace(weights, linears=linears)


def quantize(matrix: Tensor, bits: int, name: str) -> Quantized:
    rows, columns = matrix.shape
    codes_shape, scales_shape = layout(rows, columns, bits)
    codes = matrix.new_empty(codes_shape, dtype=torch.uint8)
    scales = matrix.new_empty(scales_shape, dtype=torch.float16)
    if native.module and matrix.is_cpu:
        kernels().quantize(torch.get_num_threads(), native_matrix(matrix), codes, scales)
    else:
        step = max(1, _STEP_ELEMENTS // (BLOCK_ROWS * columns))
        for part in zip(matrix.split(step * BLOCK_ROWS), codes.split(step), scales.split(step), strict=True):
            _quantize_blocks(*part)
    if not scales.isfinite().all():
        raise UnsupportedError(f"{name} cannot be quantised: it holds NaN, infinite or enormous weights.")
    return Quantized(codes, scales, (rows, columns))


def _quantize_blocks(matrix: Tensor, codes: Tensor, scales: Tensor) -> None:
    blocks, groups, bits = codes.shape[:3]
    padding = (0, groups * GROUP_COLUMNS - matrix.shape[1], 0, blocks * BLOCK_ROWS - matrix.shape[0])
    weights = F.pad(matrix.float(), padding).view(blocks, BLOCK_ROWS, groups, GROUP_COLUMNS).transpose(1, 2)
    offset = 2 ** (bits - 1)

    def invert(x: Tensor) -> Tensor:
        return torch.where(x == 0, 0, 1 / x)

    def nearest(inverse_scale: Tensor) -> Tensor:
        return (weights * inverse_scale).clamp_(-offset, offset - 1).round_()

    peak = weights.gather(-1, weights.abs().argmax(-1, keepdim=True))
    best, least_error = torch.zeros_like(peak), torch.full_like(peak, torch.inf)
    for trial in _TRIALS:
        guess = nearest(invert(peak) * -(offset + _TRIAL_SPACING[bits] * trial))
        fitted = (guess * weights).sum(-1, keepdim=True) * invert(guess.square().sum(-1, keepdim=True))
        scale = fitted.half().float()
        error = (weights - scale * nearest(invert(scale))).square().sum(-1, keepdim=True)
        best, least_error = torch.where(error >= least_error, best, scale), torch.minimum(error, least_error)

    chosen = (nearest(invert(best)) + offset).to(torch.uint8)
    if bits == 4:
        chosen = chosen[..., :16] | chosen[..., 16:] << 4
    codes.copy_(chosen.unflatten(-1, (bits, 4)).transpose(2, 3))
    scales.copy_(best.squeeze(-1))
