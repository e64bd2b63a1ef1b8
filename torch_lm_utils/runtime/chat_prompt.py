"""From a conversation to a log's inputs: its template's tokens, with pictures and media in their places."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch_lm_utils.arguments import token_ids
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.runtime.log import Inputs, TokenLog
from torch_lm_utils.runtime.pictures import loaded, pictures_in, with_pictures
from torch_lm_utils.runtime.placeholders import Media, media_rows, place_rows
from torch_lm_utils.runtime.vision import EncodedPicture, encoded
from torch_lm_utils.text.prompts import Ending, encode_chat


class Conversation(NamedTuple):
    """Messages, and each of their pictures in order."""

    messages: Sequence[dict[str, Any]]
    pictures: Sequence[EncodedPicture] = ()


def read_pictures(
    log: TokenLog, messages: Sequence[dict[str, Any]], media: Media, known: Sequence[EncodedPicture]
) -> Conversation:
    """The messages with their pictures loaded, unless the caller brings an encoder's rows for them."""
    encoder = log.base.vision
    if media is not None or not pictures_in(messages) or (encoder is None and log.rows):
        return Conversation(messages)
    if encoder is None:
        raise UnsupportedError(
            "Pictures in messages need the Hugging Face checkpoint of SmolVLM or SmolVLM2, with its vision "
            "tower. If this model has a vision encoder, run it yourself, and pass its rows as media=."
        )
    messages = with_pictures(messages, loaded)
    return Conversation(messages, encoded(encoder, pictures_in(messages), known))


def chat_ids(
    log: TokenLog,
    conversation: Conversation,
    variables: Mapping[str, Any],
    placeholders: Sequence[int],
    literal: bool,
    ending: Ending,
) -> list[int]:
    """The templated conversation, with each picture's one placeholder replaced by its `ids`."""
    messages, pictures = conversation
    if pictures:  # A template comes from a file, and must not reach an image's methods, such as `save`.
        messages = with_pictures(messages, lambda part: {"type": "image"})
    tokenizer = log.binding.assets.tokenizer
    ids = encode_chat(tokenizer, messages, variables, room=log.limit, literal=literal, ending=ending)
    if not ids:
        raise ValueError("The chat template made an empty prompt of these messages.")
    if pictures:
        ids = _expanded(ids, placeholders, pictures)
        log.check_room(0, len(ids))  # Before the vision tower runs.
    return token_ids(ids, log.binding.weights.vocab_size, placeholders)


def chat_inputs(
    log: TokenLog, ids: list[int], placeholders: Sequence[int], media: Media, known: int
) -> Inputs:
    """`ids` with rows for their placeholders. The log's first `known` tokens keep the rows that they have."""
    earlier = [row for i, row in log.rows.items() if i < known and log.tokens[i] in placeholders]
    return place_rows(ids, placeholders, media_rows(media, log.base.backend, log.binding.weights), earlier)


def _expanded(ids: list[int], placeholders: Sequence[int], pictures: Sequence[EncodedPicture]) -> list[int]:
    if (count := sum(token in placeholders for token in ids)) != len(pictures):
        raise ValueError(
            f"The conversation has {len(pictures)} pictures, but {count} places for them. Pictures cannot be "
            "mixed with media=. If a message spells the image token, pass literal=True to keep that as text."
        )
    remaining = iter(pictures)
    return [own for token in ids for own in (next(remaining).ids if token in placeholders else [token])]
