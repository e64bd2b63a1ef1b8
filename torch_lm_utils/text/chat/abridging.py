"""Leaving a sliding chat's old turns out of the template, so that each turn costs about the same."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from torch_lm_utils.errors import Error
from torch_lm_utils.text.templates.messages import Turn

# A template may treat the last few messages in its own way, and must be seen to number the others or not.
_RECENT_TURNS = 6
# Each abridging runs the template once more.
_LEAST_TURNS = 8


class Abridgement(NamedTuple):
    """Stands for the first `length` turns of a conversation: a template is given only `turns` in their place.

    While its ids then start with `head`, the ids after those are the whole conversation's from `position` on.
    `settings` is what else the template's text depends on.
    """

    length: int = 0
    turns: Sequence[Turn] = ()
    head: Sequence[int] = ()
    position: int = 0
    settings: object = None

    def holds(self, ids: list[int], settings: object) -> bool:
        """Whether it still stands for those turns, if these `settings` have made `ids` of it."""
        return not self.length or (settings == self.settings and tuple(ids[: len(self.head)]) == self.head)

    def extended(
        self,
        recent: Sequence[Turn],
        ids: list[int],
        edge: int,
        encode: Callable[[Sequence[Turn]], list[int]],
        settings: object,
    ) -> "Abridgement":
        """One that also stands for those of the `recent` turns, which follow this one's, that end by `edge`.

        `ids` are the conversation's from `position` on. If the later ones would change, as with a template
        that numbers the turns, this is given back.
        """
        old = [turn for turn in recent[:-_RECENT_TURNS] if turn.end <= edge]
        questions = [i for i, turn in enumerate(old) if turn.message.get("role") == "user"]
        if not questions or questions[-1] < _LEAST_TURNS:
            return self
        cut = questions[-1]
        turns = [*self.turns, *recent[: questions[0]]]
        for start, stop in pairwise(questions):
            # A template may write the first exchange in its own way, and may count calls or pictures.
            is_first = not self.length and start == questions[0]
            if is_first or not all(map(_is_plain, recent[start:stop])):
                turns += recent[start:stop]
        position = max(recent[cut].end, self.position)
        tail = ids[position - self.position :]
        try:
            shorter = encode([*turns, *recent[cut:]])
        except Error:
            return self
        if shorter[-len(tail) :] != tail:
            return self
        return Abridgement(self.length + cut, turns, tuple(shorter[: -len(tail)]), position, settings)


WHOLE = Abridgement()
"""Stands for no turns."""


def _is_plain(turn: Turn) -> bool:
    role, content = turn.message.get("role"), turn.message.get("content")
    return role in ("user", "assistant") and isinstance(content, str) and not turn.message.get("tool_calls")
