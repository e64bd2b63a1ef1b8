"""A model's weights by the names that transformers gives its parameters."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from torch_lm_utils.display import CompletesKeys, Summarized, Summary
from torch_lm_utils.models.blocks import Experts
from torch_lm_utils.models.families import FAMILIES
from torch_lm_utils.models.readers.checkpoint import named_weights
from torch_lm_utils.models.readers.names import in_layer_order
from torch_lm_utils.models.weights import HEAD, Weights, blocks_of
from torch_lm_utils.quant.matrix import Matrix, format_name, to_float32
from torch_lm_utils.read_only import ReadOnly


class Stacked(NamedTuple):
    """A tensor of transformers' model, and the ones of ours that make it up, one below the other."""

    parts: list[Matrix]
    shape: tuple[int, ...]


def stacked_weights(weights: Weights) -> dict[str, Stacked]:
    """By the names of transformers' `state_dict()`, for weights with no adapter bound."""
    named = named_weights(weights) | {f"{HEAD}.weight": weights.linears[HEAD].weight}
    fused = {}
    for prefix, block in blocks_of(weights.config):
        for name, (members, leading) in block.fusions().items():
            if isinstance(block, Experts) or name in FAMILIES[weights.config.model_type].fused:
                parts = [named.pop(f"{prefix}{member}.weight") for member in members]
                rows = sum(part.shape[0] for part in parts) // torch.Size(leading).numel()
                fused[prefix + name] = Stacked(parts, (*leading, rows, parts[0].shape[1]))
    return {name: Stacked([matrix], tuple(matrix.shape)) for name, matrix in named.items()} | fused


class WeightMap(Summarized, CompletesKeys, ReadOnly, Mapping[str, Tensor]):
    """What `Model.weights` gives. A value is made when it is asked for, and is the caller's own copy."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._stacks = stacked_weights(weights)

    def __getitem__(self, name: str) -> Tensor:
        self._weights.check_files()
        parts, shape = self._stacks[name]
        return torch.cat([part if isinstance(part, Tensor) else to_float32(part) for part in parts]).view(
            shape
        )

    def __contains__(self, name: object) -> bool:
        return name in self._stacks

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._stacks, key=in_layer_order))

    def __len__(self) -> int:
        return len(self._stacks)

    def _summary(self) -> Summary:
        rows = [
            (name, list(self._stacks[name].shape), format_name(self._stacks[name].parts[0])) for name in self
        ]
        return Summary("Weights", {"tensors": f"{len(self):,}"}, ("name", "shape", "stored as"), rows)
