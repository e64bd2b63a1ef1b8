"""Messages, and replies with a given text."""

from support.parity import scripted


def saying(model, text):
    """The options that make a tiny model, or a session of one, say `text` and end."""
    return {"logits_processor": scripted([*model.tokenizer.encode(text, add_special_tokens=False), 2])}


def turn(role, content):
    return {"role": role, "content": content}
