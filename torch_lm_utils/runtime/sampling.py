"""Choosing the next token from logits, as transformers' `generate` would.

This is numpy and not torch, whose threads spin after each operation and take cores from the decoder.
"""

import math
import random
import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_lm_utils.errors import Error, FormatError

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]

# A running sum is slow, so a long array is first summed or searched in blocks of this many.
_BLOCK = 512

_TRANSFORMERS_DEFAULTS = {
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}

# Fields of generation_config.json that are not implemented, each with the value that turns it off.
_IGNORED_ALWAYS: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "token_healing": False,
    "watermarking_config": None,
}
_IGNORED_IN_SAMPLING = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "typical_p": 1}


class Sampler:
    """Picks the tokens of one sequence: repetition penalty, temperature, top-k, top-p, then min-p.

    Temperature 0 is greedy, and `top_k=0` keeps every token. A seed fixes the choices; no global
    random state is read or changed.
    """

    def __init__(
        self,
        *,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
    ) -> None:
        self._temperature = _number("temperature", temperature, Real, 0, math.inf)
        self._top_k = int(_number("top_k", top_k, Integral, 0, math.inf))
        self._top_p = _number("top_p", top_p, Real, 0, 1)
        self._min_p = _number("min_p", min_p, Real, 0, 1)
        self._penalty = _number("repetition_penalty", repetition_penalty, Real, 0, math.inf)
        if self._penalty == 0:
            raise ValueError("repetition_penalty must be above 0, and is 1 for no penalty")
        if seed is not None and not isinstance(seed, Integral):
            raise TypeError(f"seed must be a whole number or None, got {seed!r}")
        self._random = random.Random(None if seed is None else int(seed)).random
        self._seen: set[int] = set()
        self._seen_ids: Ids = np.empty(0, np.intp)
        self._seen_length = 0

    def __call__(self, logits: Floats, token_ids: Sequence[int]) -> int:
        """Choose from float32 `logits` `[vocab]`, which are left as they are.

        `token_ids` is the sequence so far; only what it has gained since the last call is read.
        """
        ids, weights = self.candidates(logits, token_ids)
        choice = self._draw(weights) if len(weights) > 1 else 0
        return choice if ids is None else int(ids[choice])

    def candidates(
        self, logits: Floats, token_ids: Sequence[int]
    ) -> tuple[Sequence[int] | Ids | None, Floats]:
        """The ids that may come next (None for all of them), and their unnormalised probabilities."""
        if self._penalty != 1:
            logits = self._penalised(logits, token_ids)
        best = int(logits.argmax())  # The first NaN, if there is one.
        top = logits.item(best)
        if not top > -math.inf:
            found = "hold NaN" if math.isnan(top) else "are all -inf"
            raise Error(
                f"no token can be chosen: the logits {found}; check the weights, adapter and processor"
            )
        if self._temperature == 0 or top == math.inf:
            return (best,), _CERTAIN

        ids = _largest(logits, self._top_k) if 0 < self._top_k < len(logits) else None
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
        if len(token_ids) < self._seen_length:
            self._seen, self._seen_ids, self._seen_length = set(), self._seen_ids[:0], 0
        new = {i for i in token_ids[self._seen_length :] if 0 <= i < len(logits)} - self._seen
        self._seen_length = len(token_ids)
        if new:
            self._seen |= new
            self._seen_ids = np.concatenate((self._seen_ids, list(new)))
        scores = logits[self._seen_ids]
        logits = logits.copy()
        with np.errstate(over="ignore"):
            logits[self._seen_ids] = np.where(scores < 0, scores * self._penalty, scores / self._penalty)
        return logits

    def _draw(self, weights: Floats) -> int:
        """An index, with a probability in proportion to its weight."""
        if len(weights) > 4 * _BLOCK:
            start = _BLOCK * self._draw(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
            return start + self._draw(weights[start : start + _BLOCK])
        totals = weights.cumsum(dtype=np.float64)
        return int(totals.searchsorted(self._random() * totals.item(-1), "right"))


_CERTAIN = np.ones(1, np.float32)


def _largest(logits: Floats, count: int) -> Ids:
    """The ids of the `count` largest logits, and of any that tie with the last of them."""
    # Among the maxima of any disjoint groups, the count-th is no larger than the count-th overall.
    groups = min(max(2 * _BLOCK, 4 * count), len(logits))
    maxima = logits[: len(logits) // groups * groups].reshape(-1, groups).max(axis=0)
    maxima.partition(-count)
    ids = (logits >= maxima[-count]).nonzero()[0]
    values = logits[ids]
    largest: Ids = ids[values >= np.partition(values, -count)[-count]]
    return largest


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


def _number(name: str, value: Any, kind: type, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(f"{name} must be a {'whole ' if kind is Integral else ''}number, got {value!r}")
    number: Any = value
    if not low <= number <= min(high, 1e30):
        expected = f"a finite number from {low} up" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {expected}, got {value!r}")
    return float(number)


def sampling_defaults(generation_config: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """The `Sampler` arguments, all but the seed, that a generation_config.json stands for.

    Without `do_sample` the temperature is 0, and the other values apply once a caller raises it.
    `origin` names the file in messages.
    """
    given = {name: value for name, value in generation_config.items() if value is not None}
    arguments = {name: given.get(name, default) for name, default in _TRANSFORMERS_DEFAULTS.items()}
    sampled = given.get("do_sample", False)
    if not isinstance(sampled, bool):
        raise FormatError(f"{origin}: do_sample must be true or false, got {sampled!r}")
    if not sampled:
        arguments["temperature"] = 0.0
    try:
        Sampler(**arguments)
    except (TypeError, ValueError) as error:
        raise FormatError(f"{origin}: {error}") from None
    ignored = _IGNORED_ALWAYS | (_IGNORED_IN_SAMPLING if sampled else {})
    if names := [name for name, off in ignored.items() if given.get(name, off) != off]:
        warnings.warn(
            f"{origin} sets {', '.join(names)}, which generation here does not apply, so its text can "
            "differ from transformers'; pass logits_processor= or stop= for the same effect",
            stacklevel=2,
        )
    return arguments
