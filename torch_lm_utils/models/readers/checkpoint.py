"""Between a checkpoint's named tensors and `Weights`."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from torch_lm_utils.display import listing
from torch_lm_utils.errors import FormatError, UnsupportedError
from torch_lm_utils.models.blocks import Block, Shapes
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.families import FAMILIES
from torch_lm_utils.models.readers.names import strip_wrappers
from torch_lm_utils.models.readers.quantized_file import (
    check_rotations,
    describe_matrices,
    join_matrices,
    split_matrices,
)
from torch_lm_utils.models.weights import (
    EMBEDDING,
    HEAD,
    PER_LAYER_NORM,
    Linear,
    Weights,
    blocks_of,
    layer_prefix,
    outer_shapes,
    unused_modules,
)
from torch_lm_utils.quant.matrix import Matrix, to_float32
from torch_lm_utils.quant.quantized import Quantized
from torch_lm_utils.quant.repacking import Encoded
from torch_lm_utils.storage import TensorMap
from torch_lm_utils.storage.formats.safetensors_file import folder_metadata, write_safetensors
from torch_lm_utils.storage.system.region import MappedFile

Value = TypeVar("Value")

_MAX_DESCRIPTORS = 64
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_IN_LAYER = re.compile(r"(model\.layers\.[0-9]+\.)(.*)")
_EXPERT = re.compile(r"(?<=experts\.)[0-9]+")


def read_weights(
    config: DecoderConfig, tensors: Mapping[str, Matrix], origin: str, files: Collection[MappedFile] = ()
) -> Weights:
    """The decoder's tensors, by transformers' names, checked against `config`.

    What is `Encoded` gets repacked. Nothing else is read: the weights are views of these tensors, which are
    views of `files`.
    """
    if isinstance(tensors, TensorMap):
        tensors = join_matrices(config, tensors, origin)
    reader = _Reader(config, tensors, origin)
    # A tied pair is stored once, under either name. Where both are there, transformers uses both.
    absent = [path for path in (HEAD, EMBEDDING) if not reader.holds(f"{path}.weight")]
    twin = absent[0] if absent and config.tie_word_embeddings else None
    shapes = outer_shapes(config)
    stored = {path: Linear(reader.matrix(path, *shapes[path])) for path in shapes if path != twin}
    linears = {path: stored.get(path) or stored[EMBEDDING if path == HEAD else HEAD] for path in shapes}
    parameters = {name: reader.floats(name, *shape) for name, shape in parameter_shapes(config).items()}
    for prefix, block in blocks_of(config):
        linears |= _read_projections(config, block, prefix, reader)
    reader.refuse_leftovers(unused_modules(config))
    if len(files) <= _MAX_DESCRIPTORS:
        for file in files:
            file.hold()
    weights = Weights(config, linears, parameters, files=tuple(files))
    check_rotations(weights, origin)
    return weights.repacked()


def parameter_shapes(config: DecoderConfig) -> Shapes:
    """Of the tensors that belong to no projection or embedding, by name."""
    shapes: Shapes = {f"{config.final_norm}.weight": (config.hidden_size,)}
    if config.per_layer_inputs:
        shapes[f"{PER_LAYER_NORM}.weight"] = (config.per_layer_inputs.size,)
    for index, layer in enumerate(config.layers):
        prefix = layer_prefix(index)
        if layer.output_scale:
            shapes[prefix + layer.output_scale] = (1,)
        for branch in layer.walk():
            for norm in filter(None, (branch.norm_before, branch.norm_after)):
                shapes[f"{prefix}{norm}.weight"] = (config.hidden_size,)
            for name, shape in branch.block.parameters(config.hidden_size).items():
                shapes[prefix + branch.block.prefix + name] = shape
    return shapes


def _read_projections(
    config: DecoderConfig, block: Block, prefix: str, reader: "_Reader"
) -> dict[str, Linear]:
    shapes = block.projections(config.hidden_size)
    matrices: dict[str, Matrix] = {}
    for name, (members, leading) in block.fusions().items():
        if reader.holds(prefix + name):
            rows, columns = [shapes[member][0] for member in members], shapes[members[0]][1]
            whole = reader.rows(prefix + name, *leading, sum(rows) // math.prod(leading), columns)
            for member, (start, stop) in zip(members, pairwise(accumulate(rows, initial=0)), strict=True):
                matrices[member] = whole[start:stop]
    for name in filter(shapes.get, block.kept_in_float()):
        matrices[name] = reader.floats(f"{prefix}{name}.weight", *shapes[name])
    return {
        prefix + name: Linear(
            matrices[name] if name in matrices else reader.matrix(prefix + name, *shape),
            reader.floats(f"{prefix}{name}.bias", shape[0]) if block.prefix + name in config.biased else None,
        )
        for name, shape in shapes.items()
    }


def named_weights(weights: Weights) -> dict[str, Matrix]:
    """What `read_weights` reads, with nothing fused, for weights with no adapter bound."""
    named: dict[str, Matrix] = dict(weights.parameters)
    for path, linear in weights.linears.items():
        if linear.bias is not None:
            named[f"{path}.bias"] = linear.bias
        if path != HEAD or not weights.is_tied:
            named[f"{path}.weight"] = linear.weight
    return named


def write_weights(weights: Weights, path: Path) -> None:
    """Write a quantised checkpoint, or a float one in the family's own layout."""
    weights.check_files()
    named = named_weights(weights)
    tensors, metadata = split_matrices(named), describe_matrices(weights.config, named)
    if not metadata:
        _fuse(weights.config, tensors)
        tensors = _renamed(tensors, FAMILIES[weights.config.model_type].stored_names)
    write_safetensors(tensors, path, folder_metadata(path) | metadata)
    weights.check_files()


def _fuse(config: DecoderConfig, tensors: dict[str, Tensor]) -> None:
    """Put the projections of each block that the family stores fused back into their one tensor."""
    for prefix, block in blocks_of(config):
        for name, (members, leading) in block.fusions().items():
            if name in FAMILIES[config.model_type].fused:
                whole = _concatenated([tensors.pop(f"{prefix}{member}.weight") for member in members])
                tensors[prefix + name] = whole.view(*leading, -1, whole.shape[-1])


def _concatenated(parts: Sequence[Tensor]) -> Tensor:
    """Parts that were cut from one tensor give that back, so that saving does not copy a mapped model."""
    whole = parts[0]._base
    if whole is not None and all(part._base is whole for part in parts):
        return whole.view(-1, parts[0].shape[1])
    return torch.cat(list(parts))


def _renamed(named: Mapping[str, Value], names: Mapping[str, str]) -> dict[str, Value]:
    """`named` with other keys, where `names` has one for the part after a layer's prefix."""

    def rename(match: re.Match[str]) -> str:
        expert = _EXPERT.search(match[2])
        new = names.get(_EXPERT.sub("*", match[2]), match[2])
        return match[1] + (new.replace("*", expert[0]) if expert else new)

    return {_IN_LAYER.sub(rename, name) if names else name: value for name, value in named.items()}


def _unlikeliness(prefix: str) -> tuple[bool, bool]:
    """Ranks the prefixes that have layers. Those of vision, audio and multi-token prediction are left out."""
    return "language" not in prefix and "text" not in prefix, "mtp." in prefix


class _Reader:
    """Finds tensors by the names of a text-only model's modules, and notes which it has given out."""

    def __init__(self, config: DecoderConfig, tensors: Mapping[str, Matrix], origin: str) -> None:
        self._tensors, self._origin = tensors, origin
        stored = {strip_wrappers(name): name for name in tensors}
        if len(stored) < len(tensors):
            raise FormatError(f"{origin} holds the same tensor twice, with and without a trainer's prefix.")
        first = config.layers[0].mixer
        landmark = f"layers.0.{first.norm_before or first.norm_after}.weight"
        prefixes = [name.removesuffix(landmark) for name in stored if name.endswith(landmark)]
        prefix = min(prefixes, key=_unlikeliness, default="model.")
        names = {}
        for name in stored:
            start = name.find(f"{HEAD}.")
            if start >= 0:
                names[name[start:]] = stored[name]
            elif name.startswith(prefix):
                names[f"model.{name.removeprefix(prefix)}"] = stored[name]
        module_names = {old: new for new, old in FAMILIES[config.model_type].stored_names.items()}
        self._names = _renamed(names, module_names)
        self._unread = set(self._names)

    def holds(self, name: str) -> bool:
        return name in self._names

    def matrix(self, path: str, rows: int, columns: int) -> Matrix:
        return self._take(f"{path}.weight", (rows, columns))

    def floats(self, name: str, *shape: int) -> Tensor:
        matrix = self._take(name, shape)
        return matrix if isinstance(matrix, Tensor) else to_float32(matrix)

    def rows(self, name: str, *shape: int) -> Tensor | Encoded:
        """A fused tensor as one matrix, which can be cut at any row."""
        matrix = self._take(name, shape)
        return matrix if isinstance(matrix, Encoded) else self.floats(name, *shape).view(-1, shape[-1])

    def refuse_leftovers(self, unused: Collection[str]) -> None:
        """What is unread would be a part left out, but for `unused` modules and stored rope frequencies."""
        names = [name for name in sorted(self._unread) if name.rpartition(".")[0] not in unused]
        if unread := [self._names[name] for name in names if ".rotary_emb." not in name]:
            raise FormatError(
                f"{self._origin}: config.json disagrees with the weights, as it has no place for "
                f"{listing(unread)}. Check its num_hidden_layers, model_type and bias fields."
            )

    def _take(self, name: str, shape: tuple[int, ...]) -> Matrix:
        disagreement = f"{self._origin}: config.json disagrees with the weights"
        if name not in self._names:
            raise FormatError(f"{disagreement}, which have no tensor {name}.")
        matrix = self._tensors[self._names[name]]
        if isinstance(matrix, Tensor) and matrix.dtype not in _FLOATS:
            raise UnsupportedError(
                f"{self._origin}: {name} is {matrix.dtype}, not {' or '.join(map(str, _FLOATS))}. "
                "Load the original float checkpoint, with quantize= if it should be small."
            )
        # A file does not say how much of it is padding.
        if isinstance(matrix, Quantized) and len(shape) == 2:
            specs = matrix.layout.specs
            matrix = replace(matrix, shape=shape) if specs(*shape) == specs(*matrix.shape) else matrix
        if tuple(matrix.shape) != shape:
            raise FormatError(f"{disagreement}: {name} is {list(matrix.shape)}, not {list(shape)}.")
        self._unread.discard(name)
        return matrix
