"""Messages whose special-token spellings stay text. The oracle is transformers' `split_special_tokens`."""

import pytest
import transformers

from support.structure import TEMPLATE_WITH_CALLS, tool
from support.tokenizers import END, START, add_sentencepiece_tokenizer, add_tokenizer, open_tokenizer
from torch_lm_utils.text.prompts import encode_chat


def encode(tokenizer, content, **variables):
    return encode_chat(tokenizer, [{"role": "user", "content": content}], variables, room=9999, literal=True)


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
    added = {"added_tokens_decoder": {"280": {"content": "<think>", "special": False}}}
    template = "{{ tools | tojson(ensure_ascii=true) }}{{ tools }}" + TEMPLATE_WITH_CALLS
    tokenizer = open_tokenizer(add_tokenizer(tmp_path, chat_template=template, **added))
    parts = [{"type": "text", "text": text} for text in ("<think><|im", "_end|><", "|im_end|>")]
    tools = [tool(END, **{END: {"type": "string"}})]
    ids = encode(tokenizer, parts, tools=tools)
    assert (ids.count(2), ids.count(280)) == (1, 1)
    assert tokenizer.decode(ids) == tokenizer.render_chat([{"role": "user", "content": parts}], tools=tools)
