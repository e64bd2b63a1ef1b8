"""Guessing with a second, cheaper model."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.export.folder_backend import FolderBackend
from torch_lm_utils.runtime.base_model import BaseModel
from torch_lm_utils.runtime.drafts.estimates import Estimate, Median, Step
from torch_lm_utils.runtime.log import Inputs, TokenLog
from torch_lm_utils.runtime.sampling import Sampler
from torch_lm_utils.runtime.stepping import as_array, next_logits, settle

# Guesses are sorted into this many classes by the draft's own probability, and each class has its chance.
_CLASSES = 5
# If the draft is further behind than this, it catches up in a step that is not timed.
_MOST_BEHIND = 16


class DraftModel:
    """Follows the tokens of `target` in a log of its own, which the target keeps for its next generation."""

    def __init__(self, base: BaseModel, target: TokenLog, sampler: Sampler) -> None:
        """Raises `UnsupportedError` if `base` cannot draft for `target`."""
        _check_usable(base, target)
        if target.draft is None or target.draft.base is not base:
            length = min(target.max_length, base.weights.config.max_length)
            target.draft = TokenLog(
                base,
                None,
                token_batch=target.token_batch,
                chunks=1,
                max_length=length,
                cache_dtype=target.state.dtype,
                slide=True,
                keep_first=min(target.state.keep_first, length // 2),
            )
            target.draft.warns_of_sliding = False
        self._log, self._target, self._sampler = target.draft, target, sampler
        self._shared = 0
        """The two logs are known to agree on this many tokens."""
        self._chances = [Estimate(min((i + 1) / _CLASSES, 0.95), 6) for i in range(_CLASSES)]
        self.chance = Estimate(0.7, 6)
        """That a guess will be right, before it is made."""
        self.cost = Median(0.25, 3)
        """The time of a guess, in one-token steps of the target."""

    def guess(self, guesses: Sequence[int], last_step: Step | None) -> tuple[int, Estimate]:
        """The token after the target's and `guesses`, and its chance. `last_step` is the target's."""
        tokens, log = self._target.tokens, self._log
        if len(tokens) - self._last_snapshot(self._shared) > _MOST_BEHIND:
            self._follow(len(tokens) - 1, ())
            settle(log)
        started = perf_counter()
        self._follow(len(tokens), guesses)
        # Recurrent layers must be able to come back to where the guesses began.
        log.state.snapshots.pinned = self._last_snapshot(len(tokens))
        logits, size = as_array(next_logits((log,)))[0], self._target.binding.weights.vocab_size
        if len(logits) < size:
            logits = np.pad(logits, (0, size - len(logits)), constant_values=-np.inf)
        token, probability = self._sampler.likeliest(logits[:size], tokens)
        if last_step:
            self.cost.add((perf_counter() - started) / last_step.one_token_seconds)
        return token, self._chances[min(int(probability * _CLASSES), _CLASSES - 1)]

    def _last_snapshot(self, position: int) -> int:
        """The last position up to this one from which the draft can go on."""
        state, position = self._log.state, min(position, self._log.computed)
        return state.snapshots.nearest(position) if state.is_recurrent else position

    def _follow(self, count: int, guesses: Sequence[int]) -> None:
        """Make the draft's log the target's first `count` tokens and then `guesses`."""
        log, start, size = self._log, min(self._shared, count), self._log.binding.weights.vocab_size
        # Any token will do in place of media, or of one that only the target has.
        ids = [token if 0 <= token < size else 0 for token in (*self._target.tokens[start:count], *guesses)]
        same, most = 0, min(len(ids), len(log.tokens) - start)
        while same < most and ids[same] == log.tokens[start + same]:
            same += 1
        log.check_room(start, len(ids))
        log.replace(start + same, Inputs(ids[same:]))
        self._shared = count


def _check_usable(base: BaseModel, target: TokenLog) -> None:
    backend = target.base.backend
    if backend.exact_tokens == 1:
        raise UnsupportedError(
            f"A draft model needs the native backend on the CPU. On the {backend.name} backend, checking "
            "several tokens at once changes the rounding, and so could change the text. Leave draft= out."
        )
    if isinstance(base.backend, FolderBackend):
        raise UnsupportedError("An export cannot be a draft, as its cache does not slide. Use the original.")
    ours, theirs = target.binding.assets, base.assets
    size, their_size = target.base.weights.vocab_size, base.weights.vocab_size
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
