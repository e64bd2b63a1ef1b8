"""A tiny SmolVLM with its processor's files, and pictures to show it."""

import json

import numpy as np
from PIL import Image

from support.tiny import save_tiny, tiny_model
from support.tokenizers import add_tokenizer

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}:"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_tiny_vlm(folder, family="idefics3"):
    """Gives transformers' model. A tile has 8 x 8 pixels and 4 rows, and a picture up to 2 x 2 tiles."""
    oracle = tiny_model(family, vocab_size=290, image_token_id=4, max_position_embeddings=600)
    markers = ["<fake_token_around_image>", "<end_of_utterance>"]
    add_tokenizer(
        save_tiny(oracle, folder), chat_template=TEMPLATE, add_bos=False, additional_special_tokens=markers
    )
    name = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}[family]
    sizes = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}}
    files = {
        "preprocessor_config.json": {"image_processor_type": f"{name}ImageProcessor", **sizes},
        "processor_config.json": {"processor_class": f"{name}Processor", "image_seq_len": 4},
    }
    for name, fields in files.items():
        (folder / name).write_text(json.dumps(fields))
    return oracle


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def asking(text, *pictures, **options):
    """A user's message."""
    parts = [{"type": "image", "image": picture, **options} for picture in pictures]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}
