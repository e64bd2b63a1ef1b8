"""The token ids that a session is given for a text or a conversation."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, Literal, TypeAlias

from torch_lm_utils.errors import ContextOverflowError, FormatError, UnsupportedError
from torch_lm_utils.text.replies.parsing import ReplyForm, close_reasoning, open_reasoning
from torch_lm_utils.text.templates.messages import Message, Turn, with_more_text, with_string
from torch_lm_utils.text.tokenizer.tokenizer import Tokenizer

Ending: TypeAlias = Literal["reply", "answer", "last message"]
"""Where a chat's prompt ends: before a reply, before a reply that does no reasoning, or inside a message."""

# transformers' own, which some templates look for.
_CONTINUE_TAG = "CONTINUE_FINAL_MESSAGE_TAG "
# Enough to spell a marker of reasoning and the white space after it.
_MARKER_TOKENS = 24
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
    tokenizer: Tokenizer,
    turns: Sequence[Turn],
    variables: Mapping[str, Any],
    *,
    room: int,
    literal: bool = True,
    ending: Ending = "reply",
) -> list[int]:
    """The ids of a templated conversation, for a sequence that can take `room` tokens in all.

    Each turn says which markers it may spell. With `literal`, the template's `variables` can spell none.
    Raises `ContextOverflowError` if the conversation is far too long. The caller checks the exact count.
    """
    encoder, messages = tokenizer._literal, []
    for message, _, _, markers in turns:
        if message.get("tool_calls") and message.get("content") is None:  # Most templates need a content.
            message = {**message, "content": ""}
        messages.append(message if markers is None else encoder.marked_message(message, markers))
    try:
        text = render_prompt(tokenizer, messages, encoder.marked(variables) if literal else variables, ending)
    except FormatError:
        # Messages can be so long that they pass the template's own limit, which is not its fault.
        _refuse_overflow(tokenizer, "".join(str(turn.message.get("content")) for turn in turns), room)
        raise
    plain = encoder.unmarked(text)
    _refuse_overflow(tokenizer, plain, room)
    return encoder.encode(text) if encoder.hides_marker(text) else _plain_ids(tokenizer, plain)


def reply_form(
    tokenizer: Tokenizer,
    ids: Sequence[int],
    end: int,
    last: Message,
    variables: Mapping[str, Any],
    ending: Ending,
) -> ReplyForm:
    """How to read the reply to a prompt that ends at position `end`, with these `ids` and `last` message."""
    opener = open_reasoning(tokenizer.decode(ids[-_MARKER_TOKENS:]), at_end=True)
    continues = ending == "last message"
    if continues and not opener:
        opener = open_reasoning(str(with_string(last)["content"]), at_end=False)
    return ReplyForm(variables.get("tools"), opener, end, continues)


def spell(tokenizer: Tokenizer, text: str, *, after: Sequence[int], room: int) -> list[int]:
    """At most `room` ids that decode to exactly `text` behind the ids `after`, or [] if there are none."""
    for ids in (_continuation(tokenizer, text), _plain_ids(tokenizer, text)):
        if len(ids) <= room and _decode_after(tokenizer, after, ids) == text:
            return ids
    return []


def render_prompt(
    tokenizer: Tokenizer, messages: Sequence[Message], variables: Mapping[str, Any], ending: Ending
) -> str:
    """The templated conversation, up to where the model is to go on."""
    if ending != "last message":
        text = tokenizer.render_chat(messages, **variables)
        return close_reasoning(text) if ending == "answer" else text
    if variables.get("add_generation_prompt"):
        raise ValueError("continue_final_message and add_generation_prompt cannot be used together.")
    tagged = [*messages[:-1], with_more_text(messages[-1], _CONTINUE_TAG)]
    text = tokenizer.render_chat(tagged, **{**variables, "add_generation_prompt": False})
    before, tag, after = text.rpartition(_CONTINUE_TAG.strip())
    if not tag:
        raise UnsupportedError("The chat template leaves out the last message, so that cannot be continued.")
    return before if after.startswith(" ") else before.rstrip()  # As the template trims, or does not.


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
