"""What a tool's JSON schema says of its arguments. A part of it that is malformed says nothing."""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any
from urllib.parse import unquote

from torch_lm_utils.text.replies.literals import read_value

# The values that are not taken for text, even where text is allowed too.
_PLAINLY_NO_TEXT = {type(None): "null", list: "array", dict: "object"}


def argument_names(parameters: Any) -> list[str]:
    return [
        name for option in _options(parameters, parameters) for name in _field(option, "properties") or ()
    ]


def typed_argument(text: str, name: str, parameters: Any) -> Any:
    """The value of an argument that has no quotes. Only the schema says whether 2024 is a number."""
    try:
        value = read_value(text)
    except ValueError:
        return text
    schemas = [
        _field(_field(owner, "properties"), name) or owner.get("additionalProperties")
        for owner in _options(parameters, parameters)
    ]
    kinds = []
    for option in _options({"anyOf": schemas}, parameters):
        listed = [option["const"]] if "const" in option else _listed(option.get("enum"))
        if text in listed:
            return text
        if not listed:
            kinds += _listed(option.get("type"))
    is_text = "string" in kinds and _PLAINLY_NO_TEXT.get(type(value)) not in kinds
    return text if is_text else value


def _options(schema: Any, root: Any) -> Iterator[Mapping[str, Any]]:
    """The schema, and each one that it refers to or is a union of."""
    pending, seen = [schema], set()
    while pending:
        option = pending.pop()
        if not isinstance(option, Mapping) or id(option) in seen:
            continue
        seen.add(id(option))
        yield option
        for union in ("anyOf", "oneOf", "allOf"):
            pending += _listed(option.get(union))
        if "$ref" in option:
            steps = unquote(str(option["$ref"])).split("/")[1:]
            pending.append(reduce(_field, (s.replace("~1", "/").replace("~0", "~") for s in steps), root))


def _field(schema: Any, name: str) -> Any:
    return schema.get(name) if isinstance(schema, Mapping) else None


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
