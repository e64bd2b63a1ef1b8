"""Putting off the repacking of a GGUF file, so that its first token does not wait for it.

The native kernels can read a `Deferred` matrix where it lies. They repack a few rows at a time into a buffer,
which gives the same bits at a fraction of the speed. So the next steps each repack a part of the model for
good. Any other reader of a matrix's tensors has all the rest repacked first.
"""

import weakref
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from threading import RLock
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from torch_lm_utils import native
from torch_lm_utils.quant.quantized import Quantized
from torch_lm_utils.quant.repacking import Encoded, plan_moves, repack
from torch_lm_utils.storage.system.region import MappedFile

_SMALL_BYTES = 256_000_000
"""Less than this is repacked at once, which is quicker in all than several slow steps."""
_PARTS = 8
"""The number of steps that share the repacking: few, as each is slow, but enough for text to keep coming."""


class Deferred(Quantized):
    """A `Quantized` that gets its tensors from a `Backlog`. One that is given them is an ordinary matrix."""

    _backlog: "Backlog | None" = None
    _file_handle: Any = None

    @classmethod
    def of(cls, encoded: Encoded, backlog: "Backlog") -> "Deferred":
        matrix = object.__new__(cls)
        rows, columns = encoded.shape
        source = encoded.data.view(rows, -1, encoded.encoding.size)
        arrays = map(to_dlpack, (source, *plan_moves(encoded.encoding)))
        layout = encoded.layout
        handle = native.module.deferred_matrix(*arrays, encoded.row_order, layout.numbers, layout.multipliers)
        vars(matrix).update(layout=layout, shape=(rows, columns), _backlog=backlog, _file_handle=handle)
        return matrix

    @cached_property
    def codes(self) -> Tensor:
        return self._settled().codes

    @cached_property
    def scales(self) -> Tensor:
        return self._settled().scales

    @cached_property
    def multipliers(self) -> Tensor | None:
        return self._settled().multipliers

    def handle(self) -> Any:
        return self._file_handle or super().handle()

    def settle(self, repacked: Quantized) -> None:
        """Take these tensors, also in the handles that have been given out."""
        vars(self).update(codes=repacked.codes, scales=repacked.scales, multipliers=repacked.multipliers)
        if self._file_handle:
            native.module.settle_matrix(self._file_handle, repacked.handle())
        vars(self).update(_backlog=None, _file_handle=None)

    def _settled(self) -> "Deferred":
        if backlog := self._backlog:
            backlog.finish()
        return self


class Backlog:
    """The matrices of one model that have yet to be repacked, in order. It is false once there are none."""

    def __init__(self, files: Sequence[MappedFile]) -> None:
        self._files = files
        self._waiting: deque[tuple[weakref.ref[Deferred], Encoded]] = deque()
        self._part_bytes = 0
        self._has_stepped = False
        self._lock = RLock()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def take(self, matrices: Sequence[Encoded]) -> list[Quantized | Tensor]:
        """These matrices in our layout. Those that the kernels cannot read as they are get repacked now."""
        if sum(matrix.nbytes for matrix in matrices) < _SMALL_BYTES:
            return repack(matrices)
        urgent = [matrix for matrix in matrices if not _can_wait(matrix)]
        results = dict(zip(urgent, repack(urgent), strict=True))
        for encoded in filter(_can_wait, matrices):
            results[encoded] = deferred = Deferred.of(encoded, self)
            self._waiting.append((weakref.ref(deferred), encoded))
        self._part_bytes = sum(encoded.nbytes for _, encoded in self._waiting) // _PARTS
        return [results[matrix] for matrix in matrices]

    def before_step(self) -> None:
        """Repack the next part, unless this is the model's first step."""
        if self._has_stepped:
            self._repack(self._part_bytes)
        self._has_stepped = True

    def finish(self) -> None:
        self._repack(_PARTS * (self._part_bytes + 1))

    @torch.inference_mode(False)
    def _repack(self, most_bytes: int) -> None:
        """Repack matrices until they pass this size. Each stays in line until done, in case of Ctrl-C."""
        with self._lock:
            for file in self._files:
                file.check()
            part, size = [], 0
            for reference, encoded in self._waiting:
                if size > most_bytes:
                    break
                part.append((reference, encoded))
                size += encoded.nbytes
            for (reference, _), repacked in zip(part, repack([encoded for _, encoded in part]), strict=True):
                assert isinstance(repacked, Quantized)
                if matrix := reference():
                    matrix.settle(repacked)
                self._waiting.popleft()


def _can_wait(matrix: Encoded) -> bool:
    """Whether repacking it only moves bits within each row of one tensor, which the kernels can do."""
    return (
        native.module is not None
        and not matrix.suffixes
        and matrix.column_order is None
        and matrix.layout.scale_dtype == "float16"
        and matrix.encoding.exponent_bias is None
        and matrix.data.is_contiguous()
        and matrix.shape[1] <= native.module.max_deferred_columns
    )
