"""OpenAI's messages, tools and response formats, and what `Session.chat` takes for them."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_serializer, model_validator

from torch_lm_utils.server.fields import Array, Fields, Json, nested, or_string
from torch_lm_utils.text.templates.messages import text_part

_NO_ARGUMENTS = {"additionalProperties": False}


class Part(Fields, extra="ignore"):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


def _decoded(arguments: Any) -> Any:
    """OpenAI has a call's arguments as a string, and templates want a dict."""
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str | None) else arguments
    except ValueError:
        raise ValueError("must hold a JSON object") from None


class ToolCall(Fields, extra="ignore"):
    id: str | None = None
    name: str = nested("function", "name")
    arguments: Annotated[Json, BeforeValidator(_decoded)] = nested("function", "arguments", default={})

    @model_serializer
    def _for_template(self) -> Json:
        call = {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}
        return call if self.id is None else {"id": self.id, **call}


class Message(Fields):
    IGNORED = ("annotations", "parsed", "provider_specific_fields")  # Clients send back what they hold.

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Array[Part], or_string(text_part)] | None = None
    refusal: str = Field("", exclude=True)
    type: Literal["text"] = "text"  # lm-eval gives each message one.
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None
    reasoning: str | None = None
    tool_calls: Array[ToolCall] = Field([])

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError("needs a content")
        return self

    def for_template(self) -> Json:
        role = "system" if self.role == "developer" else self.role
        text = "\n".join(part.text for part in self.content or ()) or self.refusal
        return self.model_dump(exclude_defaults=True) | {"role": role, "content": text}


class Tool(Fields, extra="ignore"):
    type: Literal["function"]
    function: Json
    """As it was given, because a template shows all of it."""
    name: str = nested("function", "name")
    parameters: Json | None = nested("function", "parameters", default=None)
    strict: bool | None = nested("function", "strict", default=None)

    def call_schema(self) -> Json:
        """Of a call as bare JSON, which is read back for every family.

        Unless the tool is strict, all that it asks of the arguments is that the required ones are there.
        """
        parameters = self.parameters or _NO_ARGUMENTS
        if self.parameters and not self.strict:
            parameters = {"required": self.parameters.get("required") or []}
        arguments = _rooted({**parameters, "type": "object"}, "arguments")
        properties = {"name": {"const": self.name}, "arguments": arguments}
        return {"type": "object", "properties": properties, "required": [*properties], **_NO_ARGUMENTS}


# A plain union would answer a faulty object with the list of words.
ToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("[word]")] | Annotated[Tool, Tag("[object]")],
    Discriminator(lambda given: "[object]" if isinstance(given, dict | Tool) else "[word]"),
]


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json | None = None
    definition: Json | None = nested("json_schema", "schema", default=None)

    def answer_schema(self) -> Json | None:
        if (self.type == "json_schema") != (self.definition is not None):
            raise ValueError("response_format needs a json_schema.schema if, and only if, that is its type.")
        return {"type": "object"} if self.type == "json_object" else self.definition


def any_of(schemas: list[Json]) -> Json:
    return {"anyOf": [_rooted(schema, index) for index, schema in enumerate(schemas)]}


def one_of_each(schemas: list[Json]) -> Json:
    items = [_rooted(schema, index) for index, schema in enumerate(schemas)]
    return {"type": "array", "prefixItems": items, "minItems": len(items), "items": False}


def _rooted(schema: Json, name: object) -> Json:
    """A schema whose references, such as "#/$defs/x", keep their meaning inside another."""
    return {**schema, "$id": f"{name}/"}
