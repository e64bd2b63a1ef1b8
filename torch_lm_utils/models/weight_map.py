"""A model's weights by the names that transformers gives its parameters."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from torch_lm_utils.display import CompletesKeys, Summarized, Summary
from torch_lm_utils.models.blocks import Experts
from torch_lm_utils.models.families import FAMILIES
from torch_lm_utils.models.readers.checkpoint import named_weights
from torch_lm_utils.models.readers.names import in_layer_order
from torch_lm_utils.models.weights import HEAD, Weights, blocks_of
from torch_lm_utils.quant.matrix import format_name, to_float32
from torch_lm_utils.read_only import ReadOnly


class WeightMap(Summarized, CompletesKeys, ReadOnly, Mapping[str, Tensor]):
    """What `Model.weights` gives. A value is made when it is asked for, and is the caller's own copy."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        named = named_weights(weights) | {f"{HEAD}.weight": weights.linears[HEAD].weight}
        self._parts = {name: [matrix] for name, matrix in named.items()}
        """The matrices that make up each parameter, one below the other."""
        self._shapes = {name: tuple(matrix.shape) for name, matrix in named.items()}
        for prefix, block in blocks_of(weights.config):
            for name, (members, leading) in block.fusions().items():
                if isinstance(block, Experts) or name in FAMILIES[weights.config.model_type].fused:
                    self._fuse(prefix + name, [f"{prefix}{member}.weight" for member in members], leading)

    def __getitem__(self, name: str) -> Tensor:
        self._weights.check_files()
        parts = [part if isinstance(part, Tensor) else to_float32(part) for part in self._parts[name]]
        return torch.cat(parts).view(self._shapes[name])

    def __contains__(self, name: object) -> bool:
        return name in self._parts

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._parts, key=in_layer_order))

    def __len__(self) -> int:
        return len(self._parts)

    def _fuse(self, name: str, members: list[str], leading: tuple[int, ...]) -> None:
        parts = self._parts[name] = [self._parts.pop(member)[0] for member in members]
        rows = sum(part.shape[0] for part in parts) // torch.Size(leading).numel()
        self._shapes[name] = (*leading, rows, parts[0].shape[1])

    def _summary(self) -> Summary:
        rows = [(name, list(self._shapes[name]), format_name(self._parts[name][0])) for name in self]
        return Summary("Weights", {"tensors": f"{len(self):,}"}, ("name", "shape", "stored as"), rows)
