"""The messages of a chat, tied to the token positions that hold them."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence, Set

from torch_lm_utils.prefixes import common_prefix_length
from torch_lm_utils.text.chat.abridging import WHOLE, Abridgement
from torch_lm_utils.text.replies.parsing import Reply
from torch_lm_utils.text.templates.messages import Markers, Message, Turn, with_more_text, with_string

# Enough for the text after them to be decoded as it is in the whole sequence.
_CONTEXT_TOKENS = 8


class Conversation(list[Turn]):
    """A session's turns, which are never changed in place. Tokens past `end` did not come from `chat`."""

    def __init__(self, turns: Iterable[Turn] = (), end: int = 0, abridgement: Abridgement = WHOLE) -> None:
        super().__init__(turns)
        self.end, self.abridgement = end, abridgement

    def with_generated_markers(self, tokens: Sequence[int], markers: Set[int]) -> "Conversation":
        """With each reply's `markers` that it has as `tokens`. One that it has only spelt out stays text."""
        turns = list(self)
        for i in range(self.abridgement.length, len(turns)):
            if turns[i].start is not None:
                generated = markers & set(tokens[turns[i].start : turns[i].end])
                turns[i] = turns[i]._replace(markers=sorted(generated))
        return Conversation(turns, self.end, self.abridgement)

    def extended(
        self, message: str | Sequence[Message], system: str | None, markers: Markers
    ) -> "Conversation":
        """The conversation that a call to `chat` asks for, whose new messages may spell these `markers`."""
        turns, abridgement = list(self), self.abridgement
        if isinstance(message, str):
            turns.append(Turn({"role": "user", "content": message}, self.end, markers=markers))
        elif isinstance(message, list | tuple) and all(isinstance(item, Mapping) for item in message):
            turns, abridgement = self._given_again(message, markers), WHOLE
        else:
            raise TypeError("message must be a string, or a list of dicts with a role and a content.")
        if not message:
            raise ValueError("The message is empty.")
        has_system = turns[0].message.get("role") == "system"
        if system is not None and has_system and not isinstance(message, str):
            raise ValueError(
                "The messages already start with a system message. Give that or system=, not both."
            )
        opening = {"role": "system", "content": system}
        if system is not None and turns[0].message != opening:
            turns = [Turn(opening, self.end, markers=None if markers is None else ()), *turns[has_system:]]
            abridgement = WHOLE
        return Conversation(turns, self.end, abridgement)

    def replied(self, text: str, parts: Reply | None, end: int, *, continues: bool) -> "Conversation":
        """With a reply that reaches position `end`: its `parts`, or else its plain `text`.

        If it `continues` the last message, it becomes a part of that.
        """
        if not continues:
            reply = Turn((parts or Reply(text, None, [])).message(), end, self.end)
            return Conversation([*self, reply], end, self.abridgement)
        last = self[-1]
        calls = {"tool_calls": parts.tool_calls} if parts else {}
        message = with_more_text(last.message, parts.content if parts else text) | calls
        return Conversation([*self[:-1], Turn(message, end, markers=last.markers)], end, self.abridgement)

    def rolled_back(self, position: int, decode: Callable[[int, int], str]) -> "Conversation":
        """The turns in the first `position` tokens. `decode` gives the text between two positions."""
        if position >= self.end:
            return self
        remaining = [turn for turn in self if turn.end <= position]
        if len(remaining) < len(self):
            remaining += _shortened(self[len(remaining)], position, decode)
        abridgement = self.abridgement if self.abridgement.position <= position else WHOLE
        return Conversation(remaining, position, abridgement)

    def _given_again(self, messages: Sequence[Message], markers: Markers) -> list[Turn]:
        """Turns for a whole conversation. A message that was literal before stays so, wherever it is now."""
        literal = {_key(turn.message): turn.markers for turn in self if turn.markers is not None}
        copies = [copy.deepcopy(dict(message)) for message in messages]
        return [Turn(message, self.end, markers=literal.get(_key(message), markers)) for message in copies]


def prompted(before: Sequence[Turn], turns: Sequence[Turn], shared: int, end: int) -> list[Turn]:
    """The `turns` once they have become `end` tokens, of which the first `shared` held the turns `before`."""
    count = common_prefix_length([turn.message for turn in before], [turn.message for turn in turns])
    same = []
    for old, new in zip(before[:count], turns, strict=False):
        # Past `shared`, the template has rewritten the turn, and its old end is only a bound.
        start = old.start if old.end <= shared else None
        same.append(new._replace(end=min(old.end, end), start=start))
    return same + [turn._replace(end=end, start=None) for turn in turns[count:]]


def _shortened(turn: Turn, position: int, decode: Callable[[int, int], str]) -> list[Turn]:
    """What is left of a turn that is cut at `position`: the start of a reply, or else nothing."""
    if turn.start is not None:
        if turn.start >= position:
            return []
        return [Turn({"role": "assistant", "content": decode(turn.start, position)}, position, turn.start)]
    text = turn.message.get("content")
    if turn.message.get("role") != "assistant" or not isinstance(text, str):
        return []
    # A message that the model has continued has no known start, but its text ends where its tokens do.
    context = max(position - _CONTEXT_TOKENS, 0)
    ending = decode(context, turn.end)
    lost = len(ending) - common_prefix_length(ending, decode(context, position))
    if lost >= len(text) or not ending.endswith(text[-lost - 1 :]):
        return []
    return [turn._replace(message={**turn.message, "content": text[: len(text) - lost]}, end=position)]


def _key(message: Message) -> str:
    """Equal for equal messages. A picture's repr is not."""
    return repr(sorted(with_string({"role": None, **message}).items(), key=lambda item: str(item[0])))
