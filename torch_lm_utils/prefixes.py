"""What two sequences share."""

from collections.abc import Sequence
from itertools import compress, count
from operator import ne


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    differences = compress(count(), map(ne, first, second))
    return next(differences, min(len(first), len(second)))
