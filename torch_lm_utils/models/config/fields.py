"""Typed access to one JSON object of a config, with errors that name the file and the field."""

import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch_lm_utils.errors import FormatError, UnsupportedError

MAX_LENGTH = 2**24
"""Rotary angles are computed from float32 positions, which are exact up to here."""
MAX_WIDTH = 2**18
"""The largest intermediate size of a feed-forward block."""
MAX_LAYERS = 2**10
MAX_EXPERTS = 2**10
MAX_HEADS = 2**10
MAX_HEAD_DIM = 2**10
MAX_TAPS = 64
"""The largest kernel size of a convolution."""
MIN_NUMBER, MAX_NUMBER = 1e-20, 1e20
"""Inside these bounds, no product of a setting with a position or a logit overflows float32."""


@dataclass(frozen=True)
class Fields:
    """`values` found at `path` (empty, or such as `text_config.`) in the file `origin`."""

    values: Mapping[str, Any]
    origin: str
    path: str = ""

    def has(self, name: str) -> bool:
        """Whether the field is there and not null."""
        return self.values.get(name) is not None

    def over(self, defaults: Mapping[str, Any]) -> "Fields":
        """These fields, with `defaults` for the absent ones. A null stays null."""
        return Fields({**defaults, **self.values}, self.origin, self.path)

    def updated(self, values: Mapping[str, Any]) -> "Fields":
        """These fields, with `values` in the place of their own."""
        return Fields({**self.values, **values}, self.origin, self.path)

    def section(self, name: str) -> "Fields":
        """A nested object, which is empty if it is absent or null."""
        value = self.values[name] if self.has(name) else {}
        if not isinstance(value, Mapping):
            raise self.invalid(name, "an object")
        return Fields(value, self.origin, f"{self.path}{name}.")

    def entries(self, name: str, count: int, unit: str) -> list[tuple["Fields", str]]:
        """A list of `count` values, one for each `unit`, as the fields and the name to read each one by."""
        value = self.values.get(name)
        if not isinstance(value, list | tuple) or len(value) != count:
            raise self.invalid(name, f"a list of {count} values, one for each {unit}")
        listed = Fields({f"{name}[{i}]": entry for i, entry in enumerate(value)}, self.origin, self.path)
        return [(listed, entry) for entry in listed.values]

    def integer(self, name: str, *, low: int = 1, high: int = MAX_LENGTH) -> int:
        value = self.values.get(name)
        if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
            raise self.invalid(name, f"a whole number from {low} to the limit of {high:,}")
        return value

    def integers(self, name: str) -> list[int]:
        """A list of whole numbers, which is empty if it is absent or null."""
        value = self.values[name] if self.has(name) else []
        if not isinstance(value, list | tuple) or any(type(item) is not int for item in value):
            raise self.invalid(name, "a list of whole numbers")
        return list(value)

    def number(self, name: str) -> float:
        """A positive, finite number."""
        value: Any = self.values.get(name)
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if not (is_number and MIN_NUMBER <= value <= MAX_NUMBER):
            raise self.invalid(name, f"a positive number, from {MIN_NUMBER} to {MAX_NUMBER}")
        return float(value)

    def optional_number(self, name: str) -> float | None:
        return self.number(name) if self.has(name) else None

    def flag(self, name: str) -> bool:
        """True or false. An absent or null field is false."""
        if self.has(name) and not isinstance(self.values[name], bool):
            raise self.invalid(name, "true or false")
        return bool(self.values.get(name))

    def choice(self, name: str, supported: Collection[str]) -> str:
        value = self.values.get(name)
        if not isinstance(value, str):
            raise self.invalid(name, f"one of {', '.join(supported)}")
        if value not in supported:
            raise self.unsupported(name, f"The supported values are {', '.join(supported)}.")
        return value

    def invalid(self, name: str, expected: str) -> FormatError:
        return FormatError(f"{self._state(name)}, but should be {expected}.")

    def unsupported(self, name: str, advice: str) -> UnsupportedError:
        return UnsupportedError(f"{self._state(name)}, which is not supported. {advice}")

    def _state(self, name: str) -> str:
        shown = reprlib.repr(self.values[name]) if self.has(name) else "missing or null"
        return f"{self.origin}: {self.path}{name} is {shown}"
