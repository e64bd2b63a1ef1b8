"""From a conversation to a log's inputs: its template's tokens, with pictures and media in their places."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple, TypeAlias

from torch_lm_utils.arguments import token_ids
from torch_lm_utils.errors import ContextOverflowError, UnsupportedError
from torch_lm_utils.generation.request import Request
from torch_lm_utils.media.pictures import loaded, pictures_in, with_pictures
from torch_lm_utils.media.vision import EncodedPicture, encoded
from torch_lm_utils.prefixes import common_prefix_length
from torch_lm_utils.sequence.log import Inputs, TokenLog
from torch_lm_utils.sequence.placeholders import Media, media_rows, place_rows, placeholder_ids
from torch_lm_utils.sequence.sequence import TokenSequence
from torch_lm_utils.sequence.settings import Settings, attention_sinks
from torch_lm_utils.text.chat.abridging import WHOLE
from torch_lm_utils.text.chat.conversation import Conversation, prompted
from torch_lm_utils.text.chat.prompts import Ending, encode_chat, reply_form
from torch_lm_utils.text.replies.parsing import ReplyForm
from torch_lm_utils.text.templates.messages import Message, Turn

Encode: TypeAlias = Callable[[Sequence[Turn]], list[int]]


class ChatPrompt(NamedTuple):
    """What a call to `chat` asks of its session: keep `shared` tokens, and continue them with `inputs`."""

    shared: int
    inputs: Inputs
    bookmarks: tuple[int, ...]
    """The positions that the next turn may rewind to."""
    before: Conversation
    asked: Conversation
    """Up to the reply."""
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
    message: str | Sequence[Message],
    *,
    system: str | None,
    variables: Mapping[str, Any],
    media: Media,
    placeholder_id: int | None,
    literal: bool,
    ending: Ending,
) -> ChatPrompt:
    """The prompt for `Session.chat` in a session with this conversation and pictures. It changes nothing."""
    log, limit = sequence.log, sequence.settings.limit
    tokenizer, placeholders = log.binding.assets.tokenizer, placeholder_ids(sequence, placeholder_id)
    encode = partial(encode_chat, tokenizer, variables=variables, room=limit, literal=literal, ending=ending)
    templated = partial(_templated, sequence, encode, placeholders, media)
    encoder, is_next_turn = tokenizer._literal, isinstance(message, str)
    before = conversation.with_generated_markers(log.tokens, encoder.markers.keys() - placeholders)
    has_media = media is not None or placeholder_id is not None
    if not is_next_turn and log.rows:  # It may be an edit of a conversation with media.
        has_media = has_media or not pictures_in([turn.message for turn in before])
    markers = None
    if literal:
        markers = (*placeholders, *encoder.media_markers) if has_media else ()
    asked = before.extended(message, system, markers)

    settings = (tokenizer, repr(variables))
    for abridgement in (asked.abridgement, WHOLE):
        turns, ids, pictures = templated([*abridgement.turns, *asked[abridgement.length :]], pictures)
        if abridgement.holds(ids, settings):
            break
    start, turns, ids = abridgement.position, turns[len(abridgement.turns) :], ids[len(abridgement.head) :]

    # Earlier turns keep their media: all of them if the conversation goes on, else the unchanged ones.
    if is_next_turn:
        unchanged, new_media = before.end, media
    else:
        unchanged = log.shared_prefix(Inputs(ids, log.rows))
        new_media = [picture.media for picture in pictures] or media
    earlier = [row for i, row in log.rows.items() if start <= i < unchanged and log.tokens[i] in placeholders]
    rows = media_rows(new_media, sequence.backend, sequence.weights)
    inputs = place_rows(ids, placeholders, rows, earlier)
    shared, end = log.shared_prefix(inputs, start), start + len(ids)
    sequence.check_room(0, end)
    _refuse_discarding(log, before, shared)

    turns = prompted(before[abridgement.length :], turns, shared, end)
    all_turns = [*before[: abridgement.length], *turns]
    edge = min(shared, end - sequence.settings.max_length)
    abridgement = abridgement.extended(
        turns, ids, edge, lambda shown: templated(shown, pictures)[1], settings
    )
    # The next turn's template may rewrite this reply or, after tool calls, all since the user last spoke.
    questions = [turn.end for turn in turns if turn.message.get("role") == "user"]
    return ChatPrompt(
        shared,
        inputs.after(shared - start),
        (*questions[-1:], end),
        conversation,
        Conversation(all_turns, end, abridgement),
        pictures,
        reply_form(tokenizer, ids, end, turns[-1].message, variables, ending),
        _keep_first(sequence.settings, shared, encode, all_turns),
    )


def _templated(
    sequence: TokenSequence,
    encode: Encode,
    placeholders: Sequence[int],
    media: Media,
    turns: Sequence[Turn],
    known: Sequence[EncodedPicture],
) -> tuple[Sequence[Turn], list[int], Sequence[EncodedPicture]]:
    """The turns with their pictures loaded, their ids, and the pictures that the vision tower encodes.

    Each picture's `ids` take the place of its one placeholder. With `media`, and in the later turns of such a
    conversation, a picture is not read: it only marks a place.
    """
    log, encoder, parts = sequence.log, sequence.engine.vision, pictures_in([turn.message for turn in turns])
    count = len(parts) if media is None else 0
    if count and encoder is None and not log.rows:
        raise UnsupportedError(
            "Pictures in messages need the Hugging Face checkpoint of SmolVLM or SmolVLM2, with its vision "
            "tower. If this model has a vision encoder, run it yourself, and pass its rows as media=."
        )
    if media is not None and any(picture.part in parts for picture in known):
        raise ValueError(
            "The vision tower has read this conversation's pictures, so it cannot take media= too."
        )
    # A template comes from a file, and must not reach the methods of an image or a path, such as `save`.
    ids = encode(_with_pictures(turns, lambda part: {"type": "image"}))
    if not ids:
        raise ValueError("The chat template made an empty prompt of these messages.")
    places, pictures = sum(token in placeholders for token in ids), []
    continues_media = count < places <= len(log.rows)  # Its text has a placeholder for each row.
    if count and encoder and not continues_media:
        if places != count:
            raise ValueError(
                f"The conversation has {count} pictures, but {places} places for them. Pictures cannot be "
                "mixed with media=. If a message spells the image token, literal=True keeps it as text."
            )
        turns = _with_pictures(turns, loaded)
        pictures = encoded(encoder, pictures_in([turn.message for turn in turns]), known)
        remaining = iter(pictures)
        ids = [i for token in ids for i in (next(remaining).ids if token in placeholders else [token])]
        sequence.check_room(0, len(ids))  # Before the vision tower runs.
    return turns, token_ids(ids, log.binding.weights.vocab_size, placeholders), pictures


def _with_pictures(turns: Sequence[Turn], change: Callable[[Message], Message]) -> list[Turn]:
    messages = with_pictures([turn.message for turn in turns], change)
    return [turn._replace(message=message) for turn, message in zip(turns, messages, strict=True)]


def _refuse_discarding(log: TokenLog, conversation: Conversation, shared: int) -> None:
    if len(log.tokens) > max(conversation.end, shared):
        count = len(log.tokens) - conversation.end
        raise ValueError(
            f"The session's last {count:,} tokens were fed or generated outside a chat, whose template "
            f"has no place for them. Drop them with rollback({count}), and put their text in a message."
        )


def _keep_first(settings: Settings, shared: int, encode: Encode, turns: Sequence[Turn]) -> int:
    """By default, a sliding chat keeps all before the user's first words: its system prompt and its tools."""
    if not settings.keeps_system_prompt or shared > settings.keep_first:
        return settings.keep_first
    system = list(takewhile(lambda turn: turn.message.get("role") in ("system", "developer"), turns))
    count = common_prefix_length(
        *(encode([*system, Turn({"role": "user", "content": text}, 0)]) for text in "a0")
    )
    if count > settings.max_length * 3 // 4:
        raise ContextOverflowError(
            f"The system prompt takes {count:,} tokens of a window of {settings.max_length:,}, which leaves "
            "too little for the chat. Raise max_length=, or choose how much of it stays with keep_first=."
        )
    return max(count, attention_sinks(settings.max_length))
