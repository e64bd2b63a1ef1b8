"""The arguments of `Model.session`, checked."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch

from torch_lm_utils.arguments import count_of
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.config.fields import MAX_LENGTH
from torch_lm_utils.models.config.rope_scaling import describe_max_length, length_limit

TOKEN_BATCH = 512


@dataclass(frozen=True)
class Settings:
    token_batch: int
    chunks: list[range]
    max_length: int
    cache_dtype: torch.dtype | None
    slide: bool
    keep_first: int
    keeps_system_prompt: bool
    """Whether a chat raises `keep_first` to cover its system prompt."""
    limit: int
    """The most tokens that the sequence can have."""
    limit_name: str

    @classmethod
    def checked(
        cls,
        config: DecoderConfig,
        *,
        token_batch: int | None = None,
        chunks: int = 1,
        max_length: int | None = None,
        cache_dtype: torch.dtype | None = None,
        slide: bool = False,
        keep_first: int | None = None,
    ) -> Self:
        layers = config.num_hidden_layers
        chunks = count_of("chunks", chunks, 1, layers)
        ranges = [range(*ends) for ends in pairwise(layers * i // chunks for i in range(chunks + 1))]
        token_batch = TOKEN_BATCH if token_batch is None else count_of("token_batch", token_batch, 1)
        max_length = config.max_length if max_length is None else count_of("max_length", max_length, 1)
        limit = _token_limit(config, max_length, slide)
        first = _first_tokens(keep_first, max_length, slide)
        is_default = bool(slide) and keep_first is None
        return cls(token_batch, ranges, max_length, cache_dtype, bool(slide), first, is_default, *limit)


def attention_sinks(max_length: int) -> int:
    """Attention puts its spare weight on the first few tokens, and a model gets much worse without them."""
    return min(4, max_length // 2)


def _first_tokens(keep_first: int | None, max_length: int, slide: bool) -> int:
    if keep_first is None:
        return attention_sinks(max_length) if slide else 0
    count = count_of("keep_first", keep_first)
    if count and not slide:
        raise ValueError("keep_first needs slide=True. Without that, a session forgets nothing.")
    if count >= max_length:
        raise ValueError(f"keep_first is {count:,}, which leaves no room in a max_length of {max_length:,}.")
    return count


def _token_limit(config: DecoderConfig, max_length: int, slide: bool) -> tuple[int, str]:
    if max_length > config.max_length:
        raise ValueError(f"max_length is {max_length:,}, which is past {describe_max_length(config)}.")
    if slide and not length_limit(config):
        return MAX_LENGTH, f"{MAX_LENGTH:,}, the last position that float32 holds exactly"
    if slide or max_length == config.max_length:
        return config.max_length, describe_max_length(config)
    return max_length, f"the session's max_length of {max_length:,}"
