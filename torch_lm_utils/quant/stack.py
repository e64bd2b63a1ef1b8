"""Matrices of one width that stand for one, as the projections of a fused tensor do."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torch_lm_utils.precision import no_autocast
from torch_lm_utils.quant.layout import BLOCK_ROWS, Layout
from torch_lm_utils.quant.matrix import format_name
from torch_lm_utils.quant.quantized import Quantized

Part: TypeAlias = Tensor | Quantized


@dataclass(frozen=True, eq=False)
class Stack:
    """Its `parts`, one below the other. Nothing ever writes to them."""

    parts: tuple[Part, ...]

    @cached_property
    def shape(self) -> tuple[int, int]:
        return self._starts[-1], self.parts[0].shape[1]

    @property
    def is_quantized(self) -> bool:
        return any(isinstance(part, Quantized) for part in self.parts)

    @property
    def formats(self) -> str:
        """Such as `"int4"` or `"Q4_K + Q6_K"`."""
        return " + ".join(dict.fromkeys(map(format_name, self.parts)))

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """All that the parts hold, as `<name>_<index of the part>`."""
        return {
            f"{name}_{index}": tensor
            for index, part in enumerate(self.parts)
            for name, tensor in _fields(part).items()
        }

    @cached_property
    def description(self) -> tuple[Any, ...]:
        """For each part, None if it is floats, or else the fields of its layout, and its shape."""
        return tuple(
            None if isinstance(part, Tensor) else (astuple(part.layout), tuple(part.shape))
            for part in self.parts
        )

    @staticmethod
    def assembled(description: tuple[Any, ...], tensors: Mapping[str, Tensor]) -> "Stack":
        """The stack that has this `description` and these `tensors`."""

        def part(index: int) -> Part:
            if description[index] is None:
                return tensors[f"floats_{index}"]
            layout, shape = description[index]
            optional = tensors.get(f"multipliers_{index}"), tensors.get(f"input_scales_{index}")
            codes, scales = tensors[f"codes_{index}"], tensors[f"scales_{index}"]
            return Quantized(Layout(*layout), shape, codes, scales, *optional)

        return Stack(tuple(map(part, range(len(description)))))

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Stack":
        """With `function` of each tensor in its place. What was shared stays shared."""
        distinct = {id(tensor): tensor for tensor in self.tensors.values()}
        results = {key: function(tensor) for key, tensor in distinct.items()}
        tensors = {name: results[id(tensor)] for name, tensor in self.tensors.items()}
        return Stack.assembled(self.description, tensors)

    def rows(self, start: int, stop: int) -> list[Part]:
        """The parts that hold these rows, cut to them."""
        starts = self._starts
        if stop - start == starts[-1]:
            return list(self.parts)
        indices = range(bisect_right(starts, start) - 1, bisect_left(starts, stop))
        return [
            _cut(self.parts[i], max(start, starts[i]) - starts[i], min(stop, starts[i + 1]) - starts[i])
            for i in indices
        ]

    @no_autocast()
    def values(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        """A copy of these rows, dequantised."""
        parts = [part if isinstance(part, Tensor) else part.dequantize() for part in self.rows(start, stop)]
        return torch.cat([part.to(dtype) for part in parts])

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate((part.shape[0] for part in self.parts), initial=0))


def _fields(part: Part) -> dict[str, Tensor]:
    if isinstance(part, Tensor):
        return {"floats": part}
    return part.tensors if part.input_scales is None else part.tensors | {"input_scales": part.input_scales}


def _cut(part: Part, start: int, stop: int) -> Part:
    """Rows `start` to `stop`. They are copied only if they start inside a quantised block."""
    if stop - start == part.shape[0]:
        return part
    if isinstance(part, Tensor):
        return part[start:stop]
    first, lane = divmod(start, BLOCK_ROWS)
    blocks = -(-(stop - start) // BLOCK_ROWS)
    tensors: dict[str, Any] = {}
    for name, tensor in part.tensors.items():
        tensors[name] = tensor[first : first + blocks]
        if lane:  # Each block takes the end of one and the start of the next.
            following = torch.cat([tensor[first + 1 : first + blocks + 1], tensors[name][-1:]])[:blocks]
            pair = [tensors[name], following]
            pair = pair if name == "codes" else [half.unflatten(2, (-1, BLOCK_ROWS)) for half in pair]
            shifted = torch.cat(pair, dim=3).narrow(3, lane, BLOCK_ROWS)
            tensors[name] = shifted.contiguous().view(tensors[name].shape)
    return replace(part, shape=(stop - start, part.shape[1]), **tensors)
