"""Choosing names by regular expressions."""

import re
from collections.abc import Iterable
from typing import TypeAlias

Patterns: TypeAlias = str | re.Pattern[str] | Iterable[str | re.Pattern[str]] | None


def compile_patterns(patterns: Patterns) -> list[re.Pattern[str]]:
    """One pattern, several or None, as a list."""
    listed = [patterns] if isinstance(patterns, str | re.Pattern) else patterns or ()
    try:
        return [re.compile(pattern) for pattern in listed]
    except re.error as error:
        raise ValueError(f"{error.pattern!r} is not a valid regular expression: {error}") from None
    except TypeError:
        raise TypeError(f"include and exclude take regular expressions, not {patterns!r}.") from None


def select(names: Iterable[str], include: Patterns, exclude: Patterns) -> list[str]:
    """The names in which `re.search` finds some `include` pattern (if given) and no `exclude` pattern."""
    wanted, unwanted = compile_patterns("" if include is None else include), compile_patterns(exclude)
    return [
        name
        for name in names
        if any(pattern.search(name) for pattern in wanted)
        and not any(pattern.search(name) for pattern in unwanted)
    ]
