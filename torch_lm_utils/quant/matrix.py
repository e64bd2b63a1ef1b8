"""A weight matrix, however it is stored."""

from typing import Any, TypeAlias

from torch import Tensor

from torch_lm_utils import native
from torch_lm_utils.quant.quantized import Quantized
from torch_lm_utils.quant.repacking import Encoded

Matrix: TypeAlias = Tensor | Quantized | Encoded
"""Only a table whose rows are looked up stays `Encoded` in a loaded model."""


def to_float32(matrix: Matrix, start: int = 0, stop: int | None = None) -> Tensor:
    """Rows `start` (a multiple of 16) to `stop`, upcast or dequantised. Do not write to the result."""
    return matrix[start:stop].float() if isinstance(matrix, Tensor) else matrix.dequantize(start, stop)


def format_name(matrix: Matrix) -> str:
    """Such as `"int4"`, `"Q4_K"` or `"bfloat16"`."""
    return str(matrix.dtype).removeprefix("torch.") if isinstance(matrix, Tensor) else matrix.layout.name


def native_matrix(matrix: Matrix) -> Any:
    """The native module's handle on a matrix's memory."""
    if isinstance(matrix, Tensor):
        return native.module.float_matrix(matrix.contiguous())
    assert isinstance(matrix, Quantized)
    return matrix.handle()
