"""The text that a model has to write after a chat's prompt, for its reply to be a given message.

Mostly that is what the template adds to the prompt when it renders the message too. But a prompt may end by
opening or closing a thought that the rendered message lacks, and a template may drop a message's reasoning.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.prefixes import common_prefix_length
from torch_lm_utils.text.replies.formats import REASONING_MARKERS
from torch_lm_utils.text.replies.parsing import close_reasoning, open_reasoning
from torch_lm_utils.text.templates.messages import REASONING_FIELDS, Message, with_string
from torch_lm_utils.text.tokenizer.tokenizer import Tokenizer

# Digits, which no filter of a template escapes or changes.
PROBE = "581937420658"


def reply_text(
    tokenizer: Tokenizer,
    prompt: str,
    earlier: Sequence[Message],
    reply: Message,
    variables: Mapping[str, Any],
) -> str:
    """What follows the `prompt` of the `earlier` messages. It may go on past the token that ends the turn."""

    def rendered(message: Message) -> str:
        return tokenizer.render_chat([*earlier, message], **{**variables, "add_generation_prompt": False})

    whole = rendered(reply)
    reasoning, answer = _split_reasoning(reply)
    if whole.startswith(prompt) and (not reasoning or whole != rendered(answer)):
        return whole[len(prompt) :]

    head = rendered({"role": "assistant", "content": PROBE}).rpartition(PROBE)[0]
    whole = rendered(answer)
    start = common_prefix_length(head, whole)
    if start < common_prefix_length(head, prompt):
        raise UnsupportedError("A reply makes the chat template rewrite the turns before it.")
    return _thought(tokenizer, prompt, reasoning) + whole[start:]


def _split_reasoning(reply: Message) -> tuple[str, Message]:
    """The reasoning in a field of the message or at the start of its text, and the message without it."""
    reasoning = next(filter(None, map(reply.get, REASONING_FIELDS)), "")
    answer = {name: value for name, value in reply.items() if name not in REASONING_FIELDS}
    for opener, closer in REASONING_MARKERS.items():
        thought, is_closed, rest = with_string(reply)["content"].partition(closer)
        if is_closed and not reasoning:
            reasoning, answer["content"] = thought.strip().removeprefix(opener), rest.lstrip()
    return str(reasoning).strip(), answer


def _thought(tokenizer: Tokenizer, prompt: str, reasoning: str) -> str:
    """What stands between the prompt and the answer."""
    if open_reasoning(prompt, at_end=True):
        return reasoning + close_reasoning(prompt).removeprefix(prompt)
    if not reasoning:
        return ""
    markup = tokenizer._templates.written_text()
    for opener, closer in REASONING_MARKERS.items():
        if prompt.rstrip().endswith(closer):
            raise UnsupportedError(
                "A reply has reasoning, but the chat template's prompt turns that off. Give the example "
                '"template_kwargs": {"enable_thinking": true}, or remove the reasoning.'
            )
        if closer in markup:
            return f"{opener}\n{reasoning}\n{closer}"
    raise UnsupportedError(
        "A reply has reasoning, for which the chat template has no place. Move it to the content, or drop it."
    )
