"""From a conversation to a log's inputs: its template's tokens, with pictures and media in their places."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch_lm_utils.arguments import token_ids
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.runtime.log import Inputs, TokenLog
from torch_lm_utils.runtime.pictures import loaded, pictures_in, with_pictures
from torch_lm_utils.runtime.placeholders import Media, media_rows, place_rows, placeholder_ids
from torch_lm_utils.runtime.vision import EncodedPicture, encoded
from torch_lm_utils.text.conversation import Turn, next_messages, prompted, replied
from torch_lm_utils.text.messages import Message
from torch_lm_utils.text.prompts import Ending, encode_chat, reply_form
from torch_lm_utils.text.replies import ReplyForm


class ChatPrompt(NamedTuple):
    """What a call to `chat` asks of its session: keep `shared` tokens, and continue them with `inputs`."""

    shared: int
    inputs: Inputs
    bookmarks: tuple[int, ...]
    """The positions that the next turn may rewind to."""
    turns: Sequence[Turn]
    """The conversation, up to the reply."""
    pictures: Sequence[EncodedPicture]
    reply_form: ReplyForm

    def replied(self, text: str, end: int, *, is_whole: bool) -> Sequence[Turn]:
        """The turns with the reply's `text` so far, whose tokens reach position `end`."""
        form, start = self.reply_form, self.shared + len(self.inputs.ids)
        parts = form.split(text) if is_whole else None
        if parts and not parts.tool_calls:  # Templates find the reasoning in a plain reply.
            parts = None
        return replied(self.turns, text, parts, start, end, continues=form.continues)


def prompt_ending(continue_final_message: bool, options: Mapping[str, Any]) -> Ending:
    if continue_final_message:
        return "last message"
    is_constrained = options.get("json_schema") is not None or options.get("regex") is not None
    return "answer" if is_constrained else "reply"


def chat_prompt(
    log: TokenLog,
    turns: Sequence[Turn],
    pictures: Sequence[EncodedPicture],
    message: str | Sequence[Message],
    *,
    system: str | None,
    variables: Mapping[str, Any],
    media: Media,
    placeholder_id: int | None,
    literal: bool,
    ending: Ending,
) -> ChatPrompt:
    """The prompt for `Session.chat` in a session with this log, turns and pictures. It changes none."""
    tokenizer, placeholders = log.binding.assets.tokenizer, placeholder_ids(log, placeholder_id)
    given = next_messages(turns, message, system)
    has_media = media is not None or placeholder_id is not None or (log.rows and not pictures)
    literal = literal and not has_media  # Its text has placeholders.

    def encode(shown: Sequence[Message]) -> list[int]:
        return encode_chat(tokenizer, shown, variables, room=log.limit, literal=literal, ending=ending)

    messages, ids, pictures = _with_pictures(log, given, encode, placeholders, media, pictures)
    # Earlier turns keep their media: all of them if the conversation goes on, else the unchanged ones.
    if isinstance(message, str):
        known = turns[-1].end if turns else 0
    else:
        known = log.shared_prefix(Inputs(ids, log.rows))
        media = [picture.media for picture in pictures] or media
    inputs = _with_rows(log, ids, placeholders, media, known)
    shared = log.shared_prefix(inputs)
    turns = prompted(turns, messages, shared, len(ids))
    # The next turn's template may rewrite this reply or, after tool calls, all since the user last spoke.
    asked = [turn.end for turn in turns if turn.message.get("role") == "user"]
    form = reply_form(tokenizer, ids, messages, variables, ending)
    return ChatPrompt(shared, inputs.after(shared), (*asked[-1:], len(ids)), turns, pictures, form)


def _with_pictures(
    log: TokenLog,
    messages: Sequence[dict[str, Any]],
    encode: Callable[[Sequence[Message]], list[int]],
    placeholders: Sequence[int],
    media: Media,
    known: Sequence[EncodedPicture],
) -> tuple[Sequence[dict[str, Any]], list[int], Sequence[EncodedPicture]]:
    """`encode` the messages, and put each picture's `ids` in the place of its one placeholder.

    With `media`, and in the later turns of such a conversation, a picture is not read: it only marks a place.
    """
    encoder = log.base.vision
    count = len(pictures_in(messages)) if media is None else 0
    if count and encoder is None and not log.rows:
        raise UnsupportedError(
            "Pictures in messages need the Hugging Face checkpoint of SmolVLM or SmolVLM2, with its vision "
            "tower. If this model has a vision encoder, run it yourself, and pass its rows as media=."
        )
    if media is not None and any(picture.part in pictures_in(messages) for picture in known):
        raise ValueError(
            "The vision tower has read this conversation's pictures, so it cannot take media= too."
        )
    # A template comes from a file, and must not reach the methods of an image or a path, such as `save`.
    ids = encode(with_pictures(messages, lambda part: {"type": "image"}))
    if not ids:
        raise ValueError("The chat template made an empty prompt of these messages.")
    places, pictures = sum(token in placeholders for token in ids), []
    continues_media = count < places == len(log.rows)  # Its text has a placeholder for each row.
    if count and encoder and not continues_media:
        if places != count:
            raise ValueError(
                f"The conversation has {count} pictures, but {places} places for them. Pictures cannot be "
                "mixed with media=. If a message spells the image token, literal=True keeps it as text."
            )
        messages = with_pictures(messages, loaded)
        remaining = iter(pictures := encoded(encoder, pictures_in(messages), known))
        ids = [own for token in ids for own in (next(remaining).ids if token in placeholders else [token])]
        log.check_room(0, len(ids))  # Before the vision tower runs.
    return messages, token_ids(ids, log.binding.weights.vocab_size, placeholders), pictures


def _with_rows(
    log: TokenLog, ids: list[int], placeholders: Sequence[int], media: Media, known: int
) -> Inputs:
    """`ids` with rows for their placeholders. The log's first `known` tokens keep the rows that they have."""
    earlier = [row for i, row in log.rows.items() if i < known and log.tokens[i] in placeholders]
    return place_rows(ids, placeholders, media_rows(media, log.base.backend, log.binding.weights), earlier)
