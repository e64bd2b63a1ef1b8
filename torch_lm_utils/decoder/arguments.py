"""Checks on the counts that callers pass."""

import operator
from typing import SupportsIndex


def count_of(name: str, value: SupportsIndex, minimum: int = 0) -> int:
    """`value` as an int of at least `minimum`. numpy's and torch's integers pass; floats do not."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}.") from None
    if count < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {count}.")
    return count


def real_rows(rows: int, left_pad: int, right_pad: int) -> range:
    """Which of `rows` rows are not padding."""
    left, right = count_of("left_pad", left_pad), count_of("right_pad", right_pad)
    if left + right > rows:
        raise ValueError(f"left_pad ({left}) and right_pad ({right}) add up to more than the {rows} rows.")
    return range(left, rows - right)
