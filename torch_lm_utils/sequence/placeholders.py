"""Rows that stand for tokens: embeddings that are fed as such, and media in the place of placeholders."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import torch
from torch import Tensor

from torch_lm_utils.arguments import count_of, hidden_rows
from torch_lm_utils.decoder.backends.base import Backend
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.media.data import AudioData, VisionData
from torch_lm_utils.models.weights import Weights
from torch_lm_utils.sequence.log import NO_TOKEN, Inputs
from torch_lm_utils.sequence.sequence import TokenSequence

Media: TypeAlias = VisionData | AudioData | Sequence[VisionData | AudioData] | None

# Rows of the embedding that are searched at once.
_SEARCHED_ROWS = 4096


def placeholder_ids(sequence: TokenSequence, given: int | None) -> list[int]:
    """The caller's placeholder id, else the one last used, else the config's for images and audio."""
    if given is not None:
        return [count_of("placeholder_id", given)]
    config, tokens = sequence.config, sequence.log.tokens
    usual = [token for token in (config.placeholder_id, config.audio_placeholder_id) if token is not None]
    last = next((tokens[i] for i in reversed([*sequence.log.rows]) if tokens[i] != NO_TOKEN), None)
    return usual if last is None or last in usual else [last]


def media_rows(media: Media, backend: Backend, weights: Weights) -> list[Tensor]:
    """Copies of the items' rows `[input_size]`, in order."""
    items = [] if media is None else list(media) if isinstance(media, Sequence) else [media]
    config = weights.config
    all_rows: list[Tensor] = []
    for item in items:
        if not isinstance(item, VisionData | AudioData):
            raise TypeError(
                f"media must be VisionData, AudioData or a list of them, not {type(item).__name__}."
            )
        if isinstance(item, VisionData) and config.why_no_images:
            raise UnsupportedError(f"{config.why_no_images}.")
        rows = hidden_rows(item.rows(), config.hidden_size, weights.device)
        if config.per_layer_inputs:
            default = backend.per_layer_embeddings(weights, [config.per_layer_inputs.padding_id])
            rows = torch.cat([rows, _per_layer_rows(item, default)], dim=1)
        elif item.per_layer_embeddings is not None:
            raise UnsupportedError(
                f"This {config.model_type} model has no use for per_layer_embeddings. Leave them out."
            )
        all_rows += rows.unbind()
    return all_rows


def embedding_rows(embeddings: Tensor, backend: Backend, weights: Weights) -> Tensor:
    """A copy of embeddings that are fed as such, `[n, input_size]`.

    Per-layer embeddings go by token. So in a model that has them, as in transformers, each row must be
    exactly one token's embedding.
    """
    config = weights.config
    rows = hidden_rows(embeddings, config.hidden_size, weights.device)
    if not config.per_layer_inputs:
        return rows
    checksums, matches = _checksums(rows), [list[int]() for _ in rows]
    for first in range(0, weights.vocab_size, _SEARCHED_ROWS):
        table = backend.embed(weights, list(range(first, min(first + _SEARCHED_ROWS, weights.vocab_size))))
        for row, token in (checksums[:, None] == _checksums(table)).nonzero().tolist():
            if rows[row].equal(table[token]):
                matches[row].append(first + token)
    for row, tokens in enumerate(matches):
        if len(tokens) != 1:
            raise UnsupportedError(
                f"This {config.model_type} model needs each row's token, and row {row} is not exactly one "
                "token's embedding. Feed ids, or pass other rows to generate or chat as media=."
            )
    return torch.cat([rows, backend.per_layer_embeddings(weights, [token for (token,) in matches])], dim=1)


def place_rows(
    ids: list[int], placeholders: Sequence[int], rows: list[Tensor], earlier: Sequence[Tensor] = ()
) -> Inputs:
    """`ids` with `rows` for its placeholders. If those are too few, the `earlier` turns' rows come first."""
    if rows and not placeholders:
        raise ValueError("This model's config names no placeholder token. Pass placeholder_id= with media=.")
    places = [i for i, token in enumerate(ids) if token in placeholders]
    if len(places) == len(rows):
        earlier = ()
    if len(places) != len(earlier) + len(rows):
        raise ValueError(
            f"The prompt has {len(places) - len(earlier)} placeholder tokens "
            f"(id {' or '.join(map(str, placeholders))}), but the media has {len(rows)} rows."
        )
    return Inputs(ids, dict(zip(places, [*earlier, *rows], strict=True)))


def _per_layer_rows(item: VisionData | AudioData, default: Tensor) -> Tensor:
    """An item's per-layer embeddings `[n, width]`, with `default` `[1, width]` where it has none."""
    given, shape = item.per_layer_embeddings, (*item.embeddings.shape[:-1], default.shape[1])
    if given is None:
        return default.expand(len(item.rows()), -1)
    if given.shape != shape:
        raise ValueError(
            f"per_layer_embeddings must be {list(shape)}, with all layers side by side in the last axis, "
            f"not {list(given.shape)}."
        )
    rows = replace(item, embeddings=given, per_layer_embeddings=None).rows().detach().to(default)
    return torch.where(rows.isnan().all(1, keepdim=True), default, rows)


def _checksums(rows: Tensor) -> Tensor:
    return rows.view(torch.int32).sum(1)
