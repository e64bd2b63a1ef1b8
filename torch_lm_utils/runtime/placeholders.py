"""Putting the rows of vision and audio data in the place of a prompt's placeholder tokens."""

import warnings
from collections.abc import Sequence
from typing import TypeAlias

from torch import Tensor

from torch_lm_utils.arguments import hidden_rows
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.models.families import FAMILIES
from torch_lm_utils.models.weights import Weights
from torch_lm_utils.runtime.log import Inputs
from torch_lm_utils.runtime.media import AudioData, VisionData

Media: TypeAlias = VisionData | AudioData | Sequence[VisionData | AudioData] | None


def media_rows(media: Media, weights: Weights) -> list[Tensor]:
    """Copies of the items' rows, in order."""
    items = [] if media is None else list(media) if isinstance(media, Sequence) else [media]
    rows: list[Tensor] = []
    for item in items:
        if not isinstance(item, VisionData | AudioData):
            raise TypeError(
                f"media must be VisionData, AudioData or a list of them, not {type(item).__name__}."
            )
        if isinstance(item, VisionData) and (reason := FAMILIES[weights.config.model_type].why_no_images):
            raise UnsupportedError(f"{reason}.")
        if item.per_layer_embeddings is not None:
            warnings.warn(f"{weights.config.model_type} has no use for per_layer_embeddings.", stacklevel=7)
        rows += hidden_rows(item.rows(), weights.config.hidden_size, weights.device).unbind()
    return rows


def place_rows(
    ids: list[int], placeholder: int | None, rows: list[Tensor], earlier: Sequence[Tensor] = ()
) -> Inputs:
    """`ids` with `rows` for its placeholders. If those are too few, the `earlier` turns' rows come first."""
    if rows and placeholder is None:
        raise ValueError("This model's config names no placeholder token. Pass placeholder_id= with media=.")
    places = [i for i, token in enumerate(ids) if token == placeholder]
    if len(places) == len(rows):
        earlier = ()
    if len(places) != len(earlier) + len(rows):
        raise ValueError(
            f"The prompt has {len(places) - len(earlier)} placeholder tokens (id {placeholder}), "
            f"but the media has {len(rows)} rows."
        )
    return Inputs(ids, dict(zip(places, [*earlier, *rows], strict=True)))
