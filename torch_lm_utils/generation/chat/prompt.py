"""The prompt of one call to `chat`."""

from collections.abc import Sequence

from torch_lm_utils.generation.chat.sliding import abridge_further, apply_abridged
from torch_lm_utils.generation.chat.template import Template
from torch_lm_utils.text.chat.conversation import Conversation, prompted
from torch_lm_utils.text.chat.prompts import reply_form
from torch_lm_utils.text.templates.messages import Message


class ChatPrompt:
    """A conversation and a new message as tokens: the sequence's first `shared` ones, and then `inputs`.

    Making one changes nothing.
    """

    def __init__(
        self, template: Template, conversation: Conversation, message: str | Sequence[Message]
    ) -> None:
        self.template, self.conversation, self.message = template, conversation, message
        self._before, asked = template.extend(conversation, message)
        self._abridgement, self._turns, self._ids, self.pictures = apply_abridged(template, asked)
        start = self._abridgement.position  # Of the ids. It is 0 unless the session slides.
        inputs = template.with_rows(self._ids, start, self._before, self.pictures)
        self.shared, self.end = template.sequence.log.shared_prefix(inputs, start), start + len(self._ids)
        template.sequence.check_room(0, self.end)
        self.inputs = inputs.after(self.shared - start)
        last, variables = self._turns[-1].message, template.variables
        self.reply_form = reply_form(
            template.tokenizer, self._ids, self.end, last, variables, template.ending
        )

    def asked(self) -> Conversation:
        """The new conversation up to the reply, with each turn's position."""
        count = self._abridgement.length
        turns = prompted(self._before[count:], self._turns, self.shared, self.end)
        abridgement = abridge_further(self.template, self._abridgement, turns, self._ids, self.shared)
        return Conversation([*self._before[:count], *turns], self.end, abridgement)
