"""Choosing the next token from logits, as transformers' `generate` would."""

import hashlib
import math
import secrets
import sys
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torch_lm_utils import native
from torch_lm_utils.errors import Error
from torch_lm_utils.sampling.processors import Floats, Ids, Processor


class Sampler:
    """Picks the tokens of one sequence: processors, penalties, temperature, top-k, top-p, then min-p.

    Temperature 0 is greedy, and `top_k=0` keeps every token. A draw depends only on the seed and the token's
    position, so a token that is chosen again after an interrupt is the same.
    """

    def __init__(
        self,
        *,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        processors: Sequence[Processor] = (),
        penalties: Processor | None = None,
    ) -> None:
        self._temperature, self._cutoffs = temperature, (min(top_k, sys.maxsize), top_p, min_p)
        self._seed = secrets.randbits(64) if seed is None else seed
        self._penalties = penalties
        self._processors = [*processors, penalties] if penalties else processors
        self._buffer: Ids = np.empty(0, np.int64)
        self._buffered = 0

    def __call__(self, logits: Floats | Tensor, token_ids: Sequence[int]) -> int:
        """The token to follow `token_ids`, from float32 `logits` `[vocab]`, which it may overwrite.

        A tensor is sampled on its device, unless there are processors or penalties, which run on the host.
        """
        for process in self._processors:
            logits = process(self._as_array(token_ids), on_host(logits))
        uniform = self._uniform(len(token_ids)) if self._temperature else 0.0
        if isinstance(logits, Tensor) or not native.module:
            token = int(_sample_in_torch(torch.as_tensor(logits), self._temperature, *self._cutoffs, uniform))
        else:
            token = native.kernels().sample(logits, self._temperature, *self._cutoffs, uniform)
        return token if token >= 0 else _infinitely_likely(on_host(logits))

    def likeliest(self, logits: Floats, token_ids: Sequence[int]) -> tuple[int, float]:
        """The best guess at the choice, from a draft model's `logits`, and its probability by them.

        It needs the native module, and applies no processor. Raises `Error` for NaN logits.
        """
        if self._penalties:
            logits = self._penalties(self._as_array(token_ids), logits)
        token, probability = native.kernels().likeliest(logits, self._temperature or 1)
        if token < 0:
            raise Error("its logits are not finite")
        return token, probability

    def _uniform(self, position: int) -> float:
        digest = hashlib.blake2b(f"{self._seed} {position}".encode(), digest_size=6).digest()
        return int.from_bytes(digest) / 2**48

    def _as_array(self, token_ids: Sequence[int]) -> Ids:
        """Only the ids that are new since the last call are copied."""
        length = len(token_ids)
        known = min(self._buffered, length)
        if length > len(self._buffer):
            self._buffer = np.resize(self._buffer, 2 * length)
        self._buffer[known:length] = token_ids[known:]
        self._buffered = length
        return self._buffer[:length]


def on_host(logits: Floats | Tensor) -> Floats:
    return logits.cpu().numpy() if isinstance(logits, Tensor) else logits


def _sample_in_torch(
    logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float, uniform: float
) -> Tensor:
    """The native `sample`, on any device and without waiting for it.

    Both give -1 if the largest logit is not finite.
    """
    largest, token = logits.max(0)
    if temperature:
        dtype = torch.float32 if logits.is_mps else torch.float64  # Metal has no float64.
        scores, tokens = logits.to(dtype).sort(descending=True)
        weights = ((scores - largest) / max(temperature, torch.finfo(dtype).tiny)).exp()
        if 0 < top_k < len(scores):
            weights = weights.masked_fill(scores < scores[top_k - 1], 0)
        in_nucleus = weights.cumsum(0) - weights <= top_p * weights.sum()
        totals = weights.where(in_nucleus.logical_and(weights >= min_p), 0).cumsum(0)
        rank = (totals < uniform * totals[-1]).sum(0, keepdim=True)
        token = tokens.gather(0, rank).squeeze(0)
    return token.where(largest.isfinite(), -1)


def _infinitely_likely(logits: Floats) -> int:
    best = int(logits.argmax())  # The first NaN, if there is one.
    if logits[best] == math.inf:
        return best
    fault = "hold NaN" if math.isnan(logits[best]) else "are all -inf"
    raise Error(
        f"no token can be chosen: the logits {fault}; check the weights, adapter, hooks and processor, and "
        "on a GPU try cache_dtype=torch.float32"
    )
