"""A place in the conversation for what `feed` or `generate` added after the last chat."""

from torch_lm_utils.generation.chat.prompt import ChatPrompt
from torch_lm_utils.text.chat.conversation import Conversation
from torch_lm_utils.text.chat.prompts import encode_prompt


def with_fed_text(prompt: ChatPrompt) -> ChatPrompt:
    """`prompt` itself, unless it would discard such tokens.

    They go on with the reply that they follow. If there is none, they come before the user's words.
    """
    template, conversation, message = prompt.template, prompt.conversation, prompt.message
    log, end, length = template.sequence.log, conversation.end, template.sequence.length
    if length <= max(end, prompt.shared):
        return prompt
    tokenizer, fed = template.tokenizer, log.tokens[end:]
    last = conversation[-1] if conversation and conversation[-1].end == end else None
    if isinstance(message, str) and not any(position >= end for position in log.rows):
        if last is None:
            bos = encode_prompt(tokenizer, "", after=(), room=length)
            words = fed[len(bos) :] if fed[: len(bos)] == bos else fed
            if tokenizer._literal.markers.keys().isdisjoint(words):
                joined = f"{tokenizer.decode(words)}\n\n{message}" if words else message
                return ChatPrompt(
                    template, Conversation(conversation, length, conversation.abridgement), joined
                )
        elif set(tokenizer.eos_token_ids).isdisjoint(fed):
            is_reply = last.message.get("role") == "assistant"
            turns, start = (conversation[:-1], last.start) if is_reply else (conversation, end)
            if start is not None:
                unanswered = Conversation(turns, start, conversation.abridgement)
                text = tokenizer.decode(log.tokens[start:])
                return ChatPrompt(template, unanswered.replied(text, None, length, continues=False), message)
    raise ValueError(
        f"The session's last {len(fed):,} tokens were fed or generated outside a chat, whose template "
        f"has no place for them. Drop them with rollback({len(fed)}), and put their text in a message."
    )
