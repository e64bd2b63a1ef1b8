"""From a GGUF file's tensors to transformers': renamed, unfused, and with the converter's changes undone."""

import math
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from torch_lm_utils.display import format_bytes, listing
from torch_lm_utils.errors import FormatError, UnsupportedError
from torch_lm_utils.models.blocks import Experts
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.readers.checkpoint import parameter_shapes
from torch_lm_utils.models.readers.gguf.conversions import undo_conversion
from torch_lm_utils.models.readers.gguf.metadata import ADVICE, Metadata
from torch_lm_utils.models.readers.gguf.names import FUSIONS, stored_name
from torch_lm_utils.models.readers.gguf.rope import ROPE_TENSORS
from torch_lm_utils.models.weights import HEAD, blocks_of, outer_shapes, unused_modules
from torch_lm_utils.quant.encodings import ENCODINGS
from torch_lm_utils.quant.matrix import Matrix
from torch_lm_utils.quant.repacking import Encoded
from torch_lm_utils.storage.formats.gguf_file import GgufFile
from torch_lm_utils.storage.system.memory import drop_mapped_pages

_IN_BLOCK = re.compile(r"(blk\.[0-9]+\.)(\w+)(\.weight|\.bias)")


class _Wanted(NamedTuple):
    """A tensor that the config calls for."""

    name: str
    shape: tuple[int, ...]
    may_be_packed: bool = False

    @property
    def is_stacked(self) -> bool:
        """Whether its first axis is the experts, whose number is the `*` in its name."""
        return "*" in self.name


def read_tensors(metadata: Metadata, config: DecoderConfig, quantize: str | None) -> dict[str, Matrix]:
    """Views of the file, except for the floats that have to be reordered or expanded."""
    file, architecture = metadata.file, metadata.architecture
    wanted = _as_stored(file, {stored_name(part.name, architecture.names): part for part in _wanted(config)})
    unused = [stored_name(f"{module}.weight", architecture.names) for module in unused_modules(config)]
    _refuse_leftovers(metadata, {*wanted, *unused, *ROPE_TENSORS})
    _check_expansion(file, wanted, quantize)  # First, as the memory may run out.

    tensors: dict[str, Matrix] = {}
    for key, parts in wanted.items():
        where = f"{file.origin}: {key}"
        for part, rows in zip(parts, _read_parts(file, key, parts), strict=True):
            for index, values in enumerate(rows.unbind() if part.is_stacked else [rows]):
                name, is_packed = part.name.replace("*", str(index)), values.dtype == torch.uint8
                stored = Encoded(ENCODINGS[file.tensors[key].type], values) if is_packed else values
                tensors[name] = undo_conversion(name, stored, config, architecture, where)
    for tensor in file.tensors.values():  # What was copied should not stay in memory beside its copy.
        drop_mapped_pages(tensor.data.data_ptr())
    return tensors


def _wanted(config: DecoderConfig) -> Iterator[_Wanted]:
    hidden = config.hidden_size
    for path, shape in outer_shapes(config).items():
        if path != HEAD or not config.tie_word_embeddings:
            yield _Wanted(f"{path}.weight", shape, True)
    for prefix, block in blocks_of(config):
        if isinstance(block, Experts):
            yield _Wanted(f"{prefix}{block.router}.weight", (block.count, hidden))
            for name, shape in block.expert(0).projections(hidden).items():
                yield _Wanted(f"{prefix}experts.*.{name}.weight", (block.count, *shape), True)
            continue
        for name, shape in block.projections(hidden).items():
            yield _Wanted(f"{prefix}{name}.weight", shape, name not in block.kept_in_float())
            if block.prefix + name in config.biased:
                yield _Wanted(f"{prefix}{name}.bias", shape[:1])
    yield from (_Wanted(name, shape) for name, shape in parameter_shapes(config).items())


def _as_stored(file: GgufFile, wanted: Mapping[str, _Wanted]) -> dict[str, list[_Wanted]]:
    """What each of the file's tensors should hold: one of `wanted`, or several if it is fused."""
    groups = {key: [part] for key, part in wanted.items()}
    for key in file.tensors:
        match = _IN_BLOCK.fullmatch(key)
        if match and match[2] in FUSIONS:
            parts = [match[1] + part + match[3] for part in FUSIONS[match[2]]]
            if all(part in wanted and (part == key or part not in file.tensors) for part in parts):
                groups[key] = [groups.pop(part)[0] for part in parts]
    # Weights come first, as they show that the sizes are true before an absent bias is allocated.
    return dict(sorted(groups.items(), key=lambda item: item[0].endswith(".bias")))


def _refuse_leftovers(metadata: Metadata, known: Collection[str]) -> None:
    predicting = tuple(f"blk.{index}." for index in range(metadata.layers, metadata.blocks))
    if left := [key for key in metadata.file.tensors if key not in known and not key.startswith(predicting)]:
        raise UnsupportedError(
            f"{metadata.file.origin} has {listing([repr(key) for key in left])}, for which "
            f"{metadata.architecture.model_type} has no place. {ADVICE}"
        )


def _read_parts(file: GgufFile, key: str, parts: list[_Wanted]) -> list[Tensor]:
    """The values of each part, or its rows' bytes if it stays packed."""
    first = parts[0]
    axis = int(first.is_stacked)
    rows = [part.shape[axis] for part in parts]
    shape = (*first.shape[:axis], sum(rows), *first.shape[axis + 1 :])
    stored = file.tensors.get(key)
    # A config gives all of a block's projections a bias or none, and a file need not.
    if stored is None and first.name.endswith("_proj.bias"):
        return [torch.zeros(shape, dtype=torch.float32, device="cpu")]
    if stored is None:
        raise FormatError(f"{file.origin} has no tensor {key}, which its metadata calls for.")
    # The converter and the quantiser drop axes of size 1.
    if [size for size in stored.shape if size > 1] != [size for size in shape if size > 1]:
        raise FormatError(
            f"{file.origin}: {key} is {list(stored.shape)}, but the metadata calls for {list(shape)}."
        )
    is_packed = stored.type in ENCODINGS and first.may_be_packed and stored.shape[-1] == shape[-1]
    whole = stored.data.view(*shape[:-1], -1) if is_packed else stored.floats().view(shape)
    return list(whole.split(rows, axis)) if len(parts) > 1 else [whole]


def _check_expansion(file: GgufFile, keys: Collection[str], quantize: str | None) -> None:
    """Types that do not run packed become floats, which would later pass for weights never rounded."""
    stored = [file.tensors[key] for key in keys if key in file.tensors]
    expanded = [tensor for tensor in stored if tensor.type not in (*ENCODINGS, "F32", "F16", "BF16")]
    if not expanded:
        return
    types = ", ".join(sorted({tensor.type for tensor in expanded}))
    if quantize:
        raise UnsupportedError(
            f"{file.origin} is already {types}. Leave quantize out, or quantise the original checkpoint to "
            f"{quantize} instead."
        )
    before = sum(tensor.data.nbytes for tensor in expanded)
    after = 4 * sum(math.prod(tensor.shape) for tensor in expanded)
    warnings.warn(
        f"{file.origin}: its {types} tensors are expanded to float32, so they take {format_bytes(after)} of "
        f"memory instead of {format_bytes(before)}. These types run packed: {', '.join(ENCODINGS)}.",
        stacklevel=2,
    )
