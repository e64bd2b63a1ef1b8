"""What a vision or audio encoder gives for a prompt, and how several such items are joined."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_lm_utils.display import Summarized, Summary
from torch_lm_utils.ops import combine_embeddings


@dataclass(frozen=True, eq=False, repr=False)
class _MediaData(Summarized):
    embeddings: Tensor
    per_layer_embeddings: Tensor | None = None

    def _check(self, ranks: Sequence[int], layout: str) -> None:
        tensors = {"embeddings": self.embeddings}
        if self.per_layer_embeddings is not None:
            tensors["per_layer_embeddings"] = self.per_layer_embeddings
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
            if tensor.ndim not in ranks:
                raise ValueError(f"{name} must be {layout}, but has shape {list(tensor.shape)}")

    def _summary(self) -> Summary:
        def describe(value: object) -> object:
            return f"{list(value.shape)} {value.dtype}" if isinstance(value, Tensor) else value

        facts = {name: describe(value) for name, value in vars(self).items() if not name.startswith("_")}
        return Summary(type(self).__name__, facts)


@dataclass(frozen=True, eq=False, repr=False)
class VisionData(_MediaData):
    """An image's embeddings, `[batch, tokens, hidden]` or `[batch, crops, tokens, hidden]`."""

    _image_tokens: tuple[int, ...] = field(default=(), kw_only=True)
    """If it joins several images: how many of each crop's tokens belong to each."""

    def __post_init__(self) -> None:
        self._check((3, 4), "[batch, tokens, hidden] or [batch, crops, tokens, hidden]")

    def rows(self) -> Tensor:
        """Every embedding, `[n, hidden]`. All the crops of one image come before the next image."""
        if not self._image_tokens:
            return self.embeddings.flatten(0, -2)
        images = self.embeddings.split(list(self._image_tokens), dim=2)
        return torch.cat([image.flatten(1, 2) for image in images], dim=1).flatten(0, 1)


@dataclass(frozen=True, eq=False, repr=False)
class AudioData(_MediaData):
    """A clip's embeddings, `[batch, tokens, hidden]`. Those after the first `valid_tokens` are padding."""

    valid_tokens: int | None = None
    _padding_inside: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        self._check((3,), "[batch, tokens, hidden]")
        tokens = self.embeddings.shape[1]
        if self.per_layer_embeddings is not None and self.per_layer_embeddings.shape[1] != tokens:
            count = self.per_layer_embeddings.shape[1]
            raise ValueError(f"per_layer_embeddings has {count} tokens, but embeddings has {tokens}")
        if self.valid_tokens is not None and not 0 <= operator.index(self.valid_tokens) <= tokens:
            raise ValueError(f"valid_tokens must be None or from 0 to {tokens}, but is {self.valid_tokens!r}")

    def rows(self) -> Tensor:
        """The embeddings that are not padding, in order, `[n, hidden]`."""
        self._check_padding_last()
        return self.embeddings[:, : self.valid_tokens].flatten(0, 1)

    def _check_padding_last(self) -> None:
        if self._padding_inside:
            raise ValueError("this audio has padding among its valid rows; combine it without packed=True")


def combine_vision(items: Sequence[VisionData], *, packed: bool = False) -> VisionData:
    """Joins images along the token axis, as `[batch, crops, total, hidden]`; a 3-D item is one crop.

    A single item comes back as it is. `packed` is that of `ops.combine_embeddings`.
    """
    _check_items(items, VisionData)
    if len(items) == 1:
        return items[0]

    def join(tensors: Sequence[Tensor]) -> Tensor:
        return combine_embeddings([item.unsqueeze(1) if item.ndim == 3 else item for item in tensors], packed)

    per_layer = _per_layer_embeddings(items)
    embeddings = join([item.embeddings for item in items])
    counts = [count for item in items for count in item._image_tokens or [item.embeddings.shape[-2]]]
    image_tokens = () if packed else tuple(counts)
    return VisionData(embeddings, join(per_layer) if per_layer else None, _image_tokens=image_tokens)


def combine_audio(items: Sequence[AudioData], *, packed: bool = False) -> AudioData:
    """Joins clips as `[batch, total, hidden]`: every clip's valid rows, then every clip's padding.

    A single item comes back as it is. With `packed`, the rows stay where they were, padding included.
    """
    _check_items(items, AudioData)
    if len(items) == 1:
        return items[0]
    counts = [item.embeddings.shape[1] if item.valid_tokens is None else item.valid_tokens for item in items]
    if not packed:
        for item in items:
            item._check_padding_last()

    def join(tensors: Sequence[Tensor]) -> Tensor:
        if packed:
            return combine_embeddings(tensors, packed=True)
        clips = list(zip(tensors, counts, strict=True))
        return combine_embeddings([clip[:, :n] for clip, n in clips] + [clip[:, n:] for clip, n in clips])

    per_layer = _per_layer_embeddings(items)
    embeddings = join([item.embeddings for item in items])
    inside = packed and _packing_buries_padding(items, counts)
    return AudioData(embeddings, join(per_layer) if per_layer else None, sum(counts), _padding_inside=inside)


def _packing_buries_padding(items: Sequence[AudioData], counts: Sequence[int]) -> bool:
    """Whether the first `sum(counts)` rows of the packed clips would hold any padding."""
    for index, item in enumerate(items):
        batch, tokens, _ = item.embeddings.shape
        if item._padding_inside or (counts[index] < tokens and (batch > 1 or any(counts[index + 1 :]))):
            return True
    return False


def _check_items(items: Sequence[Any], kind: type) -> None:
    if len(items) == 0:
        raise ValueError(f"there is no {kind.__name__} to combine: the list is empty")
    for index, item in enumerate(items):
        if not isinstance(item, kind):
            raise TypeError(f"item {index} must be {kind.__name__}, not {type(item).__name__}")


def _per_layer_embeddings(items: Sequence[_MediaData]) -> list[Tensor]:
    """Each item's, if any has them. An item with none gets NaN, which stands for the model's default."""
    given = [item.per_layer_embeddings for item in items if item.per_layer_embeddings is not None]
    if not given:
        return []
    return [
        given[0].new_full((*item.embeddings.shape[:-1], given[0].shape[-1]), math.nan)
        if item.per_layer_embeddings is None
        else item.per_layer_embeddings
        for item in items
    ]
