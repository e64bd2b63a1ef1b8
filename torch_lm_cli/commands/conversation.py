"""The conversation of `torch-lm chat`, wherever its messages come from, and printing a model's text."""

import re
import sys
from dataclasses import dataclass
from typing import Any

from torch_lm_utils.generation.generation import Generation
from torch_lm_utils.runtime.model import Model
from torch_lm_utils.runtime.session import Session
from torch_lm_utils.text.templates.messages import Message, text_part

# With these, a text could move the cursor, retitle the window or fill the clipboard.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass
class Chat:
    model: Model
    session: Session
    options: dict[str, Any]
    """For `Session.chat`."""
    pictures: list[Message]
    """They go into the first message."""

    def reply(self, text: str) -> Generation:
        if self.pictures and not self.session.messages:
            first = {"role": "user", "content": [*self.pictures, text_part(text)]}
            return self.session.chat([first], **self.options)
        return self.session.chat(text, **self.options)

    def undo(self) -> None:
        """Forget the user's last message, and its reply."""
        messages = self.session.messages
        questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if not questions:
            raise ValueError("There is nothing to undo.")
        if len(questions) == 1:
            self.session.reset()
        else:  # No rollback will do, as a template may have rewritten the reply before.
            str(self.session.chat(messages[: questions[-1]], continue_final_message=True, max_new_tokens=0))


def show_generation(generation: Generation) -> None:
    """Print its text as it comes, and then its speed. A terminal gets control characters spelt out."""
    is_terminal = sys.stdout.isatty()
    try:
        for piece in generation:
            text = _CONTROLS.sub(lambda match: repr(match[0])[1:-1], piece) if is_terminal else piece
            print(text, end="", flush=True)
    except KeyboardInterrupt:
        print(flush=True)
        raise
    print(flush=True)
    print(f"[{generation.stats}; ended by {generation.stop_reason}]", file=sys.stderr)
