"""int8 and int4 matrices, in the one layout that files, CPU kernels and CUDA kernels share.

A matrix is cut into blocks of 16 rows and groups of 32 columns, padded with zeros. Each row has one
float16 scale per group, and a weight is `scale * (code - 2 ** (bits - 1))`.

- `scales` is `[blocks, groups, 16]`.
- `codes` is `[blocks, groups, bits, 16, 4]` bytes: each run of 64 holds four columns of all 16 rows, so
  one vector instruction multiplies it by four activations, and no sum ever crosses lanes. In int8, run `j`
  holds columns `4j` to `4j + 3`. In int4 its low nibbles hold those, and its high nibbles the columns 16
  further on.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torch_lm_utils import native

BLOCK_ROWS = 16
GROUP_COLUMNS = 32


def layout(rows: int, columns: int, bits: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the codes and of the scales."""
    blocks, groups = -(-rows // BLOCK_ROWS), -(-columns // GROUP_COLUMNS)
    return (blocks, groups, bits, BLOCK_ROWS, 4), (blocks, groups, BLOCK_ROWS)


@dataclass(frozen=True, eq=False)
class Quantized:
    """A quantised matrix of `shape`, `(rows, columns)`."""

    codes: Tensor
    scales: Tensor
    shape: tuple[int, int]

    @property
    def bits(self) -> int:
        return self.codes.shape[2]

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def dequantize(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Rows `start` to `stop` as float32. `start` is a multiple of 16."""
        rows = range(self.shape[0])[start:stop]
        blocks = slice(start // BLOCK_ROWS, -(-rows.stop // BLOCK_ROWS))
        codes = self.codes[blocks].permute(0, 3, 1, 2, 4).flatten(0, 1)
        scales = self.scales[blocks].transpose(1, 2).flatten(0, 1)
        return self._values(codes, scales)[: len(rows)]

    def take(self, rows: Tensor) -> Tensor:
        """The rows with these indices, as float32."""
        block, lane = rows // BLOCK_ROWS, rows % BLOCK_ROWS
        return self._values(self.codes[block, :, :, lane], self.scales[block, :, lane])

    def _values(self, codes: Tensor, scales: Tensor) -> Tensor:
        """Codes `[rows, groups, bits, 4]` and scales `[rows, groups]` as weights `[rows, columns]`."""
        codes = codes.flatten(2)
        if self.bits == 4:
            codes = torch.cat([codes & 15, codes >> 4], dim=2)
        values = codes.float().sub_(2 ** (self.bits - 1)).mul_(scales[..., None])
        return values.flatten(1)[:, : self.shape[1]]


Matrix: TypeAlias = Tensor | Quantized


def to_float32(matrix: Matrix, start: int = 0, stop: int | None = None) -> Tensor:
    """Rows `start` (a multiple of 16) to `stop`, upcast or dequantised. Do not write to the result."""
    return matrix.dequantize(start, stop) if isinstance(matrix, Quantized) else matrix[start:stop].float()


def format_name(matrix: Matrix) -> str:
    """Such as `"int4"` or `"bfloat16"`."""
    return f"int{matrix.bits}" if isinstance(matrix, Quantized) else str(matrix.dtype).removeprefix("torch.")


def native_matrix(matrix: Matrix) -> Any:
    """The native module's handle on a matrix's memory."""
    if isinstance(matrix, Quantized):
        return native.module.quantized_matrix(matrix.codes, matrix.scales, *matrix.shape)
    return native.module.float_matrix(matrix.contiguous())
