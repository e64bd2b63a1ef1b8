"""Running estimates of how often guesses are right, and of how long steps take on this machine."""

from collections import deque
from itertools import accumulate
from operator import mul
from typing import NamedTuple

# An estimate follows about this many of its latest samples.
_MEMORY = 32
# A step that lost its core to another process says little, so one time counts as at most this far off.
_OUTLIER = 1.4
# Until it is measured, it takes this many more tokens to double the time of a step of one.
_DOUBLING = 10


class Estimate:
    """A running mean, which starts from a `prior` that is worth `weight` samples."""

    def __init__(self, prior: float, weight: int) -> None:
        self.value = self._prior = prior
        self._weight = weight

    def add(self, sample: float) -> None:
        self._weight = min(self._weight + 1, _MEMORY)
        self.value += (sample - self.value) / self._weight

    def scale(self, error: float) -> None:
        """Add a sample of `error` times the value to a geometric mean, which noise does not bias."""
        self._weight = min(self._weight + 1, _MEMORY)
        self.value *= min(max(error, 1 / _OUTLIER), _OUTLIER) ** (1 / self._weight)

    def fade(self, share: float) -> None:
        """Go back a little towards the prior, so that what has stopped paying is tried again now and then."""
        self.value += (self._prior - self.value) * share


class Median(Estimate):
    """The running median of times, which soon leaves a prior that is far off, and ignores outliers."""

    def __init__(self, prior: float, weight: int) -> None:
        super().__init__(prior, weight)
        self._samples = deque([prior] * weight, _MEMORY)

    def add(self, sample: float) -> None:
        self._samples.append(sample)
        self.value = sorted(self._samples)[len(self._samples) // 2]


class StepCosts:
    """`costs[n]` is one model's time for a step of `n` tokens for each of `sequences`. `costs[1]` is 1."""

    def __init__(self, sequences: int, exact_tokens: int) -> None:
        self.most_tokens = exact_tokens // sequences
        self._growths = [
            Estimate(1 + 1 / (n + _DOUBLING / sequences), 2) for n in range(self.most_tokens - 1)
        ]
        """The time of two tokens over that of one, of three over two, and so on."""
        self._multiply()

    def __getitem__(self, tokens: int) -> float:
        return self._costs[tokens - 1]

    def add(self, fewer: int, more: int, ratio: float) -> None:
        """Learn that a step of `more` tokens took `ratio` times as long as one of `fewer`."""
        error = (ratio * self[fewer] / self[more]) ** (1 / (more - fewer))
        for growth in self._growths[fewer - 1 : more - 1]:
            growth.scale(error)
        self._multiply()

    def fade(self, share: float) -> None:
        for growth in self._growths:
            growth.fade(share)
        self._multiply()

    def _multiply(self) -> None:
        self._costs = list(accumulate([growth.value for growth in self._growths], mul, initial=1.0))


class Step(NamedTuple):
    """A step that was timed, with `tokens` for each sequence."""

    tokens: int
    seconds: float
    costs: StepCosts

    @property
    def one_token_seconds(self) -> float:
        return self.seconds / self.costs[self.tokens]

    def compare(self, before: "Step | None") -> None:
        """Learn from this step and the one before it, which share a context and a machine's load."""
        if before and before.costs is self.costs and before.tokens != self.tokens:
            shorter, longer = (before, self) if before.tokens < self.tokens else (self, before)
            self.costs.add(shorter.tokens, longer.tokens, longer.seconds / shorter.seconds)
