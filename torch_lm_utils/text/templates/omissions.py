"""Finding what a chat template leaves out of a conversation.

A template ignores what it was not written for, and gives no error. So the conversation is rendered again with
a number in the place of each text and call, and again without each other kind of thing in it. If a number is
missing, or the text stays the same, the model would never have seen that thing.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch_lm_utils.text.templates.messages import REASONING_FIELDS, Message, has_parts, text_part

# Digits, which no filter of a template escapes or changes.
_LABEL = "730419258"


def omissions(
    messages: Sequence[Message],
    variables: Mapping[str, Any],
    text: str,
    render: Callable[[Sequence[Message], Mapping[str, Any]], str | None],
) -> Iterator[str]:
    """In words, each thing that the template left out of `text`. `render` runs it, or gives None."""
    for name in ("tools", "documents"):
        if variables.get(name) and render(messages, {**variables, name: None}) == text:
            yield f"the {name}"
    for what, trial in _without_parts(messages):
        if render(trial, variables) == text:
            yield what
    labels: dict[str, str] = {}
    labelled = render([_labelled(message, i, labels) for i, message in enumerate(messages)], variables)
    if labelled is not None:
        shown = set(re.findall(_LABEL + r"\d{9}", labelled))
        yield from (what for label, what in labels.items() if label not in shown)


def _labelled(message: Message, index: int, labels: dict[str, str]) -> Message:
    """The message with a label for each text and for each call's name. `labels` gets what they stand for."""

    def label(what: str) -> str:
        number = f"{_LABEL}{len(labels):09}"
        labels[number] = f"{what} of message {index}, whose role is {message['role']!r}"
        return number

    def renamed(call: Any) -> Any:
        if not isinstance(call, Mapping):
            return label("a tool call")
        if "function" in call:
            return {**call, "function": renamed(call["function"])}
        return {**call, "name": label("a tool call")}

    def relabelled(part: Mapping[str, Any]) -> Mapping[str, Any]:
        has_text = part.get("type") == "text" and str(part.get("text")).strip()
        return {**part, "text": label("the 'text' part")} if has_text else part

    if message.get("tool_calls"):  # Some formats, such as Llama 3's, have no text beside a call.
        return {**message, "tool_calls": list(map(renamed, message["tool_calls"]))}
    if has_parts(message):
        return {**message, "content": list(map(relabelled, message["content"]))}
    content = message.get("content", "")
    if isinstance(content, str):
        return {**message, "content": label("the text") if content.strip() else content}
    return {**message, "content": [label("the data")] if isinstance(content, list) else label("the data")}


def _without_parts(messages: Sequence[Message]) -> Iterator[tuple[str, list[Message]]]:
    """Pairs of what is taken out, in words, and the messages without it.

    There is one for each role and type of part but text, and for first parts, as some templates read no more.
    """
    places: dict[tuple[str, str, bool], list[tuple[int, int]]] = {}
    for i, message in enumerate(messages):
        for j, part in enumerate(message["content"] if has_parts(message) else ()):
            kind = str(part.get("type"))
            # Templates cut the assistant's earlier reasoning on purpose.
            may_be_cut = message["role"] == "assistant" and kind in REASONING_FIELDS
            if kind != "text" and not may_be_cut:
                places.setdefault((message["role"], kind, j == 0), []).append((i, j))
    for (role, kind, _), indices in places.items():
        trial = [{**m, "content": list(m["content"])} if has_parts(m) else m for m in messages]
        for i, j in indices:
            trial[i]["content"][j] = text_part("")
        yield f"the {kind!r} part of message {indices[0][0]}, whose role is {role!r}", trial
