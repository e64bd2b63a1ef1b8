"""Making room for what a chat template has no place for: system messages, tools, calls and their results."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, takewhile
from typing import Any

from torch_lm_utils.text.replies.call_syntaxes import Call
from torch_lm_utils.text.replies.formats import TAGGED
from torch_lm_utils.text.templates.messages import Message, has_parts, text_part, with_more_text, with_parts

_SYSTEM_ROLES = ("system", "developer")
_TOOLS_PROMPT = """You can call these functions:
{tools}

To call one, reply in this form, and you will be sent its result:
{example}
If you need no function, answer in plain text."""


def system_placings(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """The conversation as it is, then with one system message at most, and then with none.

    Those at the start become one. Any other is joined to the user's turn beside it, or becomes one.
    """
    yield messages
    roles = [message["role"] for message in messages]
    opening = list(takewhile(_is_system, messages))
    if opening and (roles[0] != "system" or any(map(_is_system, messages[1:]))):
        yield [_joined(opening, "system"), *_in_user_turns(messages[len(opening) :])]
    if "user" in roles and any(map(_is_system, messages)):
        yield _in_user_turns(messages)


def with_tools_as_text(messages: Sequence[Message], tools: Any) -> list[Message]:
    """The conversation with its tools in the system message, and the results of calls in the user's turns."""
    assert TAGGED.write
    placed: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            placed.append(_joined(list(map(_as_response, group)), "user"))
        else:
            placed += [with_written_calls(message, TAGGED.write) for message in group]
    if not tools:
        return placed
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = TAGGED.write([Call("function_name", {"argument_name": "value"})])
    offer = {"role": "system", "content": _TOOLS_PROMPT.format(tools=listing, example=example)}
    opening = list(takewhile(_is_system, placed))
    return [_joined([*opening, offer], "system"), *placed[len(opening) :]]


def with_written_calls(message: Message, write: Callable[[Sequence[Call]], str]) -> Message:
    """The message with any tool calls written into its text."""
    if not message.get("tool_calls"):
        return message
    try:
        calls = []
        for call in message["tool_calls"]:
            function = call.get("function", call)
            arguments = function.get("arguments") or {}
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            calls.append(Call(function["name"], dict(arguments)))
        text = write(calls)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError("Each of a message's tool_calls needs a name, and a dict of arguments.") from None
    written = with_more_text({**message, "content": message.get("content") or ""}, text)
    return {key: value for key, value in written.items() if key != "tool_calls"}


def _as_response(message: Message) -> Message:
    result = message.get("content", "")
    text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
    return {"content": f"<tool_response>\n{text}\n</tool_response>"}


def _is_system(message: Message) -> bool:
    return message["role"] in _SYSTEM_ROLES


def _in_user_turns(messages: Sequence[Message]) -> list[Message]:
    placed: list[Message] = []
    for _, group in groupby(messages, lambda message: message["role"] in ("user", *_SYSTEM_ROLES)):
        run = list(group)
        placed += [_joined(run, "user")] if any(map(_is_system, run)) else run
    return placed


def _joined(messages: Sequence[Message], role: str) -> Message:
    """One message with all their contents, and a blank line between each two."""
    if not any(map(has_parts, messages)):
        texts = filter(None, (message.get("content") for message in messages))
        return {**messages[-1], "role": role, "content": "\n\n".join(texts)}
    parts = [part for message in messages for part in (text_part("\n\n"), *with_parts(message)["content"])]
    return {**messages[-1], "role": role, "content": parts[1:]}
