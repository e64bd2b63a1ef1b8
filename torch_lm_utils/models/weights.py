"""A decoder's weights, with or without an adapter bound to them. All of it is immutable."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.models.blocks import Block, Shapes
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.quant.layout import INT4, INT8, Layout
from torch_lm_utils.quant.matrix import Matrix, format_name
from torch_lm_utils.quant.quantized import Quantized
from torch_lm_utils.quant.quantizer import Jobs, quantize
from torch_lm_utils.quant.repacking import Encoded, repack
from torch_lm_utils.quant.turning import turn_matrix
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
        for prefix, own in blocks
        for name, shape in own.unused(config.hidden_size).items()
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

    def quantized(self, kind: str | None, *, mixed: bool = False, int4: Layout = INT4) -> "Weights":
        """These weights in `"int8"` or `"int4"`, or as they are for None.

        A matrix that is quantised in another way is refused, or with `mixed` left as it is.
        """
        check_quantize(kind)
        if kind is None:
            return self
        jobs = self.to_quantize(kind, mixed=mixed, int4=int4)
        # After a merge, a float matrix may share its input with turned ones. Then it is turned alike.
        scales: dict[str, Tensor] = {}
        for group in shared_inputs(self.config):
            if turned := [own for path in group if (own := _input_scales(self.linears[path])) is not None]:
                scales |= {path: turned[0] for path in group if path in jobs}
        jobs |= {path: (turn_matrix(jobs[path][0], own), jobs[path][1]) for path, own in scales.items()}
        results = quantize(jobs)
        for path, own in scales.items():
            results[path] = replace(results[path], shape=(results[path].shape[0], len(own)), input_scales=own)
        return self.with_matrices(results)

    def to_quantize(self, kind: str, *, mixed: bool = False, int4: Layout = INT4) -> Jobs:
        """What to quantise, and how. The head keeps 8 bits, as its errors reach the logits directly."""
        floats = {prefix + name for prefix, block in blocks_of(self.config) for name in block.kept_in_float()}
        # Calibrated int4 leaves the attention of a mixture of experts in int8.
        jobs, spares_some = {}, self.is_calibrated and kind == "int4" and int4.name in self.formats()
        for path, matrix in self._matrices(floats).items():
            layout = INT8 if path == HEAD or kind == "int8" else int4
            if isinstance(matrix, Tensor):
                jobs[path] = matrix, layout
            elif not mixed and matrix.layout not in (layout, *([INT8] if spares_some else [])):
                raise UnsupportedError(
                    f"{path} is already {matrix.layout.name}. Leave quantize out, or quantise the original "
                    f"checkpoint to {kind} instead."
                )
        return jobs

    def repacked(self) -> "Weights":
        """These weights with the matrices of a GGUF or mlx file in our own layout."""
        jobs = {path: matrix for path, matrix in self._matrices().items() if isinstance(matrix, Encoded)}
        return self.with_matrices(dict(zip(jobs, repack(list(jobs.values())), strict=True))) if jobs else self

    def _matrices(self, skipped: Collection[str] = ()) -> dict[str, Matrix]:
        """The matrices that get multiplied, by path. A tied pair comes once, as the head."""
        paths = {id(own.weight): path for path, own in self.linears.items() if path not in skipped}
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
                    done[id(value)] = type(value)(**{name: move(part) for name, part in vars(value).items()})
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


def check_quantize(kind: str | None) -> None:
    """Refuse a wrong `quantize=` argument."""
    if kind not in (None, "int8", "int4"):
        raise ValueError(f"quantize must be 'int8', 'int4' or None, not {kind!r}.")
