"""What changes the logits before a token is drawn.

It is all numpy, because torch's threads spin after each operation, and take cores from the decoder.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

Floats: TypeAlias = NDArray[np.float32]
Ids: TypeAlias = NDArray[np.int64]
Processor: TypeAlias = Callable[[Ids, Floats], Floats]
"""From the sequence so far and the logits after it to new logits. It may overwrite the old ones."""
LogitsProcessor: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""The same on tensors, as users write it."""


def call_with_tensors(processor: LogitsProcessor, ids: Ids, logits: Floats) -> Floats:
    result = processor(torch.from_numpy(ids), torch.from_numpy(logits))
    if not isinstance(result, Tensor) or result.shape != logits.shape:
        raise TypeError(f"logits_processor must return a tensor of shape {list(logits.shape)}.")
    return result.float().numpy(force=True).copy()


@dataclass(frozen=True)
class Penalties:
    """transformers' penalty on the last `window` tokens, and OpenAI's two on those after the prompt."""

    repetition: float
    presence: float
    frequency: float
    window: int
    prompt_length: int

    def __bool__(self) -> bool:
        return (self.repetition, self.presence, self.frequency) != (1, 0, 0)

    def __call__(self, ids: Ids, logits: Floats) -> Floats:
        if self.repetition != 1:
            seen = _in_vocabulary(ids[max(len(ids) - self.window, 0) :], logits)
            scores = logits[seen]
            with np.errstate(over="ignore"):
                logits[seen] = np.where(scores < 0, scores * self.repetition, scores / self.repetition)
        if self.presence or self.frequency:
            seen, counts = np.unique(ids[self.prompt_length :], return_counts=True)
            logits[seen] -= self.presence + self.frequency * counts
        return logits


def bias_sequences(biases: Sequence[tuple[list[int], float]], ids: Ids, logits: Floats) -> Floats:
    """Add each bias to the last token of its sequence, if `ids` end with the others."""
    for (*prefix, last), bias in biases:
        if not prefix or ids[-len(prefix) :].tolist() == prefix:
            logits[last] += bias
    return logits


def ban_until(length: float, tokens: list[int], ids: Ids, logits: Floats) -> Floats:
    """Rule out `tokens` while the sequence is shorter than `length`."""
    if len(ids) < length:
        logits[tokens] = -np.inf
    return logits


def ban_repeated_ngrams(size: int, ids: Ids, logits: Floats) -> Floats:
    if len(ids) >= size:
        ngrams = sliding_window_view(ids, size)
        repeats = (ngrams[:, :-1] == ids[len(ids) - size + 1 :]).all(axis=1)
        logits[_in_vocabulary(ngrams[repeats, -1], logits)] = -np.inf
    return logits


def _in_vocabulary(ids: Ids, logits: Floats) -> Ids:
    """Leaves out what stands for fed embeddings and media."""
    return ids[(ids >= 0) & (ids < len(logits))]
