"""A decoder's weights, with or without an adapter bound to them. All of it is immutable."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.models.blocks import Block, Shapes
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.quant.deferred import Backlog
from torch_lm_utils.quant.layout import INT3, INT8, PLAIN_LAYOUTS, Layout
from torch_lm_utils.quant.matrix import Matrix, format_name
from torch_lm_utils.quant.quantized import Quantized
from torch_lm_utils.quant.quantizer import quantize
from torch_lm_utils.quant.repacking import Encoded
from torch_lm_utils.quant.rotation import rotate_matrix
from torch_lm_utils.storage.system.region import MappedFile
from torch_lm_utils.storage.transfer import to_device

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
PER_LAYER_TABLE = "model.embed_tokens_per_layer"
"""Gemma 4's per-layer embeddings. A token needs only one row, so this large table stays mapped on the CPU."""
PER_LAYER_PROJECTION = "model.per_layer_model_projection"
PER_LAYER_NORM = "model.per_layer_projection_norm"
TABLES = (EMBEDDING, PER_LAYER_TABLE)


def layer_prefix(index: int) -> str:
    """The prefix of the paths of a layer's modules."""
    return f"model.layers.{index}."


def blocks_of(config: DecoderConfig) -> Iterator[tuple[str, Block]]:
    """Every block of the model in order, as `(prefix of its modules' paths, block)`."""
    for index, layer in enumerate(config.layers):
        for branch in layer.walk():
            yield layer_prefix(index) + branch.block.prefix, branch.block


def outer_shapes(config: DecoderConfig) -> Shapes:
    """Of the matrices outside the layers, by path."""
    shapes: Shapes = dict.fromkeys((EMBEDDING, HEAD), (config.vocab_size, config.hidden_size))
    if config.per_layer_inputs:
        width = config.input_size - config.hidden_size
        shapes[PER_LAYER_TABLE] = config.per_layer_inputs.vocab_size, width
        shapes[PER_LAYER_PROJECTION] = width, config.hidden_size
    return shapes


def shared_inputs(config: DecoderConfig) -> list[list[str]]:
    """The paths of the layers' projections, in groups that have one input."""
    return [
        [prefix + name for name in names]
        for prefix, block in blocks_of(config)
        for names in block.shared_inputs(config.hidden_size)
    ]


def unused_modules(config: DecoderConfig) -> Shapes:
    """What `Block.unused` gives for the whole model, by path."""
    blocks = blocks_of(config)
    return {
        prefix + name: shape
        for prefix, block in blocks
        for name, shape in block.unused(config.hidden_size).items()
    }


@dataclass(frozen=True, eq=False)
class Linear:
    """`y = gain * (weight @ x + scale * b @ a @ x) + bias`, where all but `weight` may be absent.

    `weight` is `[out, in]`, `a` `[rank, in]`, `b` `[out, rank]`, and `gain` and `bias` `[out]`. An embedding
    is the same map of a one-hot `x`, except that its `weight` is stored as `[in, out]`.
    """

    weight: Matrix
    bias: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 1.0
    gain: Tensor | None = None
    token_rows: tuple[Tensor, Tensor] | None = None
    """In the embedding and the head: token ids `[n]`, and the rows `[n, hidden]` that replace theirs."""


@dataclass(frozen=True, eq=False)
class Weights:
    """Every module by its path in a text-only checkpoint: no wrapper's prefix, and nothing fused.

    Tied `EMBEDDING` and `HEAD` have the same `weight` object. `parameters` has all other tensors by their
    full names, as stored: norms' weights are without `config.norm_offset`.
    """

    config: DecoderConfig
    linears: Mapping[str, Linear]
    parameters: Mapping[str, Tensor]
    unadapted: "Weights | None" = None
    """If an adapter is bound to these weights, the same without it."""
    files: tuple[MappedFile, ...] = ()
    """The files that its tensors are views of."""
    backlog: Backlog | None = None
    """Those of its matrices that have yet to be repacked."""

    @property
    def device(self) -> torch.device:
        return next(iter(self.parameters.values())).device

    @property
    def vocab_size(self) -> int:
        """Differs from the config's when an adapter has resized the vocabulary."""
        return self.linears[EMBEDDING].weight.shape[0]

    @property
    def is_tied(self) -> bool:
        """Whether the embedding and the head are one matrix, whatever the config says."""
        return self.linears[EMBEDDING].weight is self.linears[HEAD].weight

    @property
    def is_quantized(self) -> bool:
        """Whether any matrix is quantised."""
        return not all(isinstance(linear.weight, Tensor) for linear in self.linears.values())

    @property
    def is_calibrated(self) -> bool:
        return any(_input_scales(linear) is not None for linear in self.linears.values())

    def check_files(self) -> None:
        """Raise `FormatError` if one has been overwritten. Call this before the weights' values are read."""
        for file in self.files:
            file.check()

    def formats(self) -> list[str]:
        """How the matrices are stored, such as `["int4", "int8"]`, the commonest first."""
        counts = Counter(format_name(linear.weight) for linear in self.linears.values())
        return [name for name, _ in counts.most_common()]

    def quantized(self, layout: Layout | None, *, mixed: bool = False) -> "Weights":
        """These weights rounded to `layout`, or as they are for None.

        The head keeps 8 bits, as its errors reach the logits directly. A matrix that is quantised in another
        way is refused, or with `mixed` left as it is.
        """
        if layout is None:
            return self
        matrices = self.quantizable()
        layouts = dict.fromkeys(matrices, layout) | {HEAD: INT8}
        if not mixed:
            self._check_stored_layouts(layouts, layout)
        floats = {path: matrix for path, matrix in matrices.items() if isinstance(matrix, Tensor)}
        if floats:
            check_uncalibrated(layout)
        # After a merge, a float matrix may share its input with rotated ones. Then it is rotated alike.
        input_scales: dict[str, Tensor] = {}
        for group in shared_inputs(self.config):
            for scales in (_input_scales(self.linears[path]) for path in group):
                if scales is not None:
                    input_scales |= dict.fromkeys(floats.keys() & group, scales)
        floats |= {path: rotate_matrix(floats[path], scales) for path, scales in input_scales.items()}
        results = quantize({path: (matrix, layouts[path]) for path, matrix in floats.items()})
        for path, scales in input_scales.items():
            results[path] = replace(
                results[path], shape=(len(floats[path]), len(scales)), input_scales=scales
            )
        return self.with_matrices(results)

    def quantizable(self) -> dict[str, Matrix]:
        """The matrices that `quantize=` applies to, by path. A tied pair comes once, as the head."""
        blocks = blocks_of(self.config)
        return self._matrices({prefix + name for prefix, block in blocks for name in block.kept_in_float()})

    def _check_stored_layouts(self, wanted: Mapping[str, Layout], layout: Layout) -> None:
        matrices = self.quantizable()
        stored = {path: matrix.layout for path, matrix in matrices.items() if not isinstance(matrix, Tensor)}
        # Calibration gives some matrices more bits than the format's name says, and none fewer.
        if self.is_calibrated and min(stored.values(), key=attrgetter("bits")) == layout:
            return
        if any(stored[path] != wanted[path] for path in stored):
            raise UnsupportedError(
                f"The model is already {' + '.join(self.formats())}. Leave quantize out, or quantise the "
                f"original checkpoint to {layout.name} instead."
            )

    def repacked(self) -> "Weights":
        """These weights with the matrices of a GGUF or mlx file in our own layout, or on their way to it."""
        jobs = {path: matrix for path, matrix in self._matrices().items() if isinstance(matrix, Encoded)}
        if not jobs:
            return self
        backlog = Backlog(self.files)
        matrices = dict(zip(jobs, backlog.take(list(jobs.values())), strict=True))
        return replace(self.with_matrices(matrices), backlog=backlog)

    def _matrices(self, skipped: Collection[str] = ()) -> dict[str, Matrix]:
        """The matrices that get multiplied, by path. A tied pair comes once, as the head."""
        paths = {id(linear.weight): path for path, linear in self.linears.items() if path not in skipped}
        return {path: self.linears[path].weight for path in paths.values() if path != PER_LAYER_TABLE}

    def with_matrices(self, matrices: Mapping[str, Matrix]) -> "Weights":
        """With these in the place of the matrices at their paths. What was tied stays tied."""
        new = {id(self.linears[path].weight): matrix for path, matrix in matrices.items()}
        linears = {
            path: replace(old, weight=new.get(id(old.weight), old.weight))
            for path, old in self.linears.items()
        }
        return replace(self, linears=linears)

    def to(self, device: torch.device) -> "Weights":
        """The same weights on `device`. What was shared stays shared."""
        if device.type == self.device.type == "cpu":
            return self
        done: dict[int, Any] = {}

        def move(value: Any) -> Any:
            if id(value) not in done:
                if isinstance(value, Tensor):
                    done[id(value)] = to_device(value, device)
                elif isinstance(value, Linear | Quantized):
                    parts = {field.name: move(getattr(value, field.name)) for field in fields(value)}
                    done[id(value)] = replace(value, **parts)
                else:
                    return value
            return done[id(value)]

        linears = {
            path: linear if path == PER_LAYER_TABLE else move(linear) for path, linear in self.linears.items()
        }
        parameters = {name: move(tensor) for name, tensor in self.parameters.items()}
        return Weights(
            self.config, linears, parameters, files=self.files if PER_LAYER_TABLE in linears else ()
        )


def _input_scales(linear: Linear) -> Tensor | None:
    return linear.weight.input_scales if isinstance(linear.weight, Quantized) else None


def layout_for(quantize: str | None) -> Layout | None:
    """What a `quantize=` argument stands for."""
    if quantize not in (None, *PLAIN_LAYOUTS):
        raise ValueError(f"quantize must be {', '.join(map(repr, PLAIN_LAYOUTS))} or None, not {quantize!r}.")
    return None if quantize is None else PLAIN_LAYOUTS[quantize]


def check_uncalibrated(layout: Layout | None) -> None:
    """Refuse a layout that plain rounding would ruin a model in."""
    if layout == INT3:
        raise ValueError(
            "int3 needs calibration, as plain rounding to 3 bits ruins a model. Add calibration='auto', or "
            "save a folder to load with `torch-lm quantize MODEL OUT --quantize int3 --calibration auto`."
        )
