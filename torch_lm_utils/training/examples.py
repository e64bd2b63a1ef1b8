"""Reading training examples, in the forms that data sets have them."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from torch_lm_utils.display import listing
from torch_lm_utils.errors import Error, FormatError
from torch_lm_utils.storage.formats.json_file import check_not_lfs_content
from torch_lm_utils.storage.system.paths import StrPath, local_path
from torch_lm_utils.text.templates.messages import (
    REASONING_FIELDS,
    Message,
    checked_messages,
    has_parts,
    with_tools,
)

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"}
_UNUSABLE = {
    "functions": 'Write those in "tools".',
    **dict.fromkeys(
        ("image", "images", "audio", "audios", "video", "videos"), "Only text can be trained on."
    ),
}
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")


class Chat(NamedTuple):
    """A conversation. `replies` are the indices of the messages to learn, and `variables` the template's."""

    where: str
    messages: Sequence[Message]
    replies: Sequence[int]
    variables: Mapping[str, Any]


class Completion(NamedTuple):
    """A `text` to learn, after a `prompt` that may be empty. No template applies."""

    where: str
    prompt: str
    text: str


Example: TypeAlias = Chat | Completion
Examples: TypeAlias = StrPath | Iterable[Mapping[str, Any] | Example]


def read_examples(source: Examples) -> list[Example]:
    """The examples in a file of JSON Lines or a JSON array, or in dicts. Each knows `where` it came from."""
    rows: Iterable[tuple[str, Any]]
    if isinstance(source, str | os.PathLike):
        rows = _rows_in_file(source)
    elif isinstance(source, Mapping):
        raise TypeError("examples must be a list of dicts or a file's path, not a single dict.")
    else:
        rows = ((f"Example {index}", row) for index, row in enumerate(source))
    examples = []
    for where, row in rows:
        with naming(where):
            examples.append(row if isinstance(row, Example) else _example(where, row))
    if not examples:
        raise FormatError("There are no examples.")
    return examples


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Start the message of any complaint about an example with where it is."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{where}: {error}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError(f"{where}: {error}") from None


def _rows_in_file(path: StrPath) -> Iterator[tuple[str, Any]]:
    """Each JSON value with the line that it starts on. An array around them all is opened."""
    content = local_path(path).read_bytes()
    check_not_lfs_content(content, str(path))
    try:
        text = content.decode(json.detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise FormatError(f"{path}, line {line} is not UTF-8 text. Save it as JSON Lines in UTF-8.") from None
    text = text.rstrip()
    if not text:
        raise FormatError(f"{path} is empty.")
    if text.lstrip().startswith("["):
        if not text.endswith("]"):
            raise FormatError(f"{path} opens a JSON array and does not end with its ]. Is it cut short?")
        text = text[:-1].replace("[", " ", 1)

    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while True:
        gap = _BETWEEN_ROWS.match(text, end)
        if gap is None or gap.end() == len(text):
            return
        line += text.count("\n", start, gap.end())
        start, where = gap.end(), f"{path}, line {line}"
        try:
            row, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{where}: the example that starts here is not valid JSON: {error}.") from None
        yield where, row


def _example(where: str, row: object) -> Example:
    if not isinstance(row, Mapping):
        raise TypeError(f"an example must be a dict, such as {{'messages': [...]}}, not {row!r:.60}.")
    fields = {str(name).lower(): value for name, value in _present(row).items()}
    for field, advice in _UNUSABLE.items():
        if fields.get(field):
            raise ValueError(f'it has "{field}". {advice}')
    if fields.get("label") is False:
        raise ValueError('its "label" is false, but the model would learn to write it. Leave it out.')
    # Data sets often have a "prompt" or a "text" beside the fields that it was made from.
    if name := next((name for name in ("messages", "conversations") if name in fields), None):
        return _chat(where, fields, [], _listed(fields, name))
    if "instruction" in fields:
        return _chat(where, fields, [], _alpaca_messages(fields))
    if isinstance(fields.get("prompt"), list):
        return _chat(where, fields, fields["prompt"], _listed(fields, "completion"))
    if "completion" in fields or ("prompt" in fields and "text" not in fields):
        if fields.get("system") or fields.get("tools"):
            raise ValueError(
                'a "prompt" that is a string has no place for "system" or "tools". Use "messages".'
            )
        return Completion(where, _string(fields, "prompt"), _string(fields, "completion"))
    if "text" in fields:
        if not _string(fields, "text").strip():
            raise ValueError('"text" is empty.')
        return Completion(where, "", fields["text"])
    raise ValueError(
        'an example needs "messages", "conversations", "instruction" and "output", "prompt" and '
        f'"completion", or "text". This one has {listing(list(map(repr, fields))) or "no fields"}.'
    )


def _alpaca_messages(fields: Mapping[str, Any]) -> list[Message]:
    question = [_string(fields, name) for name in ("instruction", "input", "context") if name in fields]
    history = _listed(fields, "history") if "history" in fields else []
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise ValueError('"history" must be a list of [instruction, output] pairs.')
    pairs = [*history, ("\n\n".join(filter(str.strip, question)), _string(fields, "output"))]
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def _chat(where: str, fields: Mapping[str, Any], prompt: Sequence[Any], rest: Sequence[Any]) -> Chat:
    """The replies in `rest` are learnt, and those in `prompt` are not."""
    messages = [_message(given, index) for index, given in enumerate([*prompt, *rest])]
    checked_messages(messages)
    if fields.get("system") and messages[0]["role"] == "system":
        if fields["system"] != messages[0].get("content"):
            raise ValueError('"system" differs from the conversation\'s system message. Keep only one.')
    elif fields.get("system"):
        prompt = [None, *prompt]
        messages.insert(0, {"role": "system", "content": _string(fields, "system")})
    weights = [message.pop("weight", 1) for message in messages]
    if not all(weight in (0, 1) for weight in weights):
        raise ValueError('a message\'s "weight" must be 0, to leave it out of the loss, or 1.')
    # A greeting that opens the conversation answers no prompt.
    candidates = range(max(len(prompt), 1), len(messages))
    replies = [index for index in candidates if messages[index]["role"] == "assistant" and weights[index]]
    if not replies:
        raise ValueError("the conversation has no reply of the assistant to learn.")
    variables = fields.get("template_kwargs") or fields.get("chat_template_kwargs") or {}
    tools = _parsed(fields.get("tools") or None, '"tools"')
    return Chat(where, messages, replies, with_tools(_present(variables), tools))


def _message(given: object, index: int) -> dict[str, Any]:
    """OpenAI's or ShareGPT's message, as `chat` takes it."""
    if not isinstance(given, Mapping):
        raise TypeError(f"message {index} must be a dict with a role and a content, not {given!r:.60}.")
    names = {"from": "role", "value": "content"}
    message = {names.get(name, name): value for name, value in _present(given).items()}
    role = str(message.get("role")).lower()
    if role == "function_call":
        calls = _parsed(message.pop("content", None), f"message {index}")
        role, message["tool_calls"] = "assistant", calls if isinstance(calls, list) else [calls]
    if role not in _ROLES:
        raise ValueError(
            f"message {index} has the role {message.get('role')!r}, not system, user, assistant or tool."
        )
    if "function_call" in message:
        raise ValueError(f'message {index} has the outdated "function_call". Write it in "tool_calls".')
    if calls := message.pop("tool_calls", None):
        message = {"content": "", **message, "tool_calls": [_call(call, index) for call in calls]}
    if _ROLES[role] in ("user", "assistant") and has_parts(message):
        kinds = {str(part.get("type")) for part in message["content"]}
        if others := sorted(kinds - {"text", *REASONING_FIELDS}):
            raise ValueError(
                f"message {index} has a part of type {others[0]!r}. Only text can be trained on."
            )
    return message | {"role": _ROLES[role]}


def _call(given: Any, index: int) -> dict[str, Any]:
    """OpenAI has the arguments as a string, and templates want a dict."""
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call in message {index} has no name.")
    arguments = _parsed(function.get("arguments") or {}, f"the arguments of the call in message {index}")
    if not isinstance(arguments, Mapping):
        raise ValueError(f"the arguments of the call in message {index} must be a JSON object.")
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": given["id"], **call} if given.get("id") else call


def _present(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A table of examples gives None for the fields that a row lacks."""
    return {name: value for name, value in dict(fields).items() if value is not None}


def _parsed(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{what} cannot be read as JSON: {error}.") from None


def _string(fields: Mapping[str, Any], name: str) -> str:
    return str(_field(fields, name, str, "a string"))


def _listed(fields: Mapping[str, Any], name: str) -> list[Any]:
    return list(_field(fields, name, (list, tuple), "a list"))


def _field(fields: Mapping[str, Any], name: str, kind: type | tuple[type, ...], description: str) -> Any:
    if name not in fields:
        raise ValueError(f'"{name}" is missing. The example has {listing(list(map(repr, fields)))}.')
    if not isinstance(fields[name], kind):
        raise TypeError(f'"{name}" must be {description}, not {fields[name]!r:.60}.')
    return fields[name]
