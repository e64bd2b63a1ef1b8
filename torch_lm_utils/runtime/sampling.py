"""Choosing the next token from logits, as transformers' `generate` would.

The native module does it in one call. Its twin here serves an install without one, and logits that are not
finite. That is numpy and not torch, whose threads spin after each operation and take cores from the decoder.
"""

import math
import random
import sys
from collections.abc import Callable, Sequence
from itertools import repeat, starmap

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_lm_utils import native
from torch_lm_utils.errors import Error

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]
LogitsProcessor = Callable[[Tensor, Tensor], Tensor]

# A running sum is slow, so a long array is first summed or searched in blocks of this many. A seed's text
# depends on it, so it must equal kBlock in csrc/cpu/sampling.cpp.
_BLOCK = 512
_CERTAIN = np.ones(1, np.float32)


class Sampler:
    """Picks the tokens of one sequence: processor, mask, penalties, temperature, top-k, top-p, then min-p.

    Temperature 0 is greedy, and `top_k=0` keeps every token. `options.py` checks the arguments. No global
    random state is read or changed. `mask` and the presence and frequency penalties see only the new tokens,
    which are those from position `first`.
    """

    def __init__(
        self,
        *,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        seed: int | None = None,
        logits_processor: LogitsProcessor | None = None,
        mask: Callable[[Floats, Sequence[int]], Floats] | None = None,
        first: int = 0,
    ) -> None:
        self._temperature, self._top_p, self._min_p = temperature, top_p, min_p
        self._top_k = min(top_k, sys.maxsize)
        self._penalty, self._process = repetition_penalty, logits_processor
        self._presence, self._frequency = presence_penalty, frequency_penalty
        self._mask, self._first = mask, first
        self._dice = _Dice(seed)
        self._ids = _IdArray()
        # For the repetition penalty: the distinct ids among the first `_seen_length`, as a set and an array.
        self._seen: set[int] = set()
        self._seen_ids: Ids = np.empty(0, np.intp)
        self._seen_length = 0

    def __call__(self, logits: Floats, token_ids: Sequence[int]) -> int:
        """Choose from float32 `logits` `[vocab]`, which only a processor may change.

        `token_ids` is the sequence so far; only what it has gained since the last call is read.
        """
        if self._process is not None:
            result = self._process(self._ids.of(token_ids), torch.from_numpy(logits))
            if not isinstance(result, Tensor) or result.shape != logits.shape:
                raise TypeError(f"logits_processor must return a tensor of shape {list(logits.shape)}.")
            logits = result.float().contiguous().numpy(force=True)
        if self._mask is not None:
            logits = self._mask(logits, token_ids[self._first :])
        rolls = self._dice.rolls(len(token_ids)) if self._temperature else (0.0, 0.0)
        token, used = -1, 0  # The native module also gives -1, if the best logit is not finite.
        if native.module:
            settings = self._temperature, self._top_k, self._top_p, self._min_p
            token, used = native.kernels().sample(self._penalised(logits, token_ids), *settings, *rolls)
        if token < 0:
            ids, weights = self.candidates(logits, token_ids)
            index, used = _draw(weights, rolls)
            token = index if ids is None else int(ids[index])
        self._dice.next += used  # Only the rolls that it took, as a seed's text depends on that.
        return token

    def likeliest(self, logits: Floats, token_ids: Sequence[int]) -> tuple[int, float]:
        """The best guess at the choice, from a draft's `logits`, and its probability by them.

        It needs the native module, and applies no processor or mask. Raises `Error` for NaN logits.
        """
        token, probability = native.kernels().likeliest(
            self._penalised(logits, token_ids), self._temperature or 1
        )
        if token < 0:
            raise Error("its logits are not finite")
        return token, probability

    def candidates(
        self, logits: Floats, token_ids: Sequence[int]
    ) -> tuple[Sequence[int] | Ids | None, Floats]:
        """The ids that may come next (None for all of them), and their unnormalised probabilities."""
        logits = self._penalised(logits, token_ids)
        best = int(logits.argmax())  # The first NaN, if there is one.
        top = logits.item(best)
        if not top > -math.inf:
            found = "hold NaN" if math.isnan(top) else "are all -inf"
            raise Error(
                f"no token can be chosen: the logits {found}; check the weights, adapter, hooks and "
                "processor, and on a GPU try cache_dtype=torch.float32"
            )
        if self._temperature == 0 or top == math.inf:
            return (best,), _CERTAIN

        ids = largest(logits, self._top_k) if 0 < self._top_k < len(logits) else None
        with np.errstate(over="ignore", under="ignore"):
            weights = (logits if ids is None else logits[ids]) - top
            if self._temperature != 1:
                weights *= min(max(1 / self._temperature, 1e-30), 1e30)
            np.exp(weights, out=weights)
        if self._top_p < 1:
            kept = _nucleus(weights, self._top_p)
            ids, weights = kept if ids is None else ids[kept], weights[kept]
        if self._min_p > 0:
            kept = (weights >= self._min_p).nonzero()[0]  # The best token's weight is 1.
            ids, weights = kept if ids is None else ids[kept], weights[kept]
        return ids, weights

    def _penalised(self, logits: Floats, token_ids: Sequence[int]) -> Floats:
        if self._penalty != 1:
            logits = self._with_repetition_penalty(logits, token_ids)
        if self._presence or self._frequency:
            ids, counts = np.unique(np.array(token_ids[self._first :], np.intp), return_counts=True)
            logits = logits.copy()
            logits[ids] -= self._presence + self._frequency * counts
        return logits

    def _with_repetition_penalty(self, logits: Floats, token_ids: Sequence[int]) -> Floats:
        if len(token_ids) < self._seen_length:
            self._seen, self._seen_ids, self._seen_length = set(), self._seen_ids[:0], 0
        new = {i for i in token_ids[self._seen_length :] if 0 <= i < len(logits)} - self._seen
        seen_ids = np.append(self._seen_ids, list(new)) if new else self._seen_ids
        # No call comes between these stores, so an interrupt finds all of them done or none.
        self._seen_ids, self._seen_length = seen_ids, len(token_ids)
        self._seen |= new
        scores = logits[self._seen_ids]
        logits = logits.copy()
        with np.errstate(over="ignore"):
            logits[self._seen_ids] = np.where(scores < 0, scores * self._penalty, scores / self._penalty)
        return logits


class _Dice:
    """A seed's random numbers. A token that is chosen again, after an interrupt, gets the same ones again."""

    def __init__(self, seed: int | None) -> None:
        # Python's generator drops an integer's sign, but not a string's.
        self._random = random.Random(str(seed) if seed and seed < 0 else seed).random
        self._numbers: list[float] = []
        self._first_number: dict[int, int] = {}
        self.next = 0
        """The first number that no token has used."""

    def rolls(self, position: int) -> Sequence[float]:
        """Two numbers from 0 to 1 for the token at `position`, which is the next or was chosen before."""
        self.next = first = self._first_number.setdefault(position, self.next)
        if first + 2 > len(self._numbers):
            self._numbers += starmap(self._random, repeat((), 64))  # One step, which no interrupt can split.
        return self._numbers[first : first + 2]


class _IdArray:
    """A sequence's ids as a tensor, at a cost for each token that does not grow with their number."""

    def __init__(self) -> None:
        self._buffer = np.empty(0, np.int64)
        self._length = 0

    def of(self, token_ids: Sequence[int]) -> Tensor:
        known, length = min(self._length, len(token_ids)), len(token_ids)
        if length > len(self._buffer):
            self._buffer = np.resize(self._buffer, 2 * length)
        self._buffer[known:length] = token_ids[known:]
        self._length = length
        return torch.from_numpy(self._buffer[:length])


def _draw(weights: Floats, rolls: Sequence[float]) -> tuple[int, int]:
    """An index, with a probability in proportion to its weight, and how many of the two `rolls` that took."""
    if len(weights) <= 4 * _BLOCK:
        return _pick(weights, rolls[0]), int(len(weights) > 1)
    start = _BLOCK * _pick(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), rolls[0])
    return start + _pick(weights[start : start + _BLOCK], rolls[1]), 2


def _pick(weights: Floats, roll: float) -> int:
    totals = weights.cumsum(dtype=np.float64)
    return int(totals.searchsorted(roll * totals.item(-1), "right"))


def largest(logits: Floats, count: int) -> Ids:
    """The ids of the `count` largest logits, and of any that tie with the last of them."""
    # Among the maxima of any disjoint groups, the count-th is no larger than the count-th overall.
    groups = min(max(2 * _BLOCK, 4 * count), len(logits))
    maxima = logits[: len(logits) // groups * groups].reshape(-1, groups).max(axis=0)
    maxima.partition(-count)
    ids = (logits >= maxima[-count]).nonzero()[0]
    values = logits[ids]
    found: Ids = ids[values >= np.partition(values, -count)[-count]]
    return found


def _nucleus(weights: Floats, share: float) -> Ids:
    """The indices of the fewest largest weights that make up `share` of the total; at least one."""
    needed = share * float(weights.sum())
    for floor in (1e-2, 1e-3, 1e-4, 1e-6, 0):  # Sort no more than could be needed.
        indices = (weights > floor).nonzero()[0]
        values = weights[indices]
        if values.sum() >= needed:
            break
    order = values.argsort()[::-1]
    count = values[order].cumsum(dtype=np.float64).searchsorted(needed) + 1
    return indices[order[:count]]
