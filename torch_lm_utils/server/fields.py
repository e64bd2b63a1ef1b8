"""Reading JSON with pydantic, so that no field is ignored by mistake, and a 400 names the one at fault."""

import json
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import AliasPath, BaseModel, BeforeValidator, Field, ValidationError, model_validator

from torch_lm_utils.server.errors import ApiError

Json = dict[str, Any]
_Item = TypeVar("_Item")
# Only the first error is shown, and a large body could have millions.
Array = Annotated[list[_Item], Field(fail_fast=True)]

_COMPLAINTS = {
    "missing": "is required",
    "extra_forbidden": "is not supported",
    "model_type": "must be a JSON object",
}


class Fields(BaseModel, strict=True, extra="forbid", allow_inf_nan=False):
    """A JSON object, in which a field that is null counts as absent."""

    IGNORED: ClassVar[tuple[str, ...]] = ()
    """Fields that would not change a reply."""

    @classmethod
    def parse(cls, data: bytearray) -> Self:
        try:
            return cls.model_validate(json.loads(data))
        except ValidationError as invalid:
            error = invalid.errors()[0]
        except (ValueError, RecursionError) as invalid:
            raise ApiError(400, f"The body is not valid JSON: {invalid}.") from None
        keys = [key for key in error["loc"] if not str(key).endswith("]")]  # Those are a union's tags.
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key:.60}" for key in keys)[1:]
        complaint = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
        message = f"{path or 'The body'} {_COMPLAINTS.get(error['type'], complaint):.300}."
        code = "unsupported_parameter" if error["type"] == "extra_forbidden" else None
        raise ApiError(400, message, param=path or None, code=code)

    @model_validator(mode="before")
    @classmethod
    def _given(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        names = [name for name, item in value.items() if item is not None and name not in cls.IGNORED]
        # If there are more than this, one of the first is unknown already.
        limit = len(cls.model_fields) + 1 if cls.model_config["extra"] == "forbid" else None
        return {name: value[name] for name in names[:limit]}


def or_string(as_item: Callable[[str], Any]) -> BeforeValidator:
    """Lets a string stand for an array of one item."""

    def listed(value: Any) -> list[Any]:
        if not isinstance(value, str | list):
            raise ValueError("must be a string or an array")
        return [as_item(value)] if isinstance(value, str) else value

    return BeforeValidator(listed)


def nested(*path: str, default: Any = ...) -> Any:
    """A field that stands at this `path` in the object."""
    return Field(default, validation_alias=AliasPath(*path))
