"""A nested schema, tools, and a chat template that takes tools."""

from support.tokenizers import CHATML


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


PERSON = closed(
    name={"type": "string", "maxLength": 12},
    age={"type": "integer", "minimum": 0, "maximum": 120},
    address=closed(city={"enum": ["Oslo", "Lima", "東京"]}, code={"type": "string", "pattern": "^[0-9]{4}$"}),
    pets={"type": "array", "items": {"$ref": "#/$defs/pet"}, "minItems": 1, "maxItems": 2},
) | {"$defs": {"pet": closed(kind={"enum": ["cat", "dog"]}, tame={"type": ["boolean", "null"]})}}


def tool(name, **properties):
    function = {"name": name, "description": f"The {name}.", "parameters": closed(**properties)}
    return {"type": "function", "function": function}


TOOLS = [
    tool(
        "weather",
        city={"type": "string", "maxLength": 8},
        days={"type": "integer", "minimum": 1, "maximum": 9},
    ),
    tool("time"),
]

_LISTING = "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
TEMPLATE_WITH_CALLS = _LISTING + CHATML.replace(
    "message.content + '<|im_end|>\n' }}",
    "message.content }}{% for call in message.tool_calls %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{{ '<|im_end|>\n' }}",
)
TEMPLATE_WITHOUT_CALLS = "{# <|tool_call|> #}" + _LISTING + CHATML
"""Like Granite 3's, it names a marker but has no place for a message's calls."""
