"""What a `PackedTensor` and all its views share, as ordinary tensors share their storage.

It stands for a flat run of floats. Until the first write they exist only as a `Stack` of matrices, which is
immutable, so that a `Model` and any number of modules can hold the same ones.

A pickle of it is a call of `load_storage`, which has to keep its name and place. The arguments are the
version, 1, the stack's `description` and `tensors`, the dtype, and `transposed`.
"""

import warnings
import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_lm_utils.errors import FormatError, UnsupportedError
from torch_lm_utils.quant.stack import Part, Stack
from torch_lm_utils.storage.formats.json_file import check_version

_VERSION = 1


@dataclass(eq=False)
class PackedStorage:
    stack: Stack | None
    """It stays after a write, to tell what quantising again would lose."""
    dtype: torch.dtype
    transposed: bool = False
    """The floats run down the stack's columns, as in GPT-2's `[in, out]` weights."""
    floats: Tensor | None = None
    """Flat. Once there has been a write, these are the values."""

    def __post_init__(self) -> None:
        self._lent: weakref.ref[Tensor] | None = None

    @property
    def packed(self) -> Stack | None:
        """The stack, as long as it holds the values."""
        return self.stack if self.floats is None else None

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Those that hold the values."""
        return self._stack.tensors if self.floats is None else {"floats": self.floats}

    @property
    def size(self) -> int:
        return self._stack.shape[0] * self._stack.shape[1] if self.floats is None else len(self.floats)

    def matrices(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> list[Part]:
        """The matrices that make up this view, if it is whole rows of the stack. Otherwise none."""
        if self.floats is not None or len(shape) != 2:
            return []
        rows, columns = self._stack.shape
        wanted = (1, rows) if self.transposed else (columns, 1)
        start, remainder = divmod(offset, wanted[0])
        if strides != wanted or shape[1] != columns or remainder or start + shape[0] > rows:
            return []
        return self._stack.rows(start, start + shape[0])

    def read(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Tensor:
        """This view as an ordinary tensor. While it is packed, that is a copy of the rows that it touches."""
        if self.floats is not None:
            return self.floats.as_strided(shape, strides, self.floats.storage_offset() + offset)
        if self.transposed or 0 in shape:
            return self._unpacked().as_strided(shape, strides, offset)
        columns = self._stack.shape[1]
        last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        rows = self._stack.values(offset // columns, last // columns + 1, self.dtype)
        return rows.as_strided(shape, strides, offset % columns)

    def lend(self) -> Tensor:
        """All the floats, at one address for as long as anyone holds them."""
        floats = self.floats
        if floats is None and self._lent:
            floats = self._lent()
        if floats is None:
            floats = self._unpacked()
            self._lent = weakref.ref(floats)
        return floats

    def unpack(self) -> None:
        """Make floats to write to. Rounding the result to codes again would lose a small change."""
        if self.floats is not None:
            return
        if torch.compiler.is_compiling():
            raise UnsupportedError("The first write to a packed weight cannot be compiled. Run it eagerly.")
        self.warn_of_unpacking()
        with torch.inference_mode(False):
            self.floats = self._unpacked()

    def warn_of_unpacking(self) -> None:
        if self.packed and self.packed.is_quantized:
            warnings.warn(
                "A quantised weight was written to, so it is now held as floats, which are exact but larger "
                "and slower. quantize_module packs it again.",
                stacklevel=1,
            )

    def share(self, other: "PackedStorage") -> None:
        """Take the values of a packed storage of the same size, without a copy."""
        self.stack, self.transposed, self.floats, self._lent = other.stack, other.transposed, None, None

    def copy(self, dtype: torch.dtype, device: torch.device) -> "PackedStorage":
        """One that a write to this does not change. On the same device, the stack is shared."""
        stack = self.stack and self.stack.mapped(lambda tensor: tensor.to(device))
        floats = None if self.floats is None else self.floats.to(device, dtype, copy=True)
        return replace(self, stack=stack, dtype=dtype, floats=floats)

    def __reduce__(self) -> tuple[Any, ...]:
        stack = self._stack.mapped(_alone)
        return load_storage, (_VERSION, stack.description, stack.tensors, self.dtype, self.transposed)

    @property
    def _stack(self) -> Stack:
        assert self.stack is not None
        return self.stack

    def _unpacked(self) -> Tensor:
        values = self._stack.values(0, self._stack.shape[0], self.dtype)
        return (values.T if self.transposed else values).flatten()


def _alone(tensor: Tensor) -> Tensor:
    """Most tensors are views of one block for a whole model, all of which torch.save would write."""
    return tensor if tensor.nbytes == tensor.untyped_storage().nbytes() else tensor.clone()


def load_storage(version: int, *arguments: Any) -> PackedStorage:
    """What a pickle calls."""
    check_version(version, _VERSION, "A pickled packed weight")
    description, tensors, dtype, transposed = arguments
    stack = Stack.assembled(description, tensors)
    for part in stack.parts:
        if not isinstance(part, Tensor):
            stored = {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in part.tensors.items()}
            if stored != part.layout.specs(*part.shape):
                raise FormatError(f"A pickled packed weight is damaged: its tensors do not fit {part.shape}.")
    return PackedStorage(stack, dtype, transposed)


torch.serialization.add_safe_globals([load_storage])
