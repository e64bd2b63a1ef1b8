"""The messages of a chat, tied to the token positions that hold them."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch_lm_utils.text.messages import Message, with_more_text
from torch_lm_utils.text.replies import Reply


class Turn(NamedTuple):
    """A message that is in the sequence once it has `end` tokens.

    `start` is set for a reply whose text is exactly the tokens from there to `end`.
    """

    message: dict[str, Any]
    end: int
    start: int | None = None


def next_messages(
    turns: Sequence[Turn], message: str | Sequence[Message], system: str | None
) -> list[dict[str, Any]]:
    """The whole conversation that a call to `chat` asks for."""
    if isinstance(message, str):
        messages = [*(turn.message for turn in turns), {"role": "user", "content": message}]
    elif isinstance(message, list | tuple) and all(isinstance(item, Mapping) for item in message):
        messages = [copy.deepcopy(dict(item)) for item in message]
    else:
        raise TypeError("message must be a string, or a list of dicts with a role and a content.")
    if not message:
        raise ValueError("The message is empty.")
    if system is None:
        return messages
    has_system = messages[0].get("role") == "system"
    if has_system and not isinstance(message, str):
        raise ValueError("The messages already start with a system message. Give that or system=, not both.")
    return [{"role": "system", "content": system}, *messages[has_system:]]


def prompted(turns: Sequence[Turn], messages: Sequence[dict[str, Any]], kept: int, end: int) -> list[Turn]:
    """The turns once `messages` have become `end` tokens, of which the first `kept` were there before."""
    same = []
    for turn, message in zip(turns, messages, strict=False):
        if turn.message != message:
            break
        # Past `kept`, the template has rewritten the turn, and its old end is only a bound.
        same.append(turn if turn.end <= kept else Turn(message, min(turn.end, end)))
    return same + [Turn(message, end) for message in messages[len(same) :]]


def rolled_back(turns: Sequence[Turn], position: int, text_from: Callable[[int], str]) -> list[Turn]:
    """The turns in the first `position` tokens. A reply that is cut short keeps `text_from` its start."""
    kept = [turn for turn in turns if turn.end <= position]
    start = turns[len(kept)].start if len(kept) < len(turns) else None
    if start is not None and start < position:
        return replied(kept, text_from(start), None, start, position)
    return kept


def replied(
    turns: Sequence[Turn], text: str, parts: Reply | None, start: int, end: int, *, continues: bool = False
) -> list[Turn]:
    """The turns with a reply from position `start` to `end`: its `parts`, or else its plain `text`.

    If it `continues` the last message, it becomes a part of that.
    """
    if not continues:
        return [*turns, Turn((parts or Reply(text, None, [])).message(), end, start)]
    calls = {"tool_calls": parts.tool_calls} if parts and parts.tool_calls else {}
    message = with_more_text(turns[-1].message, parts.content if parts and calls else text)
    return [*turns[:-1], Turn(message | calls, end)]
