"""Turning token ids into text one at a time, without splitting a character."""

import re
from codecs import utf_8_decode
from collections.abc import Sequence
from typing import Any

# Byte-level vocabularies write each unprintable byte as a character from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def byte_level_bytes(token: str) -> bytes:
    """What a byte-level vocabulary's entry stands for."""
    return bytes(map(BYTE_OF.__getitem__, token)) if BYTE_OF.keys() >= set(token) else token.encode()


class TokenBytes(dict[int, bytes]):
    """The UTF-8 bytes that each id adds in the middle of a text, worked out on first use.

    An id outside the vocabulary adds none.
    """

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._byte_level = "ByteLevel" in repr(backend.decoder)
        added = backend.get_added_tokens_decoder() if self._byte_level else {}
        self.verbatim = {i for i, token in added.items() if self._is_verbatim(i, token.content)}
        """The added tokens with accents, such as "café", whose letters the library would take for bytes."""

    def __missing__(self, token_id: int) -> bytes:
        token = self.token(token_id)
        if token is None:
            return b""
        if token_id in self.verbatim:
            data = token.encode()
        elif self._byte_level:
            data = byte_level_bytes(token)
        elif "\ufffd" in (alone := self._decode(token_id)) and (byte := _FALLBACK_BYTE.fullmatch(token)):
            data = bytes.fromhex(byte[1])
        else:
            data = self._decode(token_id, token_id)[len(alone) :].encode()
        self[token_id] = data
        return data

    def token(self, token_id: int) -> str | None:
        """The vocabulary's entry for an id, if it has one."""
        return self._backend.id_to_token(token_id) if 0 <= token_id < 2**32 else None

    def at_start(self, token_id: int) -> bytes:
        """The bytes of an id that opens a text, where a decoder may strip a leading space."""
        alone = self._decode(token_id)
        return self[token_id] if "\ufffd" in alone or token_id in self.verbatim else alone.encode()

    def _is_verbatim(self, token_id: int, token: str) -> bool:
        """Not if other text needs it as bytes: it is a byte's own token, or is what those bytes merge to."""
        if token.isascii() or len(token) == 1:
            return False
        text = self._decode(token_id)
        return text != token and self._backend.encode(text, add_special_tokens=False).ids != [token_id]

    def _decode(self, *ids: int) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))


class TextStream:
    """A streaming decoder. Its pieces are whole characters, and join to the one-shot decoding."""

    def __init__(self, token_bytes: TokenBytes, context_ids: Sequence[int]) -> None:
        self._bytes = token_bytes
        self._started = False
        self._pending = b""
        for token_id in context_ids[-3:]:  # An unfinished character has three bytes at most.
            self.step(token_id)

    def step(self, token_id: int) -> str:
        """The text that this id completes: "" while a character is unfinished, U+FFFD for bad bytes."""
        if self._started:
            data = self._pending + self._bytes[token_id]
        elif self._bytes.token(token_id) is None:
            return ""
        else:
            data = self._bytes.at_start(token_id)
            self._started = True
        text, used = utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text

    def flush(self) -> str:
        """What is left when the ids end: U+FFFD for an unfinished character, or else ""."""
        pending, self._pending = self._pending, b""
        return pending.decode(errors="replace")

    def __repr__(self) -> str:
        return f"TextStream(unfinished={self._pending!r})"
