"""Turning float matrices into int8 or int4 ones.

A group's scale is found by search. Each trial maps the group's largest weight to a point at or near the most
negative code (so the scale has a sign, and the extra negative code is not wasted), rounds the weights, and
refits the scale to those codes by least squares. The trial with the least squared error wins.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils import native
from torch_lm_utils.decoder.native_engine import kernels, native_matrix
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.models.weights import HEAD, Weights
from torch_lm_utils.progress import progress
from torch_lm_utils.quant.matrix import BLOCK_ROWS, GROUP_COLUMNS, Quantized, layout

_BITS = {"int8": 8, "int4": 4}
_TRIALS = range(-8, 5)
_TRIAL_SPACING = {8: 0.5, 4: 0.2}
_STEP_ELEMENTS = 2**18


def check_kind(kind: str | None) -> None:
    if kind not in (None, *_BITS):
        raise ValueError(f"quantize must be 'int8', 'int4' or None, not {kind!r}.")


def quantize_weights(weights: Weights, kind: str | None) -> Weights:
    """Every matrix quantised, one at a time. The head keeps 8 bits: its errors reach the logits whole."""
    check_kind(kind)
    if kind is None:
        return weights
    head = weights.linears[HEAD].weight
    jobs: dict[int, tuple[Tensor, int, str]] = {}
    for path, linear in weights.linears.items():
        matrix, bits = linear.weight, 8 if linear.weight is head else _BITS[kind]
        if isinstance(matrix, Tensor):
            jobs[id(matrix)] = matrix, bits, path
        elif matrix.bits != bits:
            raise UnsupportedError(
                f"{path} is already int{matrix.bits}. Quantise the original checkpoint to {kind} instead."
            )
    targets = dict(zip(jobs, _allocate(list(jobs.values()), weights.device), strict=True))
    for key, (matrix, bits, path) in progress(jobs.items(), f"Quantising to {kind}"):
        quantize(matrix, bits, path, targets[key])
    linears = {
        path: replace(old, weight=targets.get(id(old.weight), old.weight))
        for path, old in weights.linears.items()
    }
    return replace(weights, linears=linears)


def _allocate(jobs: list[tuple[Tensor, int, str]], device: torch.device) -> list[Quantized]:
    """Empty results in one block of memory, which can have huge pages. Those are read a tenth faster."""
    shapes = [(matrix.shape[0], matrix.shape[1]) for matrix, _, _ in jobs]
    layouts = [layout(*shape, bits) for shape, (_, bits, _) in zip(shapes, jobs, strict=True)]
    sizes = [math.prod(codes) for codes, _ in layouts] + [2 * math.prod(scales) for _, scales in layouts]
    memory = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    if native.module and memory.is_cpu:
        native.module.prefer_huge_pages(memory)
    parts = memory.split(sizes)
    return [
        Quantized(parts[i].view(codes), parts[len(jobs) + i].view(torch.float16).view(scales), shapes[i])
        for i, (codes, scales) in enumerate(layouts)
    ]


def quantize(matrix: Tensor, bits: int, name: str, out: Quantized | None = None) -> Quantized:
    out = out or _allocate([(matrix, bits, name)], matrix.device)[0]
    codes, scales, columns = out.codes, out.scales, matrix.shape[1]
    if native.module and matrix.is_cpu:
        kernels().quantize(torch.get_num_threads(), native_matrix(matrix), codes, scales)
    else:
        step = max(1, _STEP_ELEMENTS // (BLOCK_ROWS * columns))
        for part in zip(matrix.split(step * BLOCK_ROWS), codes.split(step), scales.split(step), strict=True):
            _quantize_blocks(*part)
    if not scales.isfinite().all():
        raise UnsupportedError(f"{name} cannot be quantised: it holds NaN, infinite or enormous weights.")
    return out


def _quantize_blocks(matrix: Tensor, codes: Tensor, scales: Tensor) -> None:
    blocks, groups, bits = codes.shape[:3]
    padding = (0, groups * GROUP_COLUMNS - matrix.shape[1], 0, blocks * BLOCK_ROWS - matrix.shape[0])
    weights = F.pad(matrix.float(), padding).view(blocks, BLOCK_ROWS, groups, GROUP_COLUMNS).transpose(1, 2)
    offset = 2 ** (bits - 1)

    def invert(x: Tensor) -> Tensor:
        return torch.where(x.abs() < 1e-18, 0, 1 / x)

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
