"""Reading a JSON object so that no field of it is ignored by mistake."""

from typing import Any

from torch_lm_utils.server.errors import ApiError

Json = dict[str, Any]

_KIND_NAMES = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "an array",
    dict: "an object",
}


class Body:
    """A request's body, or an object at `path` inside it. A field that is null counts as absent."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise ApiError(400, f"{path or 'The body'} must be a JSON object.", param=path or None)
        self._left = {name: item for name, item in value.items() if item is not None}
        self._prefix = path and f"{path}."

    def take(self, name: str, *kinds: type, default: Any = None) -> Any:
        """A field of one of these types, or `default`."""
        if name not in self._left:
            return default
        value = self._left.pop(name)
        if type(value) not in kinds and not (type(value) is int and float in kinds):
            raise self.error(name, f"must be {' or '.join(_KIND_NAMES[kind] for kind in kinds)}")
        return value

    def need(self, name: str, *kinds: type) -> Any:
        if name not in self._left:
            raise self.error(name, "is required")
        return self.take(name, *kinds)

    def count(self, name: str, low: int, high: int | None = None) -> int | None:
        value: int | None = self.take(name, int)
        if value is not None and (value < low or (high is not None and value > high)):
            raise self.error(name, f"must be at least {low}" if value < low else f"must be at most {high}")
        return value

    def one_of(self, name: str, *words: str) -> str:
        if (word := self.need(name, str)) not in words:
            raise self.error(name, f"must be {' or '.join(map(repr, words))} here, not {word!r:.60}")
        return str(word)

    def inner(self, name: str) -> "Body":
        return Body(self.need(name, dict), self._prefix + name)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def finish(self, *ignored: str, **neutral: Any) -> None:
        """Refuse any field that is left, unless it is `ignored` or has the value that does nothing."""
        for name, value in self._left.items():
            if name not in ignored and value != neutral.get(name):
                raise self.error(name[:60], "is not supported", code="unsupported_parameter")

    def error(self, name: str, complaint: str, code: str | None = None) -> ApiError:
        return ApiError(400, f"{self._prefix}{name} {complaint}.", param=self._prefix + name, code=code)
