"""Values as models write them: in JSON, in Python, in Gemma 4's notation, or in a mixture of those."""

import json
import re
from collections.abc import Iterator
from typing import Any

_WORDS = {"True": True, "False": False, "None": None}
_GEMMA_QUOTE = re.escape('<|"|>')
_QUOTE = "\"\"\"|'''|\"|'"
# Those that json.dumps and repr write. Any other backslash stands for itself, as in \alpha, \1 or \users.
_ESCAPE = re.compile(r"""\\(?:[\\/'"bfnrt\n]|x[\da-fA-F]{2}|u[\da-fA-F]{4}|U00[\da-fA-F]{6})""")
NO_APOSTROPHE = r"(?!\w)"
"""What follows a closing quote, and not the one in 'it's'."""


class Scanner:
    """Reads a text from left to right, past any white space. It raises ValueError at what it cannot read."""

    def __init__(self, text: str, *, has_bare_strings: bool = False) -> None:
        self._text, self._position, self._has_bare_strings = text, 0, has_bare_strings

    def take(self, pattern: str) -> str | None:
        """The match of this pattern, if that comes next."""
        return self._match(rf"\s*+({pattern})")

    def need(self, pattern: str) -> str:
        return self._required(self.take(pattern))

    def items(self, closer: str) -> Iterator[None]:
        """Yields before each item of a list that ends with `closer`, for the caller to read it."""
        while self.take(closer) is None:
            yield
            self.need(f",|(?={closer})")

    def value(self, following: str = NO_APOSTROPHE) -> Any:
        """A string ends only at a quote that the pattern `following` comes after."""
        if self.take(_GEMMA_QUOTE):
            return self._required(self._match(f"(.*?){_GEMMA_QUOTE}"))
        is_raw = self.take(f"r(?={_QUOTE})")
        if quote := self.take(_QUOTE):
            text = self._required(self._match(rf"((?:\\.|[^\\])*?){quote}(?={following})"))
            return text if is_raw else _ESCAPE.sub(_unescaped, text)
        if self.take(r"\["):
            return [self.value() for _ in self.items(r"\]")]
        if self.take(r"\("):
            return [self.value() for _ in self.items(r"\)")]
        if self.take(r"\{"):
            return {self._key(): self.value() for _ in self.items(r"\}")}
        word = self.need(r"""[^,:'"<(){}\[\]]+""").rstrip()
        try:
            return _constant(word)
        except ValueError:
            if self._has_bare_strings:
                return word
            raise

    def _key(self) -> str:
        is_quoted = self.take(f"(?={_GEMMA_QUOTE}|{_QUOTE})") is not None
        key: str = self.value() if is_quoted else self.need(r"[^:,{}]+").rstrip()
        self.need(":")
        return key

    def _match(self, pattern: str) -> str | None:
        match = re.compile(pattern, re.DOTALL).match(self._text, self._position)
        if not match:
            return None
        self._position = match.end()
        return match[1]

    def _required(self, text: str | None) -> str:
        if text is None:
            raise ValueError(f"Unexpected text at position {self._position}.")
        return text


def _constant(word: str) -> Any:
    if word in _WORDS:
        return _WORDS[word]
    return float(word) if "." in word else json.loads(word)


def _unescaped(escape: re.Match[str]) -> str:
    return "/" if escape[0] == "\\/" else escape[0].encode().decode("unicode_escape")


def read_value(text: str, *, has_bare_strings: bool = False) -> Any:
    scanner = Scanner(text, has_bare_strings=has_bare_strings)
    value = scanner.value()
    scanner.need(r"\Z")
    return value
