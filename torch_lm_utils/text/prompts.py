"""The token ids that a session is given for a text or a conversation."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch_lm_utils.text.chat_template import Message
from torch_lm_utils.text.tokenizer import Tokenizer


def encode_prompt(tokenizer: Tokenizer, text: str, *, after: Sequence[int], room: int) -> list[int]:
    """The ids of `text` in a sequence that holds the ids `after`, and can take `room` more."""
    return tokenizer.encode(text, add_special_tokens=not after)


def encode_chat(
    tokenizer: Tokenizer, messages: Sequence[Message], template_kwargs: Mapping[str, Any], *, room: int
) -> list[int]:
    """The ids of a templated conversation, for a sequence that can take `room` tokens in all."""
    return tokenizer.apply_chat_template(messages, **template_kwargs)


def spell(tokenizer: Tokenizer, text: str, *, after: Sequence[int], room: int) -> list[int]:
    """At most `room` ids that decode to exactly `text` behind the ids `after`, or [] if there are none."""
    ids = tokenizer.encode(text, add_special_tokens=False)
    is_exact = "".join(map(tokenizer.stream(after).step, ids)) == text
    return ids if is_exact and len(ids) <= room else []
