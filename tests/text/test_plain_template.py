"""The plain template that goes into a file for LiteRT-LM, rendered here by Jinja."""

import pytest

import torch_lm_utils as tlu
from support.tokenizers import BOS, CHATML, END, add_tokenizer, open_tokenizer
from torch_lm_utils.text.templates.plain_template import plain_template

# As Qwen3's does, it writes the last reply differently from earlier ones.
REWRITING = (
    "{{ bos_token }}{{ strftime_now('%d %b %Y') }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think></think>{% endif %}"
    "{{ m.content | trim }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
CHAT = [
    {"role": "system", "content": ' Be "brief" {{ é }}. '},
    {"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "text", "text": "!\n"}]},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "And?"},
]


def reduced(source, folder):
    original = open_tokenizer(add_tokenizer(folder / "original", chat_template=source))
    plain = plain_template(original.render_chat, source, BOS, [END], "")
    return original, open_tokenizer(add_tokenizer(folder / "plain", chat_template=plain))


@pytest.mark.parametrize("source", [CHATML, REWRITING], ids=["chatml", "rewriting"])
@pytest.mark.parametrize("chat", [CHAT[1:2], CHAT[:2], CHAT], ids=len)
def test_a_prompt_is_the_originals_without_the_start_token(source, chat, tmp_path):
    original, plain = reduced(source, tmp_path)
    assert BOS + plain.render_chat(chat) == original.render_chat(chat)


def test_a_turn_appends_all_that_follows_the_stop_token(tmp_path):
    _, plain = reduced(REWRITING, tmp_path)
    before = plain.render_chat(CHAT[:3], add_generation_prompt=False)
    appended = "\n<|im_start|>user\nAnd?<|im_end|>\n<|im_start|>assistant\n"
    assert plain.render_chat(CHAT) == before + appended
    assert plain.render_chat(CHAT, enable_thinking=False) == before + appended + "<think></think>"


def test_roles_that_it_has_no_text_for_are_refused(tmp_path):
    with pytest.raises(tlu.Error, match="user then tool"):
        reduced(CHATML, tmp_path)[1].render_chat([CHAT[3], {"role": "tool", "content": "7"}])
