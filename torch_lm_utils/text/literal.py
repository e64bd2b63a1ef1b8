"""Keeping the spellings of special tokens inside messages as plain text.

A template joins its own special tokens and the messages into one string. So before it runs, each spelling in
the messages is broken by a mark. Afterwards, the spellings that are still whole are the template's.
"""

import re
import secrets
from collections.abc import Mapping
from typing import Any


class LiteralEncoder:
    """A copy of the tokenizer `backend` in which special tokens have random names that no text contains."""

    def __init__(self, backend: Any) -> None:
        from tokenizers import AddedToken, Tokenizer

        added = backend.get_added_tokens_decoder()
        # These are digits, which no filter of a template escapes or changes.
        self._mark, secret = (str(10**24 + secrets.randbelow(10**24)) for _ in range(2))
        self._aliases = {token.content: f"<{secret}:{i}>" for i, token in added.items() if token.special}
        self._starts = {text[:end] for text in self._aliases for end in range(1, len(text))}
        self._longest = max(map(len, self._aliases), default=0)
        self._special = re.compile("|".join(map(re.escape, sorted(self._aliases, key=len)[::-1])) or "(?!)")

        self._twin = Tokenizer(backend.model)
        for step in ("normalizer", "pre_tokenizer"):
            if getattr(backend, step):
                setattr(self._twin, step, getattr(backend, step))
        names = {i: self._aliases.get(token.content, token.content) for i, token in added.items()}
        self._twin.add_tokens(
            [AddedToken(**token.__getstate__() | {"content": names[i]}) for i, token in added.items()]
        )
        self._ids = {self._twin.token_to_id(name): i for i, name in names.items()}

    def marked(self, value: Any) -> Any:
        """A copy of a string, or of lists and dicts, with each spelling broken."""
        if isinstance(value, Mapping):
            return {self.marked(key): self.marked(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.marked, value))
        if not isinstance(value, str):
            return value
        value = self._special.sub(lambda found: self._broken(found[0]), value)
        # A template may join a spelling's first part to the start of the next string.
        end = len(value.rstrip())
        for start in range(max(end - self._longest, 0), end):
            if value[start:end] in self._starts:
                return value[:start] + self._broken(value[start:])
        return value

    def unmarked(self, text: str) -> str:
        return text.replace(self._mark, "")

    def encode(self, text: str) -> list[int]:
        """The ids of a template's output for `marked` messages."""
        text = self.unmarked(self._special.sub(lambda found: self._aliases[found[0]], text))
        text.encode()  # Names a lone surrogate, as `Tokenizer.encode` does.
        return [self._ids.get(i, i) for i in self._twin.encode(text, add_special_tokens=False).ids]

    def _broken(self, text: str) -> str:
        return text[0] + self._mark + text[1:]
