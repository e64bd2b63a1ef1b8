"""Finding what a chat template leaves out of a conversation.

A template ignores what it was not written for, and gives no error. So the conversation is rendered again
without each kind of thing in it. If the text stays the same, the model would never have seen that thing.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.text.messages import REASONING_FIELDS, Message, has_parts, text_part

_Trials: TypeAlias = Iterator[tuple[str, list[Message]]]
"""Pairs of what is taken out, in words, and the messages without it."""


def report_omissions(
    messages: Sequence[Message],
    variables: Mapping[str, Any],
    gives_same_text: Callable[[Sequence[Message], Mapping[str, Any]], bool],
    origin: str,
) -> None:
    """Refuse tools, documents and parts that the template drops, and warn of dropped roles and tool calls."""

    def complaint(what: str) -> str:
        return (
            f"The chat template in {origin} leaves out {what}. Put what the model should see in the text of "
            "a user message, or use a model whose template has a place for it."
        )

    for name in ("tools", "documents"):
        if variables.get(name) and gives_same_text(messages, {**variables, name: None}):
            raise UnsupportedError(complaint(f"the {name}"))
    for what, trial in _without_parts(messages):
        if gives_same_text(trial, variables):
            raise UnsupportedError(complaint(what))
    for what, trial in _without_fields(messages):
        if gives_same_text(trial, variables):
            warnings.warn(complaint(what), stacklevel=4)


def _without_parts(messages: Sequence[Message]) -> _Trials:
    """One trial for each role and type of part, and for first parts, since some templates read no more."""
    places: dict[tuple[str, str, bool], list[tuple[int, int]]] = {}
    for i, message in enumerate(messages):
        for j, part in enumerate(message["content"] if has_parts(message) else ()):
            kind = str(part.get("type"))
            is_blank = kind == "text" and not str(part.get("text")).strip()
            # Templates cut the assistant's earlier reasoning on purpose, also where it is plain text.
            may_be_cut = message["role"] == "assistant" and kind in ("text", *REASONING_FIELDS)
            if not is_blank and not may_be_cut:
                places.setdefault((message["role"], kind, j == 0), []).append((i, j))
    for (role, kind, _), found in places.items():
        trial = [{**each, "content": list(each["content"])} if has_parts(each) else each for each in messages]
        for i, j in found:
            trial[i]["content"][j] = text_part("")
        yield f"the {kind!r} part of message {found[0][0]}, whose role is {role!r}", trial


def _without_fields(messages: Sequence[Message]) -> _Trials:
    """One trial for the tool calls, and one for each role's texts but the assistant's, which may be cut."""
    if any(message.get("tool_calls") for message in messages):
        yield "the tool_calls", [{key: each[key] for key in each if key != "tool_calls"} for each in messages]
    texts = [each for each in messages if isinstance(each.get("content"), str) and each["content"].strip()]
    for role in sorted({each["role"] for each in texts} - {"assistant"}):
        trial = [{**each, "content": ""} if each["role"] == role else each for each in messages]
        yield f"messages whose role is {role!r}", trial
