"""From another program's encoding to our layout. No weight changes its value."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils import native
from torch_lm_utils.progress import progress
from torch_lm_utils.quant.encodings import Bits, Encoding
from torch_lm_utils.quant.layout import BLOCK_ROWS, GROUP_COLUMNS, Layout
from torch_lm_utils.quant.quantized import Quantized, allocate
from torch_lm_utils.storage.system.memory import drop_mapped_pages

_RESIDENT_BYTES = 2**24
"""How much of a mapped file is read before its pages are dropped."""
_TORCH_STEP_BYTES = 2**18


@dataclass(frozen=True, eq=False)
class Encoded:
    """A quantised matrix as it lies in a GGUF or mlx file. It is cheap to slice, but cannot be multiplied."""

    encoding: Encoding
    data: Tensor
    """uint8 `[rows, bytes in a row]`."""
    column_order: Tensor | None = None
    """Column `j` is stored as column `column_order[j]`."""
    suffixes: tuple[Tensor, ...] = ()
    """The last values of each unit, where they are stored apart: each is `[rows, units]`."""
    row_order: Tensor | None = None
    """Row `i` is stored as row `row_order[i]`. Rows are gathered only when they are sliced or repacked."""

    @property
    def layout(self) -> Layout:
        return self.encoding.layout

    @property
    def shape(self) -> tuple[int, int]:
        size = self.encoding.size - sum(part.itemsize for part in self.suffixes)
        return self.data.shape[0], self.data.shape[1] // size * self.layout.scale_columns

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.data, *self.suffixes))

    def __getitem__(self, rows: slice | Tensor) -> "Encoded":
        rows = rows if self.row_order is None else self.row_order[rows]
        suffixes = tuple(part[rows] for part in self.suffixes)
        return replace(self, data=self.data[rows], suffixes=suffixes, row_order=None)

    def dequantize(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Rows `start` to `stop` as float32."""
        return self.take(torch.arange(self.shape[0])[start:stop])

    def take(self, rows: Tensor) -> Tensor:
        """The rows with these indices, as float32."""
        chosen = self[rows]
        [matrix] = allocate([(self.layout, chosen.shape)], self.data.device)
        _fill(chosen, list(matrix.tensors.values()))
        return matrix.dequantize() if self.column_order is None else matrix.dequantize()[:, self.column_order]


def repack(matrices: Sequence[Encoded]) -> list[Quantized | Tensor]:
    """These matrices in our layout, without keeping their file in memory beside the result.

    One whose column order breaks up groups has no place in the layout, and becomes float32.
    """
    cpu, results, resident = torch.device("cpu"), list[Quantized | Tensor](), 0
    kept = iter(allocate([(own.layout, own.shape) for own in matrices if own.column_order is None], cpu))
    for matrix in progress(matrices, "Repacking"):
        out = next(kept) if matrix.column_order is None else allocate([(matrix.layout, matrix.shape)], cpu)[0]
        blocks = max(1, _RESIDENT_BYTES // (BLOCK_ROWS * matrix.data.shape[1]))
        for first in range(0, len(out.codes), blocks):
            part, outputs = matrix, list(out.tensors.values())
            if blocks < len(out.codes) or matrix.row_order is not None:
                part = matrix[first * BLOCK_ROWS : (first + blocks) * BLOCK_ROWS]
                outputs = [output[first : first + blocks] for output in outputs]
            _fill(part, outputs)
            resident += part.nbytes
            if resident >= _RESIDENT_BYTES // 2 or matrix is matrices[-1]:
                resident = 0
                drop_mapped_pages(matrix.data.data_ptr())
        results.append(out if matrix.column_order is None else _reordered(out, matrix.column_order))
    return results


def _reordered(matrix: Quantized, order: Tensor) -> Quantized | Tensor:
    groups = order[::GROUP_COLUMNS] // GROUP_COLUMNS
    if torch.equal(order, (groups[:, None] * GROUP_COLUMNS + torch.arange(GROUP_COLUMNS)).flatten()):
        return matrix.reordered(groups)
    return matrix.dequantize()[:, order].contiguous()


def _fill(matrix: Encoded, outputs: list[Tensor]) -> None:
    """Fill the tensors of a `Quantized`."""
    _move_bits(matrix, outputs)
    if bias := matrix.encoding.exponent_bias:
        scales = outputs[1]
        scales.copy_(torch.exp2(scales.view(torch.int16).float() - bias))


def _move_bits(matrix: Encoded, outputs: list[Tensor]) -> None:
    """csrc/cpu/kernels/repack.h is the native twin of the loop here."""
    rows, units = matrix.shape[0], matrix.shape[1] // matrix.layout.scale_columns
    if not rows:
        return
    source = matrix.data.reshape(rows, units, -1)
    if matrix.suffixes:
        source = torch.cat([source, *(part[..., None].view(torch.uint8) for part in matrix.suffixes)], dim=2)
    moves, inverted = plan_moves(matrix.encoding)
    outputs[0] = outputs[0].view(torch.int32)  # A row's four bytes of a run move together.
    if native.module:
        native.kernels().repack(native.threads(), source.contiguous(), moves, inverted, outputs)
        return
    word, target, left, right, mask = moves.T
    step = max(1, _TORCH_STEP_BYTES // (BLOCK_ROWS * source[0].numel()))
    for part, *blocks in zip(
        source.split(step * BLOCK_ROWS), *(out.split(step) for out in outputs), strict=True
    ):
        words = (
            F.pad(part, (0, -part.shape[2] % 4, 0, 0, 0, -len(part) % BLOCK_ROWS))
            .contiguous()
            .view(torch.int32)
        )
        values = words.new_zeros(*words.shape[:2], len(inverted))
        values = values.index_add_(2, target, words[..., word] << left >> right & mask) ^ inverted
        counts = [out[0].numel() // (units * BLOCK_ROWS) for out in blocks]
        for out, own in zip(blocks, values.unflatten(0, (-1, BLOCK_ROWS)).split(counts, dim=3), strict=True):
            integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}[out.itemsize]
            out.view(integers).view(len(out), units, -1, BLOCK_ROWS).copy_(own.movedim(1, 3))


@cache
def plan_moves(encoding: Encoding) -> tuple[Tensor, Tensor]:
    """How to make each value of our tensors for one row of one unit: its code words, scales and multipliers.

    A move `(word, target, left, right, mask)` gives a target the bits `words[word] << left >> right & mask`,
    where `words` are the unit's as int32. The second result has the bits of each target to invert then.
    """
    codes, *factors = encoding.unit()
    targets = [
        *_code_words(codes, encoding.layout),
        *(value for part in factors if part is not None for value in part),
    ]
    masks: dict[tuple[int, int, int, int], int] = defaultdict(int)
    inverted = [0] * len(targets)
    for target, positions in enumerate(targets):
        for place, position in enumerate(positions.tolist()):
            word, found = divmod(max(position, ~position), 32)
            masks[word, target, max(place - found, 0), max(found - place, 0)] |= 1 << place
            inverted[target] |= (position < 0) << place
    moves = [(*move, mask) for move, mask in masks.items()]
    return torch.tensor(moves, device="cpu").int(), torch.tensor(inverted, device="cpu").int()


def _code_words(codes: Bits, layout: Layout) -> Bits:
    """From `[columns, bits]` to each run's four bytes, `[runs, 32]`."""
    planes = np.split(codes, [layout.planes[0]], axis=1)
    runs = [
        # The axes are the group, the place in a byte, the run, the byte and the bit.
        plane.reshape(-1, 8 // width, width, 4, width).transpose(0, 2, 3, 1, 4).reshape(-1, width, 32)
        for width, plane in zip(layout.planes, planes, strict=False)
    ]
    return np.concatenate(runs, axis=1).reshape(-1, 32)
