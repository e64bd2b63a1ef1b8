"""Estimating the size of a template operation's result from its arguments, before it runs.

Most operations give a result about as large as their input. Those here can make gigabytes in one step.
"""

import re
from collections.abc import Sequence
from typing import Any

# The part of a `%` or `{}` field that holds its width and precision.
_FORMAT_SPEC = re.compile(r"%(?:\(\w*\))?[-+ #*.\d]*|\{[^{}:\"']*:[^{}]*\{?")


def growth(operation: str, subject: Any, arguments: Sequence[Any]) -> int:
    """About how many characters or items a filter, a method or an operator would add to its `subject`."""
    match operation:
        case "center" | "ljust" | "rjust" | "zfill" | "batch" | "slice" | "round" | "to_bytes":
            return _largest(arguments)
        case "*" if isinstance(subject, str | bytes | list | tuple):
            return len(str(subject)) * _largest(arguments)
        case "indent":
            return (str(subject).count("\n") + 1) * _largest(arguments)
        case "expandtabs":
            return str(subject).count("\t") * _largest(arguments)
        case "translate":
            return len(subject) * _largest(arguments)
        case "tojson" if arguments:
            return (str(subject).count(",") + 1) * _largest(arguments)
        case "replace" if arguments:
            return str(subject).count(str(arguments[0])) * _largest(arguments)
        case "join" if arguments:  # The filter is given the separator, and the method the items.
            return _length(subject) * _length(arguments[0])
        case "wordwrap":  # It may break after every character, and is slow enough to count for more.
            return _length(subject) * max([128, *map(_length, arguments)])
        case "%" | "format" | "format_map" if isinstance(subject, str):
            specs = _FORMAT_SPEC.findall(subject)
            given_widths = sum("*" in spec or spec.endswith("{") for spec in specs) * _largest(arguments)
            return given_widths + sum(map(int, re.findall(r"\d+", " ".join(specs))))
    return 0


def _largest(arguments: Sequence[Any]) -> int:
    """The largest number or length among the arguments, or inside one that is a tuple or a dict."""
    sizes = [0]
    for argument in arguments:
        if isinstance(argument, tuple | dict):
            sizes.append(_largest([*argument.values()] if isinstance(argument, dict) else argument))
        else:
            sizes.append(abs(argument) if isinstance(argument, int) else _length(argument))
    return max(sizes)


def _length(value: Any) -> int:
    return len(value) if hasattr(value, "__len__") else 0
