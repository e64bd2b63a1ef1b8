"""How a session cuts up its work, and how long it may grow."""

from itertools import pairwise
from typing import NamedTuple

import torch

from torch_lm_utils.arguments import count_of
from torch_lm_utils.decoder.cache import KVCache
from torch_lm_utils.decoder.engine import Engine
from torch_lm_utils.models.fields import MAX_LENGTH
from torch_lm_utils.models.rope import describe_max_length, length_limit
from torch_lm_utils.runtime.context import Context

_TOKEN_BATCH = 512


class Settings(NamedTuple):
    """The arguments of `Model.session`, as they were given."""

    token_batch: int | None
    chunks: int
    max_length: int | None
    cache_dtype: torch.dtype | None
    slide: bool

    def new_context(self, engine: Engine) -> Context:
        """An empty context, if the settings suit the model. No cache is allocated yet."""
        config, layers = engine.config, engine.config.num_hidden_layers
        chunks = count_of("chunks", self.chunks, 1, layers)
        batch = _TOKEN_BATCH if self.token_batch is None else count_of("token_batch", self.token_batch, 1)
        length = config.max_length if self.max_length is None else count_of("max_length", self.max_length, 1)
        if length > config.max_length:
            raise ValueError(f"max_length is {length:,}, which is past {describe_max_length(config)}.")
        if self.slide and not length_limit(config):
            limit, why = MAX_LENGTH, f"{MAX_LENGTH:,}, the last position that float32 holds exactly"
        elif self.slide or length == config.max_length:
            limit, why = config.max_length, describe_max_length(config)
        else:
            limit, why = length, f"the session's max_length of {length:,}"
        ranges = [range(*pair) for pair in pairwise(layers * i // chunks for i in range(chunks + 1))]
        caches = [KVCache(config, own, length - 1, self.cache_dtype, engine.weights.device) for own in ranges]
        return Context(engine, caches, batch, limit, why)
