"""Running estimates of how often guesses are right, and of how long steps take on this machine."""

from collections import deque
from itertools import accumulate
from operator import mul
from typing import NamedTuple

# An estimate follows about this many of its latest samples.
_MEMORY = 32
# A step that lost its core to another process says little, so one time counts as at most this far off.
_OUTLIER = 1.4
# The prior for step costs: each further token adds one part in this many to the time of a one-token step.
_DOUBLING = 10


class Estimate:
    """A running mean, which starts from a `prior` that is worth `weight` samples."""

    def __init__(self, prior: float, weight: int) -> None:
        self.value = self._prior = prior
        self._weight = weight

    def add(self, sample: float) -> None:
        self._weight = min(self._weight + 1, _MEMORY)
        self.value += (sample - self.value) / self._weight

    def add_ratio(self, ratio: float) -> None:
        """Add a sample that is `ratio` times the value. This mean is geometric, so noise does not bias it."""
        self._weight = min(self._weight + 1, _MEMORY)
        self.value *= min(max(ratio, 1 / _OUTLIER), _OUTLIER) ** (1 / self._weight)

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
    """How the time of one model's steps grows with their size, in a batch of `sequences`.

    `costs[n]` is the time of a step with `n` tokens for each sequence, over that of a step with one.
    """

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
        # How far off the estimate was, shared evenly among the growths between the two sizes.
        surprise = (ratio * self[fewer] / self[more]) ** (1 / (more - fewer))
        for growth in self._growths[fewer - 1 : more - 1]:
            growth.add_ratio(surprise)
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
