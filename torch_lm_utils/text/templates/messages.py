"""Messages and tools in the form that a chat template takes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch_lm_utils.extras import import_extra

Message: TypeAlias = Mapping[str, Any]
Markers: TypeAlias = Sequence[int] | None
"""The ids of the markers that a message may spell, or None for all. Other spellings are plain text."""

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# The content of these roles may be any data.
_TOOL_ROLES = ("tool", "ipython")


class Turn(NamedTuple):
    """A message that is in a sequence once that has `end` tokens.

    `start` is set for a reply whose text is exactly the tokens from there to `end`.
    """

    message: dict[str, Any]
    end: int
    start: int | None = None
    markers: Markers = ()


def checked_messages(messages: Sequence[Message]) -> list[Message]:
    """Copies of the messages, in the form in which transformers hands them to a template."""
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise TypeError(f"messages must be a list of role/content dicts, got {type(messages).__name__}")
    if not messages:
        raise ValueError("messages is empty: a conversation needs at least one message")
    checked: list[Message] = []
    for index, given in enumerate(messages):
        if not isinstance(given, Mapping):
            raise TypeError(f"message {index} must be a dict with a role and a content, got {given!r:.60}")
        message = {key: value for key, value in given.items() if value is not None}
        if not isinstance(message.get("role"), str) or not message.keys() & {"content", "tool_calls"}:
            raise ValueError(f"message {index} needs a role (a string) and a content, got {given!r:.60}")
        content = message.get("content", "")
        if not (isinstance(content, str) or has_parts(message) or message["role"] in _TOOL_ROLES):
            raise TypeError(
                f"the content of message {index} must be a string or a list of dicts, got {content!r:.60}"
            )
        if reasoning := [message[field] for field in REASONING_FIELDS if field in message]:
            message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
        checked.append(message)
    return checked


def has_parts(message: Message) -> bool:
    """Whether the content is a list of dicts, such as `{"type": "image"}`."""
    content = message.get("content")
    return isinstance(content, list | tuple) and all(isinstance(part, Mapping) for part in content)


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def with_parts(message: Message) -> Message:
    """The message with a string content as one text part."""
    if not isinstance(message.get("content"), str):
        return message
    return {**message, "content": [text_part(message["content"])]}


def with_string(message: Message) -> Message:
    """The message with the texts of its parts joined. Its other parts, and reasoning, are left out."""
    if not has_parts(message) or message["role"] in _TOOL_ROLES:
        return message
    parts = [part for part in message["content"] if part.get("type") not in REASONING_FIELDS]
    return {**message, "content": "".join(str(part.get("text") or "") for part in parts)}


def with_more_text(message: Message, text: str) -> dict[str, Any]:
    """The message with `text` after its own. Raises ValueError if it does not end in text."""
    content: Any = message.get("content")
    if isinstance(content, str):
        return {**message, "content": content + text}
    if not (has_parts(message) and content and isinstance(content[-1].get("text"), str)):
        raise ValueError("continue_final_message needs a last message that ends in text.")
    return {**message, "content": [*content[:-1], {**content[-1], "text": content[-1]["text"] + text}]}


def with_tools(variables: Mapping[str, Any], tools: Any) -> Mapping[str, Any]:
    """A template's variables with the schemas of the tools, which may be given among them or apart."""
    if tools is None:
        return {**variables, "tools": tool_schemas(variables.get("tools"))}
    if variables.get("tools") is not None:
        raise ValueError("Give the tools as tools= or in template_kwargs, not both.")
    schemas = tool_schemas(tools)
    if not isinstance(schemas, list) or not all(map(_is_tool, schemas)):
        raise TypeError("tools must be a list of Python functions, or of JSON schemas that each have a name.")
    # Templates were written for this outer layer, and some fail without it.
    wrapped = [tool if "function" in tool else {"type": "function", "function": tool} for tool in schemas]
    return {**variables, "tools": wrapped or None}


def _is_tool(schema: Any) -> bool:
    function = schema.get("function", schema) if isinstance(schema, Mapping) else None
    return isinstance(function, Mapping) and isinstance(function.get("name"), str)


def tool_schemas(tools: Any) -> Any:
    """`tools` with each Python function replaced by its JSON schema."""
    if callable(tools):
        raise TypeError("tools must be a list, even for one function")
    if not isinstance(tools, list | tuple):
        return tools
    return [_schema(tool) if callable(tool) else tool for tool in tools]


def _schema(function: Callable[..., Any]) -> Any:
    """Models are trained on the schemas that transformers makes, so it is asked for them."""
    utils = import_extra("transformers").utils
    try:
        return utils.get_json_schema(function)
    except (utils.DocstringParsingException, utils.TypeHintParsingException) as error:
        raise ValueError(
            f"a function in tools needs type hints, and a docstring with an Args section: {error}"
        ) from None
