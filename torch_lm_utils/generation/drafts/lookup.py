"""Guessing that a text goes on as it did the last time that it ended like this."""

import sys
from collections.abc import Sequence

from torch_lm_utils.generation.drafts.hit_rate import HitRate

# The lengths of match that are tried, each with how often its guess is right in chats of all kinds.
_PRIORS = {1: 0.15, 2: 0.4, 3: 0.55, 4: 0.7, 6: 0.8, 10: 0.9, 16: 0.95}


class Lookup:
    """Holds the tokens as a string, a character for each, so that `str.rfind` searches them with no index."""

    def __init__(self, vocab_size: int, window: int) -> None:
        """It searches the last `window` tokens."""
        self._no_token = min(vocab_size, sys.maxunicode)
        """Stands for fed embeddings and media, which cannot be guessed."""
        self._window = window
        self._text, self._tokens_read = "", 0
        self._hit_rates = {length: HitRate(prior) for length, prior in _PRIORS.items()}

    def guess(self, tokens: Sequence[int], guesses: Sequence[int]) -> tuple[int, HitRate] | None:
        """The token to follow `tokens` and then `guesses`, by the longest and latest match.

        Only what `tokens` has gained since the last call is read.
        """
        new = tokens[max(self._tokens_read, len(tokens) - self._window) :]
        text = (self._text + self._spelt(new))[-self._window :]
        self._text, self._tokens_read = text, len(tokens)
        if guesses:
            text += self._spelt(guesses)
        # `end` is where the best match so far ends. A longer match cannot end later than a shorter one.
        end, hit_rate = len(text) - 1, None
        for length in self._hit_rates:
            start = text.rfind(text[-length:], 0, end)
            if start < 0:
                break
            end, hit_rate = start + length, self._hit_rates[length]
        if hit_rate is None or ord(text[end]) == self._no_token:
            return None
        return ord(text[end]), hit_rate

    def _spelt(self, tokens: Sequence[int]) -> str:
        no_token = self._no_token
        return "".join([chr(token if 0 <= token < no_token else no_token) for token in tokens])
