"""The header of a GGUF file. Each count and length is checked against the file before it is acted on."""

import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from torch_lm_utils.errors import FormatError, UnsupportedError
from torch_lm_utils.storage.system.region import Region

MAGIC = b"GGUF"
OLDER_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg")

MAX_HEADER_BYTES = 100_000_000
MAX_ENTRIES = 50_000
"""Of fields, and of tensors."""
MAX_ARRAY_VALUES = 4_000_000
"""In all the arrays together. A vocabulary of 262,144 tokens has 1.3 million."""

# By the number of a value's type: its code, for both struct and numpy.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_WINDOW_BYTES = 2**16
_SLOW_STRINGS = 256
_MAX_DIMENSIONS = 4
_MAX_NAME_LENGTH = 1000
# llama.cpp's quantiser notes paths under these, in the system's encoding and cut off at 127 bytes.
_PATH_KEYS = "quantize.imatrix."


class TableEntry(NamedTuple):
    """A tensor's shape in torch's order, the number of its type, and its offset in the data."""

    shape: tuple[int, ...]
    type: int
    offset: int


class HeaderReader:
    """Reads a header from start to end, after which `position` is where it ended."""

    def __init__(self, region: Region, origin: str) -> None:
        self.origin = origin
        self.position = 0
        self._region = region
        self._array_values = 0
        self._reading = "the header"

    def read(self) -> tuple[dict[str, Any], dict[str, TableEntry]]:
        """The fields, and the table of tensors."""
        self._check_version()
        tensor_count, field_count = self._count("tensors"), self._count("fields")
        fields: dict[str, Any] = {}
        for _ in range(field_count):
            key = self._name("field", fields)
            fields[key] = self._value(key, self._number("I"))
        table: dict[str, TableEntry] = {}
        for _ in range(tensor_count):
            name = self._name("tensor", table)
            if (dimensions := self._number("I")) > _MAX_DIMENSIONS:
                raise self.damaged(f"{self._reading} has {dimensions:,} dimensions")
            shape = [self._number("Q") for _ in range(dimensions)]
            table[name] = TableEntry(tuple(reversed(shape)), self._number("I"), self._number("Q"))
        return fields, table

    def damaged(self, cause: str) -> FormatError:
        return FormatError(f"{self.origin} is a damaged GGUF file: {cause}. Get the file again.")

    def incomplete(self, what: str) -> FormatError:
        return FormatError(
            f"{self.origin} is an incomplete or damaged GGUF file: {what} runs past its "
            f"{len(self._region):,} bytes. If a download was cut short, delete the file and get it again."
        )

    def _past_limit(self, what: str, limit: int) -> FormatError:
        return FormatError(
            f"{self.origin} is damaged, or past a limit: a GGUF header may have {limit:,} {what}."
        )

    def _check_version(self) -> None:
        magic = self._take(4)
        if magic in OLDER_MAGICS:
            raise UnsupportedError(f"{self.origin} is in GGML, the format before GGUF; get a GGUF file.")
        if magic != MAGIC:
            kind = (
                "a web page; download the file itself" if magic.startswith(b"<") else f"starts with {magic!r}"
            )
            raise FormatError(f"{self.origin} is not a GGUF file, but {kind}.")
        version = self._number("I")
        if version in (2 << 24, 3 << 24):
            raise UnsupportedError(f"{self.origin} is big-endian; convert it with gguf-convert-endian.")
        if version not in (2, 3):
            raise UnsupportedError(
                f"{self.origin} is in version {version} of GGUF, and only 2 and 3 are read; convert the "
                "model again with llama.cpp."
            )

    def _check_room(self, size: int) -> None:
        if self.position + size > len(self._region):
            raise self.incomplete(self._reading)
        if self.position + size > MAX_HEADER_BYTES:
            raise self._past_limit("bytes", MAX_HEADER_BYTES)

    def _take(self, size: int) -> bytes:
        self._check_room(size)
        self.position += size
        return self._region[self.position - size : self.position].tobytes()

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(code)))[0]

    def _count(self, what: str) -> int:
        count: int = self._number("Q")
        if count > MAX_ENTRIES:
            raise self._past_limit(what, MAX_ENTRIES)
        return count

    def _string(self, errors: str = "strict") -> str:
        try:
            return self._take(self._number("Q")).decode(errors=errors)
        except UnicodeDecodeError:
            raise self.damaged(f"{self._reading} has text that is not UTF-8") from None

    def _name(self, kind: str, earlier: dict[str, Any]) -> str:
        self._reading = f"the name of {kind} {len(earlier):,}"
        name = self._string()
        if not 0 < len(name) <= _MAX_NAME_LENGTH:
            raise self.damaged(f"{self._reading} has {len(name):,} characters")
        self._reading = f"{kind} {name!r}"
        if name in earlier:
            raise self.damaged(f"it has {self._reading} twice")
        return name

    def _value(self, key: str, kind: int) -> Any:
        if kind == _ARRAY:
            return self._array(self._number("I"), self._number("Q"))
        if kind == _STRING:
            return self._string("replace" if key.startswith(_PATH_KEYS) else "strict")
        return self._number(self._code(kind))

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:  # llama.cpp refuses an array of arrays too.
            raise self.damaged(f"{self._reading} has a value of the unknown type {kind}")
        return _NUMBERS[kind]

    def _array(self, kind: int, count: int) -> list[Any]:
        dtype = np.dtype("<Q" if kind == _STRING else f"<{self._code(kind)}")
        self._check_room(count * dtype.itemsize)
        self._array_values += count
        if self._array_values > MAX_ARRAY_VALUES:
            raise self._past_limit("values in its arrays", MAX_ARRAY_VALUES)
        if kind == _STRING:
            return self._strings(count)
        values: list[Any] = np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()
        return values

    def _strings(self, count: int) -> list[str]:
        strings: list[str] = []
        while left := count - len(strings):
            window = self._region[self.position : min(self.position + _WINDOW_BYTES, MAX_HEADER_BYTES)]
            run, size = _short_strings(window, left)
            self.position += size
            strings += run or [self._string() for _ in range(min(left, _SLOW_STRINGS))]
        return strings


def _short_strings(window: Region, most: int) -> tuple[list[str], int]:
    """The strings at the start of `window` that can be read all at once, maybe none, and their size in bytes.

    A string of 1 to 255 bytes has one byte and seven zeros before it. So while strings hold no zeros of their
    own, every seventh zero shows where one starts. The run ends where the lengths do not bear that out.
    """
    starts = np.flatnonzero(window == 0)[: 7 * most + 1 : 7] - 1
    if len(starts) < 2 or starts[0] != 0:
        return [], 0
    lengths = sliding_window_view(window, 8)[starts[:-1]].view("<i8")[:, 0]
    fits = (lengths > 0) & (lengths < 256) & (lengths == np.diff(starts) - 8)
    count = len(fits) if fits.all() else int(fits.argmin())
    text = window[: starts[count]].copy()
    text[starts[:count]] = 0
    try:
        return text.tobytes().decode().split("\0" * 8)[1:], len(text)
    except UnicodeDecodeError:
        return [], 0
