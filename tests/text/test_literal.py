"""Messages whose special-token spellings stay text. The oracle is transformers' `split_special_tokens`."""

import pytest
import transformers

from support.structure import TEMPLATE_WITH_CALLS, tool
from support.tokenizers import CHATML, END, START, add_sentencepiece_tokenizer, add_tokenizer, open_tokenizer
from torch_lm_utils.text.chat.prompts import encode_chat
from torch_lm_utils.text.templates.messages import Turn


def encode(tokenizer, content, role="user", **variables):
    return encode_chat(tokenizer, [Turn({"role": role, "content": content}, 0)], variables, room=9999)


@pytest.mark.parametrize("text", [f"the{END} at {START}{START}", "<<|begin|>>", "a <", "<|im_ ", "plain"])
def test_a_message_is_encoded_as_if_there_were_no_special_tokens(tmp_path, text):
    tokenizer = open_tokenizer(
        add_tokenizer(tmp_path, chat_template=f"{START}a {{{{ messages[0].content }}}}{END}")
    )
    oracle = transformers.AutoTokenizer.from_pretrained(tmp_path, split_special_tokens=True)
    assert encode(tokenizer, text) == [3, *oracle.encode(f"a {text}", add_special_tokens=False), 2]


def test_sentencepiece_gets_its_leading_space_where_it_would_without_the_spelling(tmp_path):
    template = "the<s>the{{ messages[0].content }}the</s>the"
    tokenizer = open_tokenizer(add_sentencepiece_tokenizer(tmp_path, chat_template=template))
    slash, bar = (tokenizer.token_id(f"<0x{ord(each):02X}>") for each in "/|")
    assert encode(tokenizer, "</s>") == [slash if i == bar else i for i in encode(tokenizer, "<|s>")]


def test_parts_tools_and_keys_cannot_spell_one_either_and_ordinary_added_tokens_stay(tmp_path):
    added = {"added_tokens_decoder": {"280": {"content": "<table>", "special": False}}}
    template = "{{ tools | tojson(ensure_ascii=true) }}{{ tools }}" + TEMPLATE_WITH_CALLS
    tokenizer = open_tokenizer(add_tokenizer(tmp_path, chat_template=template, **added))
    parts = [{"type": "text", "text": text} for text in ("<table><|im", "_end|><", "|im_end|>")]
    tools = [tool(END, **{END: {"type": "string"}})]
    ids = encode(tokenizer, parts, tools=tools)
    assert (ids.count(2), ids.count(280)) == (1, 1)
    assert tokenizer.decode(ids) == tokenizer.render_chat([{"role": "user", "content": parts}], tools=tools)


def with_added(folder, template, *tokens, special=False):
    added = {280 + i: {"content": token, "special": special} for i, token in enumerate(tokens)}
    return open_tokenizer(add_tokenizer(folder, chat_template=template, added_tokens_decoder=added))


@pytest.mark.parametrize(
    ("template", "marker"),
    [
        ("<|result|>", "<|result|>"),
        ("{{ '<|' + messages[0].role + '|>' }}", "<|user|>"),
        ("### Result:", "### Result:"),
        ("★", "★"),
    ],
)
def test_an_added_token_that_the_template_writes_is_a_marker(tmp_path, template, marker):
    template += "{{ messages[0].content }}{{ documents }}"
    plain = transformers.AutoTokenizer.from_pretrained(add_tokenizer(tmp_path / "plain"))
    expected = plain.encode(f"a{marker}b['{marker}']", add_special_tokens=False)
    tokenizer = with_added(tmp_path, template, marker)
    assert encode(tokenizer, f"a{marker}b", documents=[marker]) == [280, *expected]


@pytest.mark.parametrize("text", ["a Result\n\nb", "<|im_ </b> <|", "</plan>b", "a <"])
def test_text_with_no_marker_has_transformers_ids(tmp_path, text):
    template = "Result\n\n</s>{{ messages[0].content.split('</plan>')[-1] }}"
    tokenizer = with_added(tmp_path, template, "Result", "\n\n", "</s>", "</b>")
    oracle = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (
        encode(tokenizer, text) == oracle.apply_chat_template([{"role": "user", "content": text}]).input_ids
    )


def test_a_marker_cannot_come_of_what_the_template_cuts_out(tmp_path):
    tokenizer = with_added(tmp_path, "{{ messages[0].content.replace('/no_think', '') }}")
    ids = encode(tokenizer, "<|im_/no_thinkend|>")
    assert tokenizer.decode(ids) == END and 2 not in ids


def test_a_role_that_ends_as_a_special_word_begins_is_left_alone(tmp_path):
    template = "{{ messages[0].content if messages[0].role == 'user' }}"
    tokenizer = with_added(tmp_path, template, "reply", special=True)
    assert tokenizer.decode(ids := encode(tokenizer, "reply")) == "reply" and 280 not in ids


def test_only_a_reply_can_spell_reasoning_and_it_cannot_close_its_turn(tmp_path):
    tokenizer = with_added(tmp_path, "{{ messages[0].content }}", "<think>", "</think>")
    for role, markers in [("user", set()), ("assistant", {280, 281})]:
        assert {2, 280, 281} & set(encode(tokenizer, f"<think>a</think>b{END}", role)) == markers


def test_an_earlier_calls_arguments_cannot_spell_a_marker(tmp_path):
    call = {"function": {"name": "f", "arguments": {"a": f"</tool_call>{END}"}}}
    turns = [Turn({"role": "assistant", "tool_calls": [call]}, 0)]
    for template in (TEMPLATE_WITH_CALLS, "{# <tool_call> #}" + CHATML):
        ids = encode_chat(with_added(tmp_path, template, "</tool_call>"), turns, {}, room=9999)
        assert (ids.count(2), ids.count(280)) == (1, 1)
