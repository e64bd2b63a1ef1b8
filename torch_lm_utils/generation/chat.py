"""From a conversation to a log's inputs: its template's tokens, with pictures and media in their places."""

from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from torch_lm_utils.arguments import token_ids
from torch_lm_utils.errors import ContextOverflowError, UnsupportedError
from torch_lm_utils.generation.request import Request
from torch_lm_utils.media.pictures import loaded, pictures_in, with_pictures
from torch_lm_utils.media.vision import EncodedPicture, encoded
from torch_lm_utils.prefixes import common_prefix_length
from torch_lm_utils.sequence.log import Inputs
from torch_lm_utils.sequence.placeholders import Media, media_rows, place_rows, placeholder_ids
from torch_lm_utils.sequence.sequence import TokenSequence
from torch_lm_utils.sequence.settings import attention_sinks
from torch_lm_utils.text.chat.abridging import WHOLE
from torch_lm_utils.text.chat.conversation import Conversation, prompted
from torch_lm_utils.text.chat.prompts import Ending, encode_chat, encode_prompt, reply_form
from torch_lm_utils.text.replies.parsing import ReplyForm
from torch_lm_utils.text.templates.messages import Markers, Message, Turn


class ChatArguments(NamedTuple):
    """Those of `Session.chat` that shape the prompt. `variables` are the template's, with the tools."""

    message: str | Sequence[Message]
    system: str | None
    variables: Mapping[str, Any]
    media: Media
    placeholder_id: int | None
    literal: bool
    ending: Ending


class ChatPrompt(NamedTuple):
    """What a call to `chat` asks of its session: keep `shared` tokens, and continue them with `inputs`."""

    shared: int
    inputs: Inputs
    bookmarks: tuple[int, ...]
    """The positions that the next turn may rewind to."""
    before: Conversation
    """The session's conversation until the prompt goes in."""
    asked: Conversation
    """The new one, up to the reply."""
    pictures: Sequence[EncodedPicture]
    reply_form: ReplyForm
    keep_first: int

    def conversation_in(self, request: Request) -> Conversation:
        """What the sequence of this prompt's `request` holds now."""
        if not request.is_decoding:
            return self.asked if request.is_in_sequence() else self.before
        text, form = request.output.text, self.reply_form
        parts = form.split(text) if request.output.stop_reason else None
        if parts and not parts.tool_calls:  # Templates find the reasoning in a plain reply.
            parts = None
        return self.asked.replied(text, parts, request.sequence.length, continues=form.continues)


def prompt_ending(continue_final_message: bool, options: Mapping[str, Any]) -> Ending:
    if continue_final_message:
        return "last message"
    is_constrained = options.get("json_schema") is not None or options.get("regex") is not None
    return "answer" if is_constrained else "reply"


def chat_prompt(
    sequence: TokenSequence,
    conversation: Conversation,
    pictures: Sequence[EncodedPicture],
    arguments: ChatArguments,
) -> ChatPrompt:
    """The prompt for `Session.chat` in a session with this conversation and pictures. It changes nothing."""
    template, log = _Template(sequence, arguments, pictures), sequence.log
    markers = template.tokenizer._literal.markers.keys() - template.placeholders
    before = conversation.with_generated_markers(log.tokens, markers)
    asked = before.extended(arguments.message, arguments.system, template.allowed_markers(before))

    # In a sliding chat, a few turns stand in for those that are out of view. `ids` begin at `start`.
    settings = (template.tokenizer, repr(arguments.variables))
    for abridgement in (asked.abridgement, WHOLE):
        turns, ids, pictures = template.apply([*abridgement.turns, *asked[abridgement.length :]])
        if abridgement.holds(ids, settings):
            break
    start, turns, ids = abridgement.position, turns[len(abridgement.turns) :], ids[len(abridgement.head) :]

    inputs = template.with_rows(ids, start, before, pictures)
    shared, end = log.shared_prefix(inputs, start), start + len(ids)
    sequence.check_room(0, end)
    if sequence.length > max(before.end, shared):  # The prompt would discard what `feed` or `generate` added.
        longer, message = _with_fed_text(sequence, conversation, arguments.message)
        prompt = chat_prompt(sequence, longer, pictures, arguments._replace(message=message))
        return prompt._replace(before=conversation)

    turns = prompted(before[abridgement.length :], turns, shared, end)
    all_turns = [*before[: abridgement.length], *turns]
    out_of_view = min(shared, end - sequence.settings.max_length)
    abridgement = abridgement.extended(
        turns, ids, out_of_view, lambda shown: template.apply(shown)[1], settings
    )
    # The next turn's template may rewrite this reply or, after tool calls, all since the user last spoke.
    questions = [turn.end for turn in turns if turn.message.get("role") == "user"]
    form = reply_form(template.tokenizer, ids, end, turns[-1].message, arguments.variables, arguments.ending)
    return ChatPrompt(
        shared=shared,
        inputs=inputs.after(shared - start),
        bookmarks=(*questions[-1:], end),
        before=conversation,
        asked=Conversation(all_turns, end, abridgement),
        pictures=pictures,
        reply_form=form,
        keep_first=template.keep_first(all_turns),
    )


def _with_fed_text(
    sequence: TokenSequence, conversation: Conversation, message: str | Sequence[Message]
) -> tuple[Conversation, str]:
    """The conversation and the next message, with a place for the tokens that follow the conversation.

    They go on with the reply that they follow. If there is none, they come before the user's words.
    """
    log, end, length = sequence.log, conversation.end, sequence.length
    tokenizer, fed = log.binding.assets.tokenizer, log.tokens[end:]
    last = conversation[-1] if conversation and conversation[-1].end == end else None
    if isinstance(message, str) and not any(position >= end for position in log.rows):
        if last is None:
            bos = encode_prompt(tokenizer, "", after=(), room=length)
            words = fed[len(bos) :] if fed[: len(bos)] == bos else fed
            if tokenizer._literal.markers.keys().isdisjoint(words):
                joined = f"{tokenizer.decode(words)}\n\n{message}" if words else message
                return Conversation(conversation, length, conversation.abridgement), joined
        elif set(tokenizer.eos_token_ids).isdisjoint(fed):
            is_reply = last.message.get("role") == "assistant"
            turns, start = (conversation[:-1], last.start) if is_reply else (conversation, end)
            if start is not None:
                unanswered = Conversation(turns, start, conversation.abridgement)
                text = tokenizer.decode(log.tokens[start:])
                return unanswered.replied(text, None, length, continues=False), message
    raise ValueError(
        f"The session's last {len(fed):,} tokens were fed or generated outside a chat, whose template "
        f"has no place for them. Drop them with rollback({len(fed)}), and put their text in a message."
    )


class _Template:
    """The model's chat template, as one call to `chat` uses it."""

    def __init__(
        self, sequence: TokenSequence, arguments: ChatArguments, known: Sequence[EncodedPicture]
    ) -> None:
        """The `known` pictures need not be encoded again."""
        self._sequence, self._arguments, self._known = sequence, arguments, known
        self.tokenizer = sequence.log.binding.assets.tokenizer
        self.placeholders = placeholder_ids(sequence, arguments.placeholder_id)

    def allowed_markers(self, before: Conversation) -> Markers:
        """The markers that the call's messages may spell."""
        arguments = self._arguments
        if not arguments.literal:
            return None
        has_media = arguments.media is not None or arguments.placeholder_id is not None
        if not isinstance(arguments.message, str) and self._sequence.log.rows:
            # It may be an edit of a conversation with media.
            has_media = has_media or not pictures_in([turn.message for turn in before])
        return (*self.placeholders, *self.tokenizer._literal.media_markers) if has_media else ()

    def apply(self, turns: Sequence[Turn]) -> tuple[Sequence[Turn], list[int], Sequence[EncodedPicture]]:
        """The turns with their pictures loaded, their ids, and the pictures that the vision tower encodes.

        Each picture's `ids` take the place of its one placeholder. With `media`, and in the later turns of
        such a conversation, a picture is not read: it only marks a place.
        """
        sequence, media, placeholders = self._sequence, self._arguments.media, self.placeholders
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
        ids = self._encode(turns)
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
        sequence, log, media = self._sequence, self._sequence.log, self._arguments.media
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

    def keep_first(self, turns: Sequence[Turn]) -> int:
        """By default, a sliding chat keeps all before the user's first words: its system prompt and tools."""
        settings = self._sequence.settings
        if not settings.keeps_system_prompt:
            return settings.keep_first
        system = list(takewhile(lambda turn: turn.message.get("role") in ("system", "developer"), turns))
        openings = [self._encode([*system, Turn({"role": "user", "content": text}, 0)]) for text in "a0"]
        count = common_prefix_length(*openings)
        if count > settings.max_length * 3 // 4:
            raise ContextOverflowError(
                f"The system prompt takes {count:,} tokens of a window of {settings.max_length:,}, which "
                "leaves too little for the chat. Raise max_length=, or choose how much of it stays with "
                "keep_first=."
            )
        return max(count, attention_sinks(settings.max_length))

    def _encode(self, turns: Sequence[Turn]) -> list[int]:
        arguments, room = self._arguments, self._sequence.settings.limit
        # A template comes from a file, and must not reach the methods of an image or a path, such as `save`.
        turns = _with_pictures(turns, lambda part: {"type": "image"})
        return encode_chat(
            self.tokenizer,
            turns,
            arguments.variables,
            room=room,
            literal=arguments.literal,
            ending=arguments.ending,
        )


def _with_pictures(turns: Sequence[Turn], change: Callable[[Message], Message]) -> list[Turn]:
    messages = with_pictures([turn.message for turn in turns], change)
    return [turn._replace(message=message) for turn, message in zip(turns, messages, strict=True)]
