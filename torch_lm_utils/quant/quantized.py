"""A matrix in the layout of `layout.py`, and its values in torch."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_lm_utils import native
from torch_lm_utils.quant.layout import BLOCK_ROWS, GROUP_COLUMNS, Layout
from torch_lm_utils.quant.rotation import rotate_back

_CACHE_LINE = 64


@dataclass(frozen=True, eq=False)
class Quantized:
    """A quantised matrix of `shape`, `(rows, columns)`."""

    layout: Layout
    shape: tuple[int, int]
    codes: Tensor
    scales: Tensor
    multipliers: Tensor | None = None
    input_scales: Tensor | None = None
    """float32 `[columns]`, if it is rotated (see `rotation.py`). Matrices with one input share them."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        """By the names of `Layout.specs`."""
        tensors = {"codes": self.codes, "scales": self.scales}
        return tensors if self.multipliers is None else tensors | {"multipliers": self.multipliers}

    @property
    def nbytes(self) -> int:
        specs = self.layout.specs(*self.shape).values()
        return sum(dtype.itemsize * math.prod(shape) for dtype, shape in specs)

    def handle(self) -> Any:
        """The native module's handle on its memory."""
        tensors = self.codes, self.scales, self.multipliers
        return native.module.quantized_matrix(*tensors, self.layout.numbers, *self.shape, self.input_scales)

    def dequantize(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Rows `start` to `stop` as float32. `start` is a multiple of 16."""
        rows = range(self.shape[0])[start:stop]
        blocks = slice(start // BLOCK_ROWS, -(-rows.stop // BLOCK_ROWS))
        parts = {name: part[blocks].flatten(0, 1) for name, part in self._by_row().items()}
        return self._values(**parts)[: len(rows)]

    def take(self, rows: Tensor) -> Tensor:
        """The rows with these indices, as float32."""
        block, lane = rows // BLOCK_ROWS, rows % BLOCK_ROWS
        return self._values(**{name: part[block, lane] for name, part in self._by_row().items()})

    def reordered(self, groups: Tensor) -> "Quantized":
        """A copy whose group of columns `g` is this one's `groups[g]`. Shared scales may be repeated."""
        count = self.layout.scale_columns // GROUP_COLUMNS
        while not torch.equal(
            groups, (groups[::count, None] // count * count + torch.arange(count)).flatten()
        ):
            count //= 2
        scales = self.scales[:, groups[::count] * GROUP_COLUMNS // self.layout.scale_columns]
        multipliers = self.multipliers
        if multipliers is not None:
            multipliers = multipliers.unflatten(1, (len(groups), -1))[:, groups].flatten(1, 2).contiguous()
        layout = replace(self.layout, scale_columns=count * GROUP_COLUMNS)
        return Quantized(
            layout, self.shape, self.codes[:, groups].contiguous(), scales.contiguous(), multipliers
        )

    def _by_row(self) -> dict[str, Tensor]:
        """Views whose first two axes are the block and the row in it."""
        return {
            name: part.movedim(3, 1) if name == "codes" else part.unflatten(2, (-1, BLOCK_ROWS)).movedim(3, 1)
            for name, part in self.tensors.items()
        }

    def _values(self, codes: Tensor, scales: Tensor, multipliers: Tensor | None = None) -> Tensor:
        """Weights `[rows, columns]`, from codes `[rows, groups, bits, 4]` and factors `[rows, n, 1 or 2]`."""
        layout, factors = self.layout, scales.float()
        if multipliers is not None:
            factors = (multipliers.unflatten(1, (factors.shape[1], -1)) * factors[:, :, None]).flatten(1, 2)
        codes = _joined_planes(codes, layout.planes).flatten(1).unflatten(1, (factors.shape[1], -1))
        if layout.offsets:
            values = codes.float().mul_(factors[..., :1]).add_(factors[..., 1:])
        elif layout.table:
            values = _table_on(codes.device, layout.table)[codes.int()].mul_(factors)
        else:
            values = codes.float().sub_(2 ** (layout.bits - 1)).mul_(factors)
        if self.input_scales is not None:
            return rotate_back(values.flatten(1), self.input_scales)
        return values.flatten(1)[:, : self.shape[1]]


def _table_on(device: torch.device, table: Sequence[int]) -> Tensor:
    """As float32. It is filled in as two words, since a CUDA graph cannot hold a copy from the host."""
    words = struct.unpack("2q", struct.pack("16b", *table))
    filled = [torch.full((1,), word, dtype=torch.int64, device=device) for word in words]
    return torch.cat(filled).view(torch.int8).float()


def _joined_planes(runs: Tensor, widths: Sequence[int]) -> Tensor:
    """From runs `[..., bits, 4]` to a byte for each code, `[..., 8, 4]`."""
    if widths == (8,):
        return runs
    low, *high = (
        torch.cat([plane >> shift for shift in range(0, 8, width)], dim=-2).bitwise_and_(2**width - 1)
        for width, plane in zip(widths, runs.split(list(widths), dim=-2), strict=True)
    )
    return low | high[0] << widths[0] if high else low


def allocate(wanted: Sequence[tuple[Layout, tuple[int, int]]], device: torch.device) -> list[Quantized]:
    """Empty matrices in one block of memory."""
    specs = [layout.specs(*shape) for layout, shape in wanted]
    tensors = iter(empty_together([spec for matrix in specs for spec in matrix.values()], device))
    return [
        Quantized(layout, shape, **{name: next(tensors) for name in parts})
        for (layout, shape), parts in zip(wanted, specs, strict=True)
    ]


def empty_together(specs: Sequence[tuple[torch.dtype, Sequence[int]]], device: torch.device) -> list[Tensor]:
    """Empty tensors in one block of memory, which can have huge pages. Those are read a tenth faster."""
    starts, end = [], 0
    for dtype, shape in specs:
        starts.append(end // dtype.itemsize)
        end += -(-math.prod(shape) * dtype.itemsize // _CACHE_LINE) * _CACHE_LINE
    memory = torch.empty(end, dtype=torch.uint8, device=device)
    if native.module and memory.is_cpu and end:
        native.module.prefer_huge_pages(memory)
    return [
        memory.view(dtype)[start : start + math.prod(shape)].view(shape)
        for (dtype, shape), start in zip(specs, starts, strict=True)
    ]
