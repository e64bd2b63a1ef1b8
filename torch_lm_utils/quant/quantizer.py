"""Rounding float matrices to integer codes of 3 to 8 bits.

A group's scale is found by search. Each trial maps the group's largest weight to a point at or near the most
negative code (so the scale has a sign, and the extra negative code is not wasted), rounds the weights, and
refits the scale to those codes by least squares. The trial with the least squared error wins.
"""

from functools import reduce
from operator import or_
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils import native
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.progress import progress
from torch_lm_utils.quant.layout import BLOCK_ROWS, GROUP_COLUMNS, POSITIVE_INT4, SCALE_DTYPES, Layout
from torch_lm_utils.quant.matrix import native_matrix
from torch_lm_utils.quant.quantized import Quantized, allocate
from torch_lm_utils.storage.system.memory import drop_mapped_pages

Jobs: TypeAlias = dict[str, tuple[Tensor, Layout]]
"""By name, a float matrix and what it is to become: one of `PLAIN_LAYOUTS`, or `POSITIVE_INT4`."""

_TRIALS = range(-8, 5)
_STEP_ELEMENTS = 2**18


def quantize(jobs: Jobs) -> dict[str, Quantized]:
    """Quantise each named matrix. A mapped one is never copied whole, and does not stay in memory."""
    results = allocate_for(jobs)
    for name, result in progress(results.items(), "Quantising"):
        _quantize_into(result, jobs[name][0])
        check_scales(name, result)
        drop_mapped_pages(jobs[name][0].data_ptr())
    return results


def allocate_for(jobs: Jobs) -> dict[str, Quantized]:
    """An empty result for each job."""
    wanted = [(layout, (matrix.shape[0], matrix.shape[1])) for matrix, layout in jobs.values()]
    return dict(zip(jobs, allocate(wanted, next(iter(jobs.values()))[0].device), strict=True)) if jobs else {}


def check_scales(name: str, result: Quantized) -> None:
    """Raise `UnsupportedError` if they did not fit in float16."""
    if not result.scales.isfinite().all():
        raise UnsupportedError(f"{name} cannot be quantised: it holds NaN, infinite or enormous weights.")


def search_scales(matrix: Tensor, layout: Layout, importance: Tensor | None = None) -> Tensor:
    """The `scales` of a matrix that is one group wide. `importance` weighs each column's squared error."""
    if importance is not None:
        scales = _search(matrix.contiguous(), layout, importance)
        return scales.view(-1, 1, BLOCK_ROWS).to(SCALE_DTYPES[layout.scale_dtype])
    [result] = allocate([(layout, (matrix.shape[0], matrix.shape[1]))], matrix.device)
    _quantize_into(result, matrix)
    return result.scales


def pack_codes(levels: Tensor, layout: Layout) -> Tensor:
    """The `codes` for weights of `scale * levels`, in a matrix of whole blocks and groups."""
    codes = (levels + 2 ** (layout.bits - 1)).to(torch.uint8).reshape(len(levels), -1, GROUP_COLUMNS // 4, 4)
    planes = []
    for width in layout.planes:
        fields = (codes & 2**width - 1).split(width, dim=2)
        planes.append(reduce(or_, (field << index * width for index, field in enumerate(fields))))
        codes = codes >> width
    return torch.unflatten(torch.cat(planes, dim=2), 0, (-1, BLOCK_ROWS)).movedim(1, 3)


def _quantize_into(out: Quantized, matrix: Tensor) -> None:
    if native.module and matrix.is_cpu and out.layout != POSITIVE_INT4:
        native.kernels().quantize(
            torch.get_num_threads(), native_matrix(matrix), out.codes, out.scales, out.layout.bits
        )
        return
    step = max(1, _STEP_ELEMENTS // (BLOCK_ROWS * matrix.shape[1]))
    for part in zip(
        matrix.split(step * BLOCK_ROWS), out.codes.split(step), out.scales.split(step), strict=True
    ):
        _quantize_blocks(*part, out.layout)


def _quantize_blocks(matrix: Tensor, codes: Tensor, scales: Tensor, layout: Layout) -> None:
    blocks, groups = codes.shape[:2]
    padding = (0, groups * GROUP_COLUMNS - matrix.shape[1], 0, blocks * BLOCK_ROWS - matrix.shape[0])
    weights = F.pad(matrix.float(), padding).view(blocks * BLOCK_ROWS, groups, GROUP_COLUMNS)
    best = _search(weights, layout)
    codes.copy_(pack_codes(_nearest(weights * _invert(best), layout).flatten(1), layout))
    scales.copy_(best.view(blocks, BLOCK_ROWS, groups).transpose(1, 2))


def _search(weights: Tensor, layout: Layout, importance: Tensor | None = None) -> Tensor:
    """The scales `[..., 1]` of groups `[..., 32]`. `importance` weighs each column's squared error."""
    offset, spacing = 2 ** (layout.bits - 1), 0.2 if layout.bits <= 4 else 0.5

    def total(x: Tensor) -> Tensor:
        return x.sum(-1, keepdim=True) if importance is None else x @ importance[:, None]

    peak = weights.gather(-1, weights.abs().argmax(-1, keepdim=True))
    if layout == POSITIVE_INT4:  # Then a positive peak has to fit under the largest code.
        peak = weights.amin(-1, keepdim=True).minimum(weights.amax(-1, keepdim=True) * offset / (1 - offset))
    best, least_error = torch.zeros_like(peak), torch.full_like(peak, torch.inf)
    for trial in _TRIALS:
        guess = _nearest(weights * (_invert(peak) * -(offset + spacing * trial)), layout)
        fitted = total(guess * weights) * _invert(total(guess.square()))
        scale = fitted.to(SCALE_DTYPES[layout.scale_dtype]).float()
        error = total((weights - scale * _nearest(weights * _invert(scale), layout)).square())
        best, least_error = torch.where(error >= least_error, best, scale), torch.minimum(error, least_error)
    return best


def _nearest(levels: Tensor, layout: Layout) -> Tensor:
    """Rounds in place, to the signed values that a code can have."""
    offset = 2 ** (layout.bits - 1)
    return levels.clamp_(-offset, offset - 1).round_()


def _invert(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 1e-18, 0, 1 / x)
