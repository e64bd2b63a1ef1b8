"""Telling a reply's reasoning and tool calls from its answer, also while it is being written."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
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

    def split(self, text: str, *, is_cut: bool = False) -> Reply:
        """The parts of a whole reply. Unless all its calls parse and name a tool, they stay as text.

        Calls in its reasoning count only if the model ends its reply with them, which one that `is_cut` short
        has not.
        """
        reasoning, answer = _split_reasoning(self._opener + text, is_whole=True)
        calls: list[Call] = []
        if answer is None and self._tools and not is_cut:
            reasoning, calls = _final_calls(reasoning, self._tools)
        elif answer and self._tools:
            answer, calls = _all_calls(answer, self._tools)
        tool_calls = [self._as_dict(call, index) for index, call in enumerate(calls)]
        return Reply(answer or "", reasoning.strip() or None, tool_calls)

    def certain(self, text: str) -> Reply:
        """The parts of an unfinished reply that are safe to stream, because no later text can change them."""
        reasoning, answer = _split_reasoning(self._opener + text, is_whole=False)
        if self._tools and answer is None:
            reasoning = _before_calls(reasoning)
        elif self._tools and answer:
            answer = "" if answer.lstrip().startswith(UNMARKED_STARTS) else _before_calls(answer)
        return Reply(answer or "", reasoning.strip() or None, [])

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


def skip_reasoning(prompt: str, opener: str) -> str:
    """The prompt with an empty reasoning, which a model that always thinks then does not write."""
    return close_reasoning(prompt if open_reasoning(prompt, at_end=True) else f"{prompt}{opener}\n")


def _split_reasoning(text: str, *, is_whole: bool) -> tuple[str, str | None]:
    """The reasoning and the answer, which is None while the reasoning is open."""
    start = text.lstrip()
    for opener, closer in REASONING_MARKERS.items():
        if start.startswith(opener):
            reasoning, closed, rest = start[len(opener) :].partition(closer)
            if closed:
                return reasoning, rest.lstrip()
            return reasoning if is_whole else before_partial(reasoning, [closer]), None
        if not is_whole and opener.startswith(start):
            return "", ""
    return "", text


def _before_calls(text: str) -> str:
    opener = _OPENER.search(text)
    return (text[: opener.start()] if opener else before_partial(text, _FORMAT_OF)).rstrip()


def _all_calls(answer: str, tools: Parameters) -> tuple[str, list[Call]]:
    """The answer without its calls, and those. If any does not parse, there are none."""
    if answer.lstrip().startswith(UNMARKED_STARTS) and (calls := _read(UNMARKED, answer, tools)):
        return "", calls
    content, calls, position = "", [], 0
    for start, end, parsed in _marked_calls(answer, tools):
        if not parsed:
            return answer, []
        content += answer[position:start].rstrip()
        calls += parsed
        position = end
    return ((content + answer[position:]).rstrip(), calls) if calls else (answer, [])


def _final_calls(reasoning: str, tools: Parameters) -> tuple[str, list[Call]]:
    """The reasoning without the calls that nothing else follows, and those."""
    calls: list[Call] = []
    for start, end, parsed in reversed(list(_marked_calls(reasoning, tools))):
        if not parsed or reasoning[end:].strip():
            break
        reasoning, calls = reasoning[:start], parsed + calls
    return reasoning, calls


def _marked_calls(text: str, tools: Parameters) -> Iterator[tuple[int, int, list[Call]]]:
    """For each opener: where it starts, where its calls end, and those, or none if they do not parse."""
    position = 0
    while opener := _OPENER.search(text, position):
        syntax, position, calls = _FORMAT_OF[opener[0]], opener.end(), []
        markers = re.compile("|".join(map(re.escape, filter(None, (syntax.closer, syntax.opener)))))
        ends = chain((match.start() for match in markers.finditer(text, position)), [len(text)])
        for end in islice(ends, _INNER_MARKERS + 1):
            if calls := _read(syntax, text[opener.end() : end], tools):
                position = end + len(syntax.closer) if text.startswith(syntax.closer, end) else end
                break
        yield opener.start(), position, calls


def _read(syntax: CallFormat, text: str, tools: Parameters) -> list[Call]:
    for reader in syntax.readers:
        with suppress(ValueError, TypeError, OverflowError, RecursionError):
            calls = reader(text.strip(), tools)
            if all(name in tools and isinstance(arguments, dict) for name, arguments in calls):
                return [Call(*call) for call in json.loads(json.dumps(calls, allow_nan=False))]
    return []
