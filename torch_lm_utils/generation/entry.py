"""Where `Session.chat` and `Session.generate` lead. Each makes a `Request`, and computes nothing yet."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from torch_lm_utils.arguments import token_ids
from torch_lm_utils.generation.chat.fed_text import with_fed_text
from torch_lm_utils.generation.chat.prompt import ChatPrompt
from torch_lm_utils.generation.chat.template import ChatArguments, Template
from torch_lm_utils.generation.generation import Generation
from torch_lm_utils.generation.request import Request
from torch_lm_utils.generation.session_core import SessionCore
from torch_lm_utils.sequence.placeholders import Media, media_rows, place_rows, placeholder_ids
from torch_lm_utils.text.chat.prompts import encode_prompt


def chat(session: SessionCore, arguments: ChatArguments, options: Mapping[str, Any]) -> Generation:
    """Tokenize the whole conversation. The cache holds its `shared` prefix, so only the rest will be run."""
    with session.transaction() as sequence:
        template = Template(sequence, arguments, options, session.pictures)
        prompt = with_fed_text(ChatPrompt(template, session.conversation, arguments.message))
        generation = Generation(Request(sequence, prompt.shared, prompt.inputs, options, prompt.reply_form))
        session.remember(generation, prompt)  # So that the reply joins the conversation.
        return generation


def generate(
    session: SessionCore,
    prompt: str | Sequence[int] | Tensor,
    media: Media,
    placeholder_id: int | None,
    options: Mapping[str, Any],
) -> Generation:
    """The same with no template: the prompt follows all that the session holds."""
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | Mapping):
        raise TypeError("A prompt is one text or its ids. Use chat for messages, or else generate_batch.")
    with session.transaction() as sequence:
        if isinstance(prompt, str):
            assets, before = sequence.log.binding.assets, sequence.log.tokens
            room = sequence.settings.limit - sequence.length
            prompt = encode_prompt(assets.tokenizer, prompt, after=before, room=room) if prompt else []
        placeholders = placeholder_ids(sequence, placeholder_id)
        ids = token_ids(prompt, sequence.weights.vocab_size, placeholders)
        if not ids and not sequence.length:
            raise ValueError("The prompt is empty, and the session holds nothing to continue.")
        inputs = place_rows(ids, placeholders, media_rows(media, sequence.backend, sequence.weights))
        generation = Generation(Request(sequence, sequence.length, inputs, options))
        session.remember(generation)
        return generation
