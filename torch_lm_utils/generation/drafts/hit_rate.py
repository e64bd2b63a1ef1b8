"""How often one kind of guess is right."""

# The prior is worth this many guesses, and the mean follows about this many of the latest.
_PRIOR_WEIGHT, _MEMORY = 6, 32


class HitRate:
    """A running mean, which starts from a `prior`."""

    def __init__(self, prior: float) -> None:
        self.value = self._prior = prior
        self._weight = _PRIOR_WEIGHT

    def add(self, is_hit: bool) -> None:
        self._weight = min(self._weight + 1, _MEMORY)
        self.value += (is_hit - self.value) / self._weight

    def fade(self, share: float) -> None:
        """Go back a little towards the prior, so that what has stopped paying is tried again now and then."""
        self.value += (self._prior - self.value) * share
