"""The token ids that a session is given for a text or a conversation."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from torch_lm_utils.errors import ContextOverflowError, FormatError
from torch_lm_utils.text.messages import Message
from torch_lm_utils.text.tokenizer import Tokenizer

# Encoding takes some 300 bytes for each character, so a long text is first counted in slices.
_SLICE_CHARACTERS = 2**16
# Cutting a text changes only the tokens next to the cut, which are far fewer than this.
_TOKENS_PER_CUT = 256


def encode_prompt(tokenizer: Tokenizer, text: str, *, after: Sequence[int], room: int) -> list[int]:
    """The ids of `text` in a sequence that holds the ids `after`, and can take `room` more.

    Only the start of a sequence gets a BOS and the tokenizer's leading space. Nothing is put after the
    text, although a tokenizer that was set up for training appends an EOS.

    Raises `ContextOverflowError` if the text is far too long. The caller checks the exact count.
    """
    _refuse_overflow(tokenizer, text, room)
    bos = _bos_ids(tokenizer)
    if after and after != bos:
        return _continuation(tokenizer, text)
    ids = _plain_ids(tokenizer, text)
    return ids if after or ids[: len(bos)] == bos else bos + ids


def encode_chat(
    tokenizer: Tokenizer, messages: Sequence[Message], template_kwargs: Mapping[str, Any], *, room: int
) -> list[int]:
    """The ids of a templated conversation, for a sequence that can take `room` tokens in all.

    Raises `ContextOverflowError` if it is far too long. The caller checks the exact count.
    """
    try:
        text = tokenizer.render_chat(messages, **template_kwargs)
    except FormatError:
        # Messages can be so long that they pass the template's own limit, which is not its fault.
        _refuse_overflow(tokenizer, "".join(str(message.get("content")) for message in messages), room)
        raise
    _refuse_overflow(tokenizer, text, room)
    return _plain_ids(tokenizer, text)


def spell(tokenizer: Tokenizer, text: str, *, after: Sequence[int], room: int) -> list[int]:
    """At most `room` ids that decode to exactly `text` behind the ids `after`, or [] if there are none."""
    for ids in (_continuation(tokenizer, text), _plain_ids(tokenizer, text)):
        if len(ids) <= room and _decode_after(tokenizer, after, ids) == text:
            return ids
    return []


def _continuation(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of `text` without the space that some tokenizers put at the start of a text.

    A normalizer or a pre-tokenizer may add that space. Whichever does, it goes to an anchor character that
    is encoded in front of the text and then cut off. An anchor will do if it does not merge with the text.
    """
    letter = _plain_ids(tokenizer, "a")
    if _decode_after(tokenizer, letter, letter) != "a":
        for anchor in "\n0a":
            head, ids = _plain_ids(tokenizer, anchor), _plain_ids(tokenizer, anchor + text)
            if head and ids[: len(head)] == head and len(ids) > len(head):
                return ids[len(head) :]
    return _plain_ids(tokenizer, text)


def _bos_ids(tokenizer: Tokenizer) -> list[int]:
    """The special tokens that the tokenizer puts before a text."""
    letter = _plain_ids(tokenizer, "a")
    return list(takewhile(lambda token: token not in letter, tokenizer.encode("a")))


def _refuse_overflow(tokenizer: Tokenizer, text: str, room: int) -> None:
    """Raise as soon as the text is known to have more than `room` tokens."""
    if len(text) <= _SLICE_CHARACTERS or len(text.encode()) <= room:
        return
    at_least = 0
    for start in range(0, len(text), _SLICE_CHARACTERS):
        at_least += len(_plain_ids(tokenizer, text[start : start + _SLICE_CHARACTERS])) - _TOKENS_PER_CUT
        if at_least > room:
            raise ContextOverflowError(
                f"A text of {len(text):,} characters has more than the {room:,} tokens that the session has "
                "room for. Shorten it, or use a session with a larger max_length or with slide=True."
            )


def _plain_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False)


def _decode_after(tokenizer: Tokenizer, context_ids: Sequence[int], ids: Sequence[int]) -> str:
    return "".join(map(tokenizer.stream(context_ids).step, ids))
