"""Quantised matrices as the constants of a runtime's own operators."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from torch_lm_utils.export.constants import constant_name
from torch_lm_utils.quant.layout import GROUP_COLUMNS, INT4, Layout
from torch_lm_utils.quant.quantized import Quantized


class Packed(ABC):
    """An int8 or int4 matrix in the form that one runtime takes.

    Its methods are traced. They take their tensors from `named`, where `constants` have become buffers.
    """

    int4: ClassVar[Layout] = INT4
    """The int4 layout that suits this runtime best."""

    def __init__(self, name: str, matrix: Quantized, input_scales: str | None) -> None:
        """`name` prefixes its constants. `input_scales` names one more, which other matrices may share."""
        (self.rows, self.columns), self.bits = matrix.shape, matrix.layout.bits
        self._name, self.input_scales = name, input_scales
        shape = (self.rows, matrix.codes.shape[1] * GROUP_COLUMNS)
        unscaled = replace(matrix, shape=shape, scales=torch.ones_like(matrix.scales), input_scales=None)
        levels = unscaled.dequantize().unflatten(1, (-1, GROUP_COLUMNS))
        scales = matrix.scales.transpose(1, 2).flatten(0, 1)[: self.rows, :, None].float()
        parts = self._pack(levels, scales)
        self.constants = {constant_name(name, part): tensor for part, tensor in parts.items()}
        if input_scales and matrix.input_scales is not None:
            self.constants[input_scales] = matrix.input_scales

    def part(self, part: str, named: Mapping[str, Tensor]) -> Tensor:
        return named[constant_name(self._name, part)]

    @abstractmethod
    def _pack(self, levels: Tensor, scales: Tensor) -> dict[str, Tensor]:
        """The parts for weights of `levels` `[rows, groups, 32]` times `scales` `[rows, groups, 1]`."""

    @abstractmethod
    def multiply(self, x: Tensor, named: Mapping[str, Tensor]) -> Tensor:
        """`x @ matrix.T`, for `x` that is padded to whole groups."""

    @abstractmethod
    def look_up(self, ids: Tensor, named: Mapping[str, Tensor]) -> Tensor:
        """The rows `[n, columns]` of an int8 matrix."""
