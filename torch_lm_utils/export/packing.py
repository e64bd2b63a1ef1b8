"""Quantised matrices as the constants of a runtime's own operators."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.export.constants import constant_name
from torch_lm_utils.models.weights import Weights
from torch_lm_utils.quant.layout import GROUP_COLUMNS, INT4, POSITIVE_INT4, Layout
from torch_lm_utils.quant.quantized import Quantized

_SMALLEST_SCALE = 1e-20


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


class XnnpackPacked(Packed):
    """XNNPACK's products of int8 activations, one scale a token, with int4 in groups or int8 by rows."""

    int4 = POSITIVE_INT4

    _offsets: Tensor | None = None
    """What each group's zero point adds to its weights, times 32: `[rows, groups]`, if any is not 0."""

    def _pack(self, levels: Tensor, scales: Tensor) -> dict[str, Tensor]:
        if self.bits == 8:
            weights = (levels * scales).flatten(1)
            scales = weights.abs().amax(1, keepdim=True).clamp_(min=_SMALLEST_SCALE) / 127
            return {"codes": weights.div_(scales).round_().to(torch.int8), "scales": scales}
        # XNNPACK needs positive scales. Flipped, a group runs from -7 to 8, and fits a zero point of -1.
        zero_points = scales.sign().clamp_(max=0)
        levels = levels.mul_(scales.sign()).add_(zero_points)
        scales = scales.abs().clamp_(min=_SMALLEST_SCALE)
        if zero_points.any():
            self._offsets = (-zero_points * scales * GROUP_COLUMNS).flatten(1)
        return {"codes": levels.flatten(1).to(torch.int8), "scales": scales.flatten(1)}

    @abstractmethod
    def _product(self, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        """`x @ (codes * scales).T`, in the form that the runtime hands to XNNPACK."""

    def multiply(self, x: Tensor, named: Mapping[str, Tensor]) -> Tensor:
        y = self._product(x, self.part("codes", named), self.part("scales", named))
        if self._offsets is None:
            return y
        # XNNPACK's int4 has no zero points. Ours become a small float product with each group's mean input.
        return y + F.linear(pooled_mean(x.reshape(-1, GROUP_COLUMNS)).view(len(x), -1), self._offsets)

    def look_up(self, ids: Tensor, named: Mapping[str, Tensor]) -> Tensor:
        codes, scales = (self.part(part, named).index_select(0, ids) for part in ("codes", "scales"))
        return (codes.float() * scales)[:, : self.columns]


def pooled_mean(x: Tensor) -> Tensor:
    """The mean over the last axis, written as image pooling. ExecuTorch gives XNNPACK no other."""
    return x.reshape(1, -1, x.shape[-1], 1).mean([-1, -2], keepdim=True).view(*x.shape[:-1], 1)


def pack(packed: type[Packed], weights: Weights, paths: Iterable[str]) -> dict[str, Packed]:
    """The quantised matrices in `paths`, packed for a runtime. Tied matrices and scales stay shared."""
    by_matrix: dict[Quantized, Packed] = {}
    scale_names: dict[int, str] = {}
    by_path = {}
    for path in filter(weights.linears.get, paths):
        if isinstance(matrix := weights.linears[path].weight, Quantized):
            scales = None
            if matrix.input_scales is not None:
                scales = scale_names.setdefault(id(matrix.input_scales), constant_name(path, "input_scales"))
            if matrix not in by_matrix:
                by_matrix[matrix] = packed(path, matrix, scales)
            by_path[path] = by_matrix[matrix]
    return by_path
