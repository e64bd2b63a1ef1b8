"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Iterable


class StopStrings:
    """The strings that end a generation: one, several, or None.

    The caller holds text back while `could_start` is true, so that a stop string is always whole in
    the pending text by the time `find` can see it.
    """

    def __init__(self, stop: str | Iterable[str] | None) -> None:
        if stop is not None and not isinstance(stop, Iterable):
            raise TypeError(f"stop must be a string or a list of strings, got {stop!r}")
        self._strings = (stop,) if isinstance(stop, str) else tuple(stop or ())
        for string in self._strings:
            if not isinstance(string, str):
                raise TypeError(f"stop must be a string or a list of strings, got {string!r} in it")
            if not string:
                raise ValueError("a stop string must not be empty: it would match before any text")

    def __bool__(self) -> bool:
        return bool(self._strings)

    def find(self, pending: str) -> int | None:
        """The index at which the earliest stop string in `pending` begins, or None."""
        return min((pending.find(string) for string in self._strings if string in pending), default=None)

    def could_start(self, pending: str) -> bool:
        """Whether `pending` ends with the first part of a stop string."""
        return before_partial(pending, self._strings) != pending


def before_partial(text: str, strings: Iterable[str]) -> str:
    """`text` without an end that may become one of the `strings`."""
    end = len(text)
    for string in strings:
        start = text.find(string[0], max(0, len(text) - len(string) + 1))
        while start >= 0 and not string.startswith(text[start:]):
            start = text.find(string[0], start + 1)
        if start >= 0:
            end = min(end, start)
    return text[:end]
