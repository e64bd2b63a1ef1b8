"""Training examples, and the loss that transformers gives for them."""

import random

import torch

from support.chats import turn

_NAMES = "Ana Bo Carla Dev Emil Fatima Gus Hana Ivo Jun Kofi Lena Mia Noor Omar Pia Raj Sara Tom Uma"
_THINGS = "chairs lamps pencils mugs towels candles plates brushes baskets notebooks pillows spoons"
_COLOURS = "red green blue yellow black white grey purple"
_REQUESTS = (
    "Please order {count} {colour} {things} for {name}.",
    "{name} needs {count} {colour} {things}.",
    "Can you get {count} {things} for {name}? They should be {colour}.",
    "Hello, this is {name}. I would like {colour} {things}, {count} of them.",
    "We are out of {colour} {things}. Send {name} {count} more.",
)


def chat(*texts, **fields):
    """An example in which the user and the assistant take turns. A dict stands for itself."""
    roles = ("user", "assistant")
    messages = [turn(roles[i % 2], text) if isinstance(text, str) else text for i, text in enumerate(texts)]
    return {"messages": messages, **fields}


def orders(count, seed=0):
    """Different requests in plain words, each with a reply in a fixed format."""
    generator, examples = random.Random(seed), {}
    while len(examples) < count:
        name, things, colour = (generator.choice(words.split()) for words in (_NAMES, _THINGS, _COLOURS))
        number = generator.randint(2, 40)
        request = generator.choice(_REQUESTS).format(name=name, things=things, colour=colour, count=number)
        reply = f"ORDER | item: {things} | colour: {colour} | count: {number} | for: {name}"
        examples[reply] = chat(request, reply)
    return list(examples.values())


def reference_loss(model, pairs):
    """The mean loss of a transformers or PEFT model over the replies of `(prompt ids, reply ids)` pairs."""
    total = 0
    for prompt, reply in pairs:
        logits = model(input_ids=torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
        total = total + torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="sum")
    return total / sum(len(reply) for _, reply in pairs)


def chatml_pairs(tokenizer, examples):
    """Such pairs for examples of one reply, from a transformers tokenizer whose turns end with its EOS."""
    return [
        (
            tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False),
            tokenizer.encode(reply["content"] + tokenizer.eos_token, add_special_tokens=False),
        )
        for *prompt, reply in (example["messages"] for example in examples)
    ]
