"""What a chat with `slide=True` needs: a stand-in for the turns out of view, and its system prompt kept."""

from collections.abc import Sequence
from itertools import takewhile

from torch_lm_utils.errors import ContextOverflowError
from torch_lm_utils.generation.chat.template import Template
from torch_lm_utils.media.vision import EncodedPicture
from torch_lm_utils.prefixes import common_prefix_length
from torch_lm_utils.sequence.settings import attention_sinks
from torch_lm_utils.text.chat.abridging import WHOLE, Abridgement
from torch_lm_utils.text.chat.conversation import Conversation
from torch_lm_utils.text.templates.messages import Turn


def apply_abridged(
    template: Template, conversation: Conversation
) -> tuple[Abridgement, Sequence[Turn], list[int], Sequence[EncodedPicture]]:
    """The abridgement that still holds, and `Template.apply`'s results for what follows it."""
    for abridgement in (conversation.abridgement, WHOLE):
        turns, ids, pictures = template.apply([*abridgement.turns, *conversation[abridgement.length :]])
        if abridgement.holds(ids, template.settings):
            break
    return abridgement, turns[len(abridgement.turns) :], ids[len(abridgement.head) :], pictures


def abridge_further(
    template: Template, abridgement: Abridgement, turns: Sequence[Turn], ids: list[int], shared: int
) -> Abridgement:
    """One that also stands for those of the `turns` after it that are cached and out of view."""
    edge = min(shared, abridgement.position + len(ids) - template.sequence.settings.max_length)
    return abridgement.extended(turns, ids, edge, lambda shown: template.apply(shown)[1], template.settings)


def tokens_to_keep(template: Template, turns: Sequence[Turn]) -> int:
    """By default, a sliding chat keeps all before the user's first words: its system prompt and tools."""
    settings = template.sequence.settings
    if not settings.keeps_system_prompt:
        return settings.keep_first
    system = list(takewhile(lambda turn: turn.message.get("role") in ("system", "developer"), turns))
    openings = [template.encode([*system, Turn({"role": "user", "content": text}, 0)]) for text in "a0"]
    count = common_prefix_length(*openings)
    if count > settings.max_length * 3 // 4:
        raise ContextOverflowError(
            f"The system prompt takes {count:,} tokens of a window of {settings.max_length:,}, which "
            "leaves too little for the chat. Raise max_length=, or choose how much of it stays with "
            "keep_first=."
        )
    return max(count, attention_sinks(settings.max_length))
