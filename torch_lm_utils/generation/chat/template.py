"""The model's chat template, as one call to `chat` uses it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch_lm_utils.arguments import token_ids
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.media.pictures import loaded, pictures_in, with_pictures
from torch_lm_utils.media.vision import EncodedPicture, encoded
from torch_lm_utils.sequence.log import Inputs
from torch_lm_utils.sequence.placeholders import Media, media_rows, place_rows, placeholder_ids
from torch_lm_utils.sequence.sequence import TokenSequence
from torch_lm_utils.text.chat.conversation import Conversation
from torch_lm_utils.text.chat.prompts import Ending, encode_chat
from torch_lm_utils.text.templates.messages import Message, Turn, with_tools


class ChatArguments(NamedTuple):
    """Those of `Session.chat` that shape the prompt."""

    message: str | Sequence[Message]
    system: str | None
    template_kwargs: Mapping[str, Any] | None
    media: Media
    placeholder_id: int | None
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    literal: bool
    continue_final_message: bool


class Template:
    """Turns messages into ids, and their pictures or media into rows."""

    def __init__(
        self,
        sequence: TokenSequence,
        arguments: ChatArguments,
        options: Mapping[str, Any],
        known: Sequence[EncodedPicture],
    ) -> None:
        """The `known` pictures need not be encoded again."""
        self.sequence, self._arguments, self._known = sequence, arguments, known
        self.variables = with_tools(arguments.template_kwargs or {}, arguments.tools)
        self.tokenizer = sequence.log.binding.assets.tokenizer
        self.placeholders = placeholder_ids(sequence, arguments.placeholder_id)
        self.settings = (self.tokenizer, repr(self.variables))
        """All that its text depends on, besides the turns."""
        self.ending: Ending = "reply"
        if arguments.continue_final_message:
            self.ending = "last message"
        elif options.get("json_schema") is not None or options.get("regex") is not None:
            self.ending = "answer"

    def extend(
        self, conversation: Conversation, message: str | Sequence[Message]
    ) -> tuple[Conversation, Conversation]:
        """The conversation without the `message` and with it. Each turn says which markers it may spell."""
        arguments, log, literal = self._arguments, self.sequence.log, self.tokenizer._literal
        before = conversation.with_generated_markers(log.tokens, literal.markers.keys() - self.placeholders)
        has_media = arguments.media is not None or arguments.placeholder_id is not None
        if not isinstance(message, str) and log.rows:  # It may be an edit of a conversation with media.
            has_media = has_media or not pictures_in([turn.message for turn in before])
        markers = (*self.placeholders, *literal.media_markers) if has_media else ()
        return before, before.extended(message, arguments.system, markers if arguments.literal else None)

    def apply(self, turns: Sequence[Turn]) -> tuple[Sequence[Turn], list[int], Sequence[EncodedPicture]]:
        """The turns with their pictures loaded, their ids, and the pictures that the vision tower encodes.

        Each picture's `ids` take the place of its one placeholder. With `media`, and in the later turns of
        such a conversation, a picture is not read: it only marks a place.
        """
        sequence, media, placeholders = self.sequence, self._arguments.media, self.placeholders
        rows, encoder = sequence.log.rows, sequence.engine.vision
        parts = pictures_in([turn.message for turn in turns])
        count = len(parts) if media is None else 0
        if count and encoder is None and not rows:
            raise UnsupportedError(
                "Pictures in messages need the Hugging Face checkpoint of SmolVLM or SmolVLM2, with its "
                "vision tower. If this model has a vision encoder, run it yourself, and pass its rows as "
                "media=."
            )
        if media is not None and any(picture.part in parts for picture in self._known):
            raise ValueError(
                "The vision tower has read this conversation's pictures, so it cannot take media= too."
            )
        ids = self.encode(turns)
        if not ids:
            raise ValueError("The chat template made an empty prompt of these messages.")
        places, pictures = sum(token in placeholders for token in ids), []
        continues_media = count < places <= len(rows)  # Its text has a placeholder for each row.
        if count and encoder and not continues_media:
            if places != count:
                raise ValueError(
                    f"The conversation has {count} pictures, but {places} places for them. Pictures cannot "
                    "be mixed with media=. If a message spells the image token, literal=True keeps it as "
                    "text."
                )
            turns = _with_pictures(turns, loaded)
            pictures = encoded(encoder, pictures_in([turn.message for turn in turns]), self._known)
            self._known, remaining = [*self._known, *pictures], iter(pictures)
            ids = [i for token in ids for i in (next(remaining).ids if token in placeholders else [token])]
            sequence.check_room(0, len(ids))  # Before the vision tower runs.
        return turns, token_ids(ids, sequence.weights.vocab_size, placeholders), pictures

    def with_rows(
        self, ids: list[int], start: int, before: Conversation, pictures: Sequence[EncodedPicture]
    ) -> Inputs:
        """The `ids` from position `start` on, with a row for each placeholder."""
        sequence, log, media = self.sequence, self.sequence.log, self._arguments.media
        # Earlier turns keep their media: all of them if the conversation goes on, else the unchanged ones.
        if isinstance(self._arguments.message, str):
            unchanged = before.end
        else:
            unchanged = log.shared_prefix(Inputs(ids, log.rows))
            media = [picture.media for picture in pictures] or media
        earlier = [
            row
            for position, row in log.rows.items()
            if start <= position < unchanged and log.tokens[position] in self.placeholders
        ]
        rows = media_rows(media, sequence.backend, sequence.weights)
        return place_rows(ids, self.placeholders, rows, earlier)

    def encode(self, turns: Sequence[Turn]) -> list[int]:
        room, literal = self.sequence.settings.limit, self._arguments.literal
        # A template comes from a file, and must not reach the methods of an image or a path, such as `save`.
        turns = _with_pictures(turns, lambda part: {"type": "image"})
        return encode_chat(
            self.tokenizer, turns, self.variables, room=room, literal=literal, ending=self.ending
        )


def _with_pictures(turns: Sequence[Turn], change: Callable[[Message], Message]) -> list[Turn]:
    messages = with_pictures([turn.message for turn in turns], change)
    return [turn._replace(message=message) for turn, message in zip(turns, messages, strict=True)]
