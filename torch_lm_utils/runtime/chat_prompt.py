"""From a conversation to a log's inputs: its template's tokens, with pictures and media in their places."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch_lm_utils.arguments import token_ids
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.runtime.log import Inputs, TokenLog
from torch_lm_utils.runtime.pictures import loaded, pictures_in, with_pictures
from torch_lm_utils.runtime.placeholders import Media, media_rows, place_rows
from torch_lm_utils.runtime.vision import EncodedPicture, encoded
from torch_lm_utils.text.messages import Message


class ChatPrompt(NamedTuple):
    """A conversation, its token ids, and in order those of its pictures that the vision tower encodes."""

    messages: Sequence[dict[str, Any]]
    ids: list[int]
    pictures: Sequence[EncodedPicture] = ()


def chat_prompt(
    log: TokenLog,
    messages: Sequence[dict[str, Any]],
    encode: Callable[[Sequence[Message]], list[int]],
    placeholders: Sequence[int],
    media: Media,
    known: Sequence[EncodedPicture],
) -> ChatPrompt:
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
    return ChatPrompt(messages, token_ids(ids, log.binding.weights.vocab_size, placeholders), pictures)


def chat_inputs(
    log: TokenLog, ids: list[int], placeholders: Sequence[int], media: Media, known: int
) -> Inputs:
    """`ids` with rows for their placeholders. The log's first `known` tokens keep the rows that they have."""
    earlier = [row for i, row in log.rows.items() if i < known and log.tokens[i] in placeholders]
    return place_rows(ids, placeholders, media_rows(media, log.base.backend, log.binding.weights), earlier)
