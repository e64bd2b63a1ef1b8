"""Reading one GGUF file: a header of fields and a table of tensors, then the tensors' bytes.

The gguf package describes and decodes the rarer types. Importing it would add a tenth to the time of a first
token. Its own reader takes many seconds over a large vocabulary, and trusts the counts in a header.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.extras import import_extra
from torch_lm_utils.storage.formats.gguf_header import MAGIC, OLDER_MAGICS, HeaderReader, TableEntry
from torch_lm_utils.storage.formats.json_file import check_not_lfs_pointer
from torch_lm_utils.storage.system.paths import StrPath, leading_bytes, local_path
from torch_lm_utils.storage.system.region import MappedFile, Region, map_bytes

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DEFAULT_ALIGNMENT = 32
_COMMON_TYPES = {
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    20: ("IQ4_NL", 32, 18),
    23: ("IQ4_XS", 256, 136),
    30: ("BF16", 1, 2),
    39: ("MXFP4", 32, 17),
}
"""By number: the name, and the values and bytes in a block."""
_WITHDRAWN = {4: "Q4_2", 5: "Q4_3", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"}


class GgufTensor(NamedTuple):
    """A tensor as the file has it."""

    type: str
    """Such as `"F16"` or `"Q4_K"`."""
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of the file's."""
    data: Tensor
    """uint8 `[*shape[:-1], bytes in a row]`, a view of the mapped file."""

    def floats(self) -> Tensor:
        """The values: a view in its own dtype for F32, F16 and BF16, and otherwise a float32 copy."""
        if dtype := _FLOATS.get(self.type):
            aligned = self.data.clone() if self.data.data_ptr() % dtype.itemsize else self.data
            return aligned.view(dtype).reshape(self.shape)
        gguf = import_extra("gguf")
        try:
            with np.errstate(all="ignore"):
                values = gguf.dequantize(self.data.numpy(), gguf.GGMLQuantizationType[self.type])
        except NotImplementedError:
            raise UnsupportedError(
                f"The gguf package cannot decode tensors of type {self.type}; use a file of another type."
            ) from None
        return torch.from_numpy(values).reshape(self.shape)


@dataclass(frozen=True)
class GgufFile:
    """What a GGUF file holds. `origin` names it in errors; an array in `fields` is a list."""

    origin: str
    fields: Mapping[str, Any] = field(repr=False)
    tensors: Mapping[str, GgufTensor] = field(repr=False)
    parts: tuple[MappedFile, ...] = field(default=(), repr=False)


def open_gguf(path: StrPath) -> GgufFile:
    """Read a file's header, and map its tensors without reading them."""
    path = local_path(path)
    check_not_lfs_pointer(path)
    file, region = MappedFile(path), map_bytes(path)
    header = HeaderReader(region, str(path))
    fields, table = header.read()
    alignment = fields.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise header.damaged("general.alignment is not a power of two")
    data = region[header.position + -header.position % alignment :]
    tensors = {}
    for name, entry in table.items():
        if entry.offset % alignment:
            raise header.damaged(f"tensor {name!r} does not start at a multiple of {alignment} bytes")
        tensors[name] = _map_tensor(name, entry, data, header)
    for first, second in pairwise(sorted(table, key=lambda name: table[name].offset)):
        if table[first].offset + tensors[first].data.numel() > table[second].offset:
            raise header.damaged(f"tensors {first!r} and {second!r} overlap")
    return GgufFile(str(path), fields, tensors, (file,))


def is_gguf(path: Path) -> bool:
    """Whether the file starts as a GGUF file or one of its forerunners does, whatever its name."""
    return leading_bytes(path, len(MAGIC)) in (MAGIC, *OLDER_MAGICS)


def _map_tensor(name: str, entry: TableEntry, data: Region, header: HeaderReader) -> GgufTensor:
    common = _COMMON_TYPES.get(entry.type)
    kind, block_values, block_bytes = common or _rare_type(entry.type, f"{header.origin}: tensor {name!r}")
    *rows, width = entry.shape or (1,)
    if 0 in entry.shape or width % block_values:
        raise header.damaged(f"tensor {name!r} cannot be {kind} with the shape {list(entry.shape)}")
    size = (*rows, width // block_values * block_bytes)
    end = entry.offset + math.prod(size)
    if end > len(data):
        raise header.incomplete(f"tensor {name!r}")
    return GgufTensor(kind, entry.shape, torch.from_numpy(data[entry.offset : end]).view(size))


def _rare_type(number: int, tensor: str) -> tuple[str, int, int]:
    gguf = import_extra("gguf")
    if number not in gguf.GGML_QUANT_SIZES:
        cause = (
            f"{_WITHDRAWN[number]}, which llama.cpp has withdrawn; use the model's Q4_0 file"
            if number in _WITHDRAWN
            else f"number {number}, which the gguf package does not know; try `pip install -U gguf`"
        )
        raise UnsupportedError(f"{tensor} is of type {cause}.")
    return gguf.GGMLQuantizationType(number).name, *gguf.GGML_QUANT_SIZES[number]
