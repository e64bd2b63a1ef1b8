"""What a generation's options come to: how to choose each token, and when to stop."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torch_lm_utils.arguments import count_of
from torch_lm_utils.errors import FormatError
from torch_lm_utils.runtime.sampling import Floats, Sampler, sampling_defaults
from torch_lm_utils.storage.text_file import TextFile
from torch_lm_utils.text.stop_strings import StopStrings

_MAX_NEW_TOKENS = 512


@lru_cache
def generation_defaults(file: TextFile) -> dict[str, Any]:
    """A value for `max_new_tokens` and for each sampling option."""
    fields = file.json()
    limit = fields.get("max_new_tokens") or _MAX_NEW_TOKENS
    if type(limit) is not int or limit < 0:
        raise FormatError(f"{file.origin}: max_new_tokens must be a positive integer, not {limit!r}.")
    return sampling_defaults(fields, file.origin) | {"max_new_tokens": limit}


class Rules:
    """Checked options. One that is absent or None comes from `defaults`."""

    def __init__(self, options: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        settings = {**defaults, **{name: value for name, value in options.items() if value is not None}}
        self.max_new_tokens = count_of("max_new_tokens", settings.pop("max_new_tokens"))
        self.stop = StopStrings(settings.pop("stop", None))
        self._process = settings.pop("logits_processor", None)
        if self._process is not None and not callable(self._process):
            raise TypeError("logits_processor must be a function of (ids, logits).")
        self._sample = Sampler(**settings)

    def choose(self, logits: Floats, ids: Sequence[int]) -> int:
        """The token to follow `ids`, whose logits are `[vocab]`."""
        if self._process is not None:
            result = self._process(torch.tensor(ids, device="cpu"), torch.from_numpy(logits))
            if not isinstance(result, Tensor) or result.shape != logits.shape:
                raise TypeError(f"logits_processor must return a tensor of shape {list(logits.shape)}.")
            logits = result.float().numpy(force=True)
        return self._sample(logits, ids)
