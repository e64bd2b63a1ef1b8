"""The keys of a GGUF file that concern text, each checked as it is read."""

import math
from typing import Any, TypeVar

from torch_lm_utils.errors import FormatError, UnsupportedError
from torch_lm_utils.storage.formats.gguf_file import GgufFile

T = TypeVar("T")

_KINDS = {str: "text", bool: "true or false", int: "an integer", float: "a finite number", list: "an array"}
# Some writers say in this way that there is no such token.
_NO_TOKEN = (-1, 2**32 - 1)


class Keys:
    """The keys that start with `prefix`. A value of the wrong type, length or range is a `FormatError`."""

    def __init__(self, file: GgufFile, prefix: str) -> None:
        self.origin, self._prefix = file.origin, prefix
        self.values = {k.removeprefix(prefix): v for k, v in file.fields.items() if k.startswith(prefix)}

    def get(self, name: str, kind: type[T], default: Any = None) -> T:
        """The value of a key, which only has to be there if it has no default."""
        value: Any = self.values.get(name, default)
        if value is None:
            raise self.fault(name, "is missing")
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            raise self.fault(name, f"must be {_KINDS[kind]}, not {value!r:.60}")
        return value

    def array(self, name: str, kind: type[T], length: int | None = None) -> list[T]:
        values = self.get(name, list)
        allowed = {int, float} if kind is float else {kind}
        if not set(map(type, values)) <= allowed or (kind is float and not all(map(math.isfinite, values))):
            raise self.fault(name, f"must have {_KINDS[kind]} for each value")
        if length not in (None, len(values)):
            raise self.fault(name, f"has {len(values):,} values for {length:,} tokens")
        return values

    def token_id(self, name: str, count: int) -> int | None:
        """The id that a key gives in a vocabulary of `count` tokens, if it gives one."""
        if (value := self.get(name, int, -1)) in _NO_TOKEN:
            return None
        if not 0 <= value < count:
            raise self.fault(name, f"is {value:,}, outside the vocabulary of {count:,} tokens")
        return value

    def fault(self, name: str, cause: str) -> FormatError:
        key = self._prefix + name
        return FormatError(f"{self.origin}: {key!r:.80} {cause}. Download or convert the file again.")

    def unsupported(self, cause: str) -> UnsupportedError:
        return UnsupportedError(f"{self.origin} {cause}. Load the model's safetensors folder instead.")
