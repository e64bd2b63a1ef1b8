"""A LiteRT graph as immutable nodes. Each is one tensor, and holds the operator that computes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Node:
    shape: Shape
    dtype: torch.dtype
    operator: str | None = None
    """Its name in the schema's `BuiltinOperator`, or None for an input of the graph."""
    inputs: Sequence["Operand | None"] = field(default=(), repr=False)
    options: Mapping[str, object] = field(default_factory=dict)
    serial: int = field(default_factory=count().__next__)
    """Rises from each node to the next, and so gives an order to run them in."""


class QuantizedMatrix(NamedTuple):
    """int8 `codes` `[rows, columns]` of `bits` bits, and positive `scales` `[rows, groups]`."""

    codes: Tensor
    scales: Tensor
    bits: int


Operand: TypeAlias = Node | Tensor | QuantizedMatrix
"""All but a node are constants."""


class Graph(NamedTuple):
    inputs: Mapping[str, Node]
    outputs: Mapping[str, Node]
