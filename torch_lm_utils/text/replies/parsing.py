"""Telling a reply's reasoning and tool calls from its answer, also while it is being written."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch_lm_utils.text.replies.call_syntaxes import Call, Parameters
from torch_lm_utils.text.replies.formats import (
    CALL_FORMATS,
    REASONING_MARKERS,
    UNMARKED,
    UNMARKED_STARTS,
    CallFormat,
)
from torch_lm_utils.text.replies.stop_strings import before_partial

_FORMAT_OF = {syntax.opener: syntax for syntax in CALL_FORMATS}
_OPENER = re.compile("|".join(map(re.escape, _FORMAT_OF)))
# How many of a format's markers may stand inside one call's arguments.
_INNER_MARKERS = 8


class Reply(NamedTuple):
    content: str
    reasoning: str | None
    tool_calls: list[dict[str, Any]]

    def message(self) -> dict[str, Any]:
        """As a chat template takes it."""
        extra = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.content} | {k: v for k, v in extra.items() if v}


class ReplyForm:
    """Splits one reply into its parts, from what is known before it begins: its tools and its prompt."""

    def __init__(
        self, tools: Sequence[Any] | None, opener: str, position: int, continues: bool = False
    ) -> None:
        """`opener` is the marker of reasoning that the prompt leaves open, or "".

        `position` is where the reply starts, and gives equal calls in different turns different ids.
        `continues` says that the reply goes on with the conversation's last message.
        """
        functions = [tool.get("function", tool) for tool in tools or () if isinstance(tool, Mapping)]
        self._tools = {str(f.get("name")): f.get("parameters") for f in functions if isinstance(f, Mapping)}
        self._opener, self._position, self.continues = opener, position, continues

    def split(self, text: str) -> Reply:
        """The parts of a whole reply. Unless all its calls parse and name a tool, they stay as text."""
        reasoning, text = _split_reasoning(self._opener + text, is_whole=True)
        for start in self._starts(text):
            calls, rest = _read_calls(text[start:], self._tools)
            if calls:
                tool_calls = [self._as_dict(call, index) for index, call in enumerate(calls)]
                return Reply((text[:start].rstrip() + rest).rstrip(), reasoning, tool_calls)
        return Reply(text, reasoning, [])

    def certain(self, text: str) -> Reply:
        """The parts of an unfinished reply that are safe to stream, because no later text can change them."""
        reasoning, text = _split_reasoning(self._opener + text, is_whole=False)
        if self._tools:
            starts = self._starts(text)
            text = (text[: starts[0]] if starts else before_partial(text, _FORMAT_OF)).rstrip()
        return Reply(text, reasoning, [])

    def _starts(self, text: str) -> list[int]:
        """Where the calls may begin."""
        if not self._tools:
            return []
        unmarked = [0] if text.lstrip().startswith(UNMARKED_STARTS) else []
        opener = _OPENER.search(text)
        return [*unmarked, opener.start()] if opener else unmarked

    def _as_dict(self, call: Call, index: int) -> dict[str, Any]:
        # Mistral's templates insist on nine letters or digits.
        digest = hashlib.sha256(json.dumps([self._position, index, *call]).encode()).hexdigest()[:9]
        return {"id": digest, "type": "function", "function": call._asdict()}


def open_reasoning(text: str, *, at_end: bool) -> str:
    """The marker of reasoning that `text` opens and does not close, or "". `at_end` wants it last."""
    for opener, closer in REASONING_MARKERS.items():
        _, opened, rest = text.rpartition(opener)
        if opened and closer not in rest and not (at_end and rest.strip()):
            return opener
    return ""


def close_reasoning(prompt: str) -> str:
    """If `prompt` ends by opening its reasoning, close that as templates do when told not to think."""
    opener = open_reasoning(prompt, at_end=True)
    if not opener:
        return prompt
    closer = REASONING_MARKERS[opener]
    return prompt + (f"\n{closer}\n\n" if prompt.endswith("\n") else closer)


def _split_reasoning(text: str, *, is_whole: bool) -> tuple[str | None, str]:
    start = text.lstrip()
    for opener, closer in REASONING_MARKERS.items():
        if start.startswith(opener):
            reasoning, closed, rest = start[len(opener) :].partition(closer)
            if not closed and not is_whole:
                reasoning = before_partial(reasoning, [closer])
            return reasoning.strip() or None, rest.lstrip()
        if not is_whole and opener.startswith(start):
            return None, ""
    return None, text


def _read_calls(text: str, tools: Parameters) -> tuple[list[Call], str]:
    """The calls in a text that starts with one, and the text around them. All must parse."""
    if not _OPENER.match(text):
        return _read(UNMARKED, text, tools), ""
    calls: list[Call] = []
    between = ""
    while opener := _OPENER.search(text):
        syntax, body = _FORMAT_OF[opener[0]], text[opener.end() :]
        between += text[: opener.start()].rstrip()
        markers = "|".join(re.escape(marker) for marker in (syntax.closer, syntax.opener) if marker)
        ends = [match.start() for match in re.finditer(markers, body)][:_INNER_MARKERS]
        for end in [*ends, len(body)]:
            if parsed := _read(syntax, body[:end], tools):
                break
        else:
            return [], ""
        calls, text = calls + parsed, body[end:].removeprefix(syntax.closer)
    return calls, between + text


def _read(syntax: CallFormat, text: str, tools: Parameters) -> list[Call]:
    for reader in syntax.readers:
        with suppress(ValueError, TypeError, OverflowError, RecursionError):
            calls = reader(text.strip(), tools)
            if all(name in tools and isinstance(arguments, dict) for name, arguments in calls):
                return [Call(*call) for call in json.loads(json.dumps(calls, allow_nan=False))]
    return []
