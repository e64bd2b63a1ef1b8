"""What a session keeps between calls, and how a call gets it to itself."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from torch_lm_utils.generation.chat.prompt import ChatPrompt
from torch_lm_utils.generation.chat.sliding import tokens_to_keep
from torch_lm_utils.generation.generation import Generation
from torch_lm_utils.media.vision import EncodedPicture
from torch_lm_utils.sequence.hooks import in_step
from torch_lm_utils.sequence.sequence import TokenSequence
from torch_lm_utils.sequence.settings import attention_sinks
from torch_lm_utils.text.chat.conversation import Conversation


class SessionCore:
    """A sequence, the conversation and the pictures in it, and the generation that may still add to them."""

    def __init__(
        self, sequence: TokenSequence, conversation: Conversation, pictures: Sequence[EncodedPicture]
    ) -> None:
        self.sequence, self.conversation, self.pictures = sequence, conversation, pictures
        self._generation: Generation | None = None
        """The last one, until a call finds that it has ended."""
        self._chat: tuple[Conversation, Conversation] | None = None
        """If it is a reply, the conversation before its prompt and with it."""

    def remember(self, generation: Generation, prompt: ChatPrompt | None = None) -> None:
        self._generation, self._chat = generation, None
        if prompt:
            asked = prompt.asked()
            self._chat, self.pictures = (self.conversation, asked), prompt.pictures
            self.sequence.keep_first(tokens_to_keep(prompt.template, asked))
            # The next turn's template may rewrite this reply or, after tool calls, all since the user spoke.
            questions = [turn.end for turn in asked if turn.message.get("role") == "user"]
            self.sequence.bookmark(*questions[-1:], prompt.end)

    def latest_conversation(self) -> Conversation:
        """With as much of the last chat as the sequence holds."""
        chat, generation = self._chat, self._generation
        if not (chat and generation):
            return self.conversation
        (before, asked), request = chat, generation.request
        with generation._paused():  # Inside a round, a request is out of date for a moment.
            if not request.is_up_to_date():
                return self.conversation
            if not request.is_decoding:
                return asked if request.is_in_sequence() else before
            text, form = request.output.text, request.reply_form
            assert form
            parts = form.split(text, is_cut=request.output.is_cut) if request.output.stop_reason else None
            if parts and not parts.tool_calls:  # Templates find the reasoning in a plain reply.
                parts = None
            return asked.replied(text, parts, self.sequence.length, continues=form.continues)

    def truncate(self, length: int) -> None:
        sequence, log = self.sequence, self.sequence.log
        self.conversation = self.conversation.rolled_back(
            length, lambda start, end: log.binding.assets.tokenizer.decode(log.tokens[start:end])
        )
        sequence.truncate(length)
        if not length and sequence.settings.keeps_system_prompt:
            sequence.keep_first(attention_sinks(sequence.settings.max_length))

    def finish_unread(self) -> None:
        if self._generation:
            self._generation._finish_if_unread()

    @contextmanager
    def transaction(self, *, forgetting: int | None = None) -> Iterator[TokenSequence]:
        """The entry point of every call. If the block fails or is interrupted, the session is as it was.

        A block that is `forgetting` some of the last tokens has no use for an unread generation.
        """
        if forgetting is None:
            self.finish_unread()
        with self.locked() as sequence:
            fields, keep_first = vars(self).copy(), sequence.settings.keep_first
            checkpoint = sequence.log.checkpoint(max(sequence.length - (forgetting or 0), 0))
            try:
                yield sequence
            except BaseException:
                sequence.restore(checkpoint)
                sequence.keep_first(keep_first)
                vars(self).update(fields)
                raise

    @contextmanager
    def locked(self) -> Iterator[TokenSequence]:
        """Keeps other threads and a batch's rounds out, and takes in what came since the last call."""
        sequence = self.sequence
        if sequence in in_step.get():
            raise RuntimeError("A hook cannot use a session whose step it is part of. Use another session.")
        with (
            sequence.lock.held(wait=False),
            self._generation._paused() if self._generation else nullcontext(),
        ):
            self.conversation = self.latest_conversation()
            if self._generation and self._generation.request.output.stop_reason:
                self._generation = self._chat = None
            sequence.follow_adapter()
            yield sequence
