"""A tensor's dtype and shape, in torch's terms and in those of safetensors."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch

from torch_lm_utils.errors import FormatError, UnsupportedError

MAX_DIMENSIONS = 64

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class TensorSpec(NamedTuple):
    """A tensor's `dtype`, `shape` and `nbytes`, which are known without reading it."""

    dtype: torch.dtype
    shape: torch.Size

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> Self:
        """The spec of a tensor that is about to be saved, or an error that says why it cannot be."""
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise TypeError(f"expected names and tensors, got {name!r} with a {type(tensor).__name__}")
        if tensor.is_meta:
            raise ValueError(f"tensor {name!r} is on the meta device and has no values to save")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise UnsupportedError(f"tensor {name!r} is sparse or nested; make it dense to save it")
        if tensor.dtype not in _NAMES:
            raise UnsupportedError(f"tensor {name!r} is {tensor.dtype}, which safetensors lacks; convert it")
        if tensor.ndim > MAX_DIMENSIONS or (tensor.dtype == torch.float4_e2m1fn_x2 and not tensor.ndim):
            raise UnsupportedError(f"tensor {name!r} cannot be stored with {tensor.ndim} dimensions")
        return cls(tensor.dtype, tensor.shape)

    @classmethod
    def parse(cls, entry: Mapping[str, Any], where: str) -> Self:
        """Read the `dtype` and `shape` fields of a header or manifest entry."""
        dtype, shape = entry.get("dtype"), entry.get("shape")
        if dtype in ("F6_E2M3", "F6_E3M2"):
            raise UnsupportedError(f"{where} is {dtype}, for which torch has no dtype")
        if not isinstance(dtype, str) or dtype not in _DTYPES:
            raise FormatError(
                f"{where} has dtype {reprlib.repr(dtype)}; expected one of {', '.join(_DTYPES)}"
            )
        if not _is_shape(shape):
            raise FormatError(
                f"{where} has shape {reprlib.repr(shape)}; expected a list of at most {MAX_DIMENSIONS} "
                "sizes with a product below 2**60"
            )
        sizes = list(entry["shape"])
        if dtype == "F4":  # Files count 4-bit values, and torch counts pairs of them.
            if not sizes or sizes[-1] % 2:
                raise UnsupportedError(f"{where} is F4 of shape {shape}, but torch needs an even last size")
            sizes[-1] //= 2
        return cls(_DTYPES[dtype], torch.Size(sizes))

    def fields(self) -> dict[str, Any]:
        """The inverse of `parse`."""
        shape = list(self.shape)
        if self.dtype == torch.float4_e2m1fn_x2:
            shape[-1] *= 2
        return {"dtype": _NAMES[self.dtype], "shape": shape}


def _is_shape(shape: object) -> bool:
    return (
        isinstance(shape, Sequence)
        and not isinstance(shape, str | bytes)
        and len(shape) <= MAX_DIMENSIONS
        and all(type(size) is int and size >= 0 for size in shape)
        and math.prod(filter(None, shape)) < 2**60  # Even an empty tensor has strides, which must fit.
    )
