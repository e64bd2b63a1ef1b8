"""Guessing with a second, cheaper model."""

from collections.abc import Sequence

import numpy as np

from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.export.folder_backend import FolderBackend
from torch_lm_utils.generation.drafts.hit_rate import HitRate
from torch_lm_utils.models.weights import TABLES, Weights
from torch_lm_utils.prefixes import common_prefix_length
from torch_lm_utils.sampling.sampler import Sampler
from torch_lm_utils.sequence.engine import Engine
from torch_lm_utils.sequence.log import Inputs
from torch_lm_utils.sequence.sequence import TokenSequence
from torch_lm_utils.sequence.stepping import as_array, catch_up, next_logits

# Guesses are sorted into this many classes by the draft's own probability, and each class has its hit rate.
_CLASSES = 5
# A recurrent draft that is further behind than this first catches up, to have a snapshot to come back to.
_MOST_BEHIND = 16


class DraftModel:
    """Follows the tokens of `target` in a sequence of its own."""

    def __init__(self, engine: Engine, target: TokenSequence, sampler: Sampler) -> None:
        """Raises `UnsupportedError` if `engine` cannot draft for `target`."""
        _check_usable(engine, target)
        self.sequence, self._target, self._sampler = target.draft_sequence(engine), target, sampler
        self._shared = 0
        """The two sequences are known to agree on this many tokens."""
        self._hit_rates = [HitRate(min((i + 1) / _CLASSES, 0.95)) for i in range(_CLASSES)]
        self.hit_rate = HitRate(0.7)
        """Of all its guesses, for the choice of whether to make one."""
        self.cost = _bytes_per_token(engine.weights) / _bytes_per_token(target.weights)
        """The time of a guess, in one-token steps of the target."""

    def guess(self, guesses: Sequence[int]) -> tuple[int, HitRate]:
        """The token after the target's and `guesses`."""
        tokens, sequence = self._target.log.tokens, self.sequence
        state = sequence.cursor.state
        if state.is_recurrent and len(tokens) - self._last_snapshot(self._shared) > _MOST_BEHIND:
            self._follow(len(tokens) - 1, ())
            catch_up(sequence)
        self._follow(len(tokens), guesses)
        state.snapshots.pin(self._last_snapshot(len(tokens)))
        logits, size = as_array(next_logits([sequence]))[0], self._target.weights.vocab_size
        if len(logits) < size:
            logits = np.pad(logits, (0, size - len(logits)), constant_values=-np.inf)
        token, probability = self._sampler.likeliest(logits[:size], tokens)
        return token, self._hit_rates[min(int(probability * _CLASSES), _CLASSES - 1)]

    def _last_snapshot(self, position: int) -> int:
        cursor = self.sequence.cursor
        return cursor.state.snapshots.nearest(min(position, cursor.position))

    def _follow(self, count: int, guesses: Sequence[int]) -> None:
        """Make the draft's sequence the target's first `count` tokens and then `guesses`."""
        sequence, start = self.sequence, min(self._shared, count)
        size = sequence.weights.vocab_size
        # Any token will do in place of media, or of one that only the target has.
        ids = [
            token if 0 <= token < size else 0 for token in (*self._target.log.tokens[start:count], *guesses)
        ]
        shared = common_prefix_length(ids, sequence.log.tokens[start:])
        sequence.replace(start + shared, Inputs(ids[shared:]))
        self._shared = count


def _bytes_per_token(weights: Weights) -> float:
    """What a one-token step reads, which is what its time depends on."""
    experts = weights.config.experts
    chosen = experts.chosen / experts.count if experts else 1
    sizes = {path: linear.weight.nbytes for path, linear in weights.linears.items() if path not in TABLES}
    return sum(size * (chosen if ".experts." in path else 1) for path, size in sizes.items())


def _check_usable(engine: Engine, target: TokenSequence) -> None:
    backend = target.backend
    if backend.exact_tokens == 1:
        raise UnsupportedError(
            f"A draft model needs the native backend on the CPU. On the {backend.name} backend, checking "
            "several tokens at once changes the rounding, and so could change the text. Leave draft= out."
        )
    if isinstance(engine.backend, FolderBackend):
        raise UnsupportedError("An export cannot be a draft, as its cache does not slide. Use the original.")
    ours, theirs = target.log.binding.assets, engine.assets
    size, their_size = target.engine.weights.vocab_size, engine.weights.vocab_size
    if ours.has_tokenizer and theirs.has_tokenizer:
        # The ends of a vocabulary hold its special tokens and its padding, which may differ.
        ids = range(size // 4, size // 2, max(size // 256, 1))
        is_same = ours.tokenizer.decode(ids) == theirs.tokenizer.decode(ids)
    else:
        is_same = size == their_size
    if not is_same:
        raise UnsupportedError(
            f"The draft's vocabulary, of {their_size:,} tokens, is not this model's, of {size:,}. "
            "Use a smaller model with the same tokenizer, or a quantised copy."
        )
