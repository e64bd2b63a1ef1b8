"""The one layout of quantised matrices, which files, CPU kernels and CUDA kernels share.

A matrix is cut into blocks of 16 rows and groups of 32 columns, and padded to whole ones. Its tensors
interleave a block's rows, so that each vector lane is a row and no sum ever crosses lanes.

- `codes` is `[blocks, groups, bits, 16, 4]` bytes: `bits` runs of 64, each with four bytes for each row.
  A code's bits lie in one or two planes, the low bits first. A plane of `w` bits takes `w` runs, and has
  column `4 * j + c` in byte `c` of run `j % w`, from bit `j // w * w`.
- `scales` is `[blocks, columns / scale_columns, 16]`. With offsets, the last axis has 16 of those next.
- `multipliers`, if the layout has them, are int8 factors on the scales and offsets, for fewer columns each.
  They are arranged in the same way.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import torch

BLOCK_ROWS = 16
GROUP_COLUMNS = 32
SCALE_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
_PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}


@dataclass(frozen=True)
class Layout:
    """What a quantised matrix's tensors mean. A weight is one of:

    - `scale * (code - 2 ** (bits - 1))`, by default;
    - `scale * code + offset`, with `offsets`;
    - `scale * table[code]`, with a `table` of 16 int8 values.
    """

    name: str = field(compare=False)
    """For people, such as `"int4"` or `"Q4_K"`."""
    bits: int
    scale_columns: int = GROUP_COLUMNS
    """How many columns of a row share a scale. If that is more than a group, it divides the width."""
    scale_dtype: str = "float16"
    offsets: bool = False
    multipliers: bool = False
    table: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.bits not in _PLANES or self.scale_columns not in (32, 64, 128, 256):
            raise ValueError(f"{self.bits} bits with a scale for {self.scale_columns} columns is no layout")
        if self.scale_dtype not in SCALE_DTYPES:
            raise ValueError(f"scales cannot be {self.scale_dtype}")
        is_table = len(self.table) == 16 and all(value in range(-128, 128) for value in self.table)
        if self.table and not (is_table and self.bits == 4 and not self.offsets):
            raise ValueError("a table has 16 int8 values, and goes with 4 bits and no offsets")

    @property
    def planes(self) -> tuple[int, ...]:
        """The width of each plane, in bits."""
        return _PLANES[self.bits]

    @property
    def multiplier_columns(self) -> int:
        """How many columns of a row share a multiplier. The kernels fix it for each number of bits."""
        return GROUP_COLUMNS // 2 if self.bits in (2, 3, 6) else GROUP_COLUMNS

    @property
    def numbers(self) -> list[int]:
        """The layout as the native module takes it."""
        return [self.bits, self.scale_columns, int(self.offsets), *self.table]

    @classmethod
    def from_numbers(cls, numbers: Sequence[int], scales: torch.dtype, multipliers: bool) -> Self:
        """The layout with these `numbers`, whose matrix has `scales` of this dtype."""
        bits, scale_columns, offsets, *table = numbers
        scale_dtype = str(scales).removeprefix("torch.")
        return cls(f"{bits} bits", bits, scale_columns, scale_dtype, bool(offsets), multipliers, tuple(table))

    def specs(self, rows: int, columns: int) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        """The dtype and shape of each tensor of a matrix, by name."""
        blocks, groups = -(-rows // BLOCK_ROWS), -(-columns // GROUP_COLUMNS)
        padded, lanes = groups * GROUP_COLUMNS, BLOCK_ROWS * (2 if self.offsets else 1)
        specs = {
            "codes": (torch.uint8, (blocks, groups, self.bits, BLOCK_ROWS, 4)),
            "scales": (SCALE_DTYPES[self.scale_dtype], (blocks, padded // self.scale_columns, lanes)),
            "multipliers": (torch.int8, (blocks, padded // self.multiplier_columns, lanes)),
        }
        return {name: spec for name, spec in specs.items() if name != "multipliers" or self.multipliers}


PLAIN_LAYOUTS = {f"int{bits}": Layout(f"int{bits}", bits) for bits in (8, 6, 5, 4, 3)}
"""What the quantiser makes, by the value of `quantize=`."""
INT8, INT6, INT5, INT4, INT3 = PLAIN_LAYOUTS.values()
POSITIVE_INT4 = Layout("int4", 4, scale_dtype="bfloat16")
"""What it makes for XNNPACK, which takes no negative scale."""
