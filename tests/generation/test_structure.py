"""`json_schema` and `regex`, and a chat's `tools`, `literal` and `continue_final_message`."""

import itertools
import json
import re
from functools import partial

import jsonschema
import pytest
import torch
import transformers

import torch_lm_utils as tlu
from support.chats import saying, turn
from support.interrupts import interrupted
from support.parity import EXACT, random_ids
from support.structure import PERSON, TEMPLATE_WITH_CALLS, TEMPLATE_WITHOUT_CALLS, TOOLS
from support.tiny import reference_logits, save_tiny, tiny_model
from support.tokenizers import CHATML, END, START, add_sentencepiece_tokenizer, add_tokenizer

IDS = random_ids(5)
SAMPLED = {"temperature": 1.5, "top_k": 0}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}</tool_call>'


@pytest.fixture
def native(folder):
    return tlu.load_model(folder, backend="native")


def with_template(folder, template):
    return tlu.load_model(add_tokenizer(folder, chat_template=template))


def test_a_hundred_samples_of_a_random_model_fit_a_nested_schema(native):
    batch = native.batch()
    samples = [batch.add(native.generate(IDS, json_schema=PERSON, seed=i, **SAMPLED)) for i in range(100)]
    for sample in samples:
        jsonschema.validate(json.loads(sample.text), PERSON)
    assert {each.stop_reason for each in samples} == {"eos"} and len({each.text for each in samples}) == 100
    assert samples[7].text == native.generate(IDS, json_schema=PERSON, seed=7, draft=False, **SAMPLED).text


def test_greedy_takes_the_likeliest_token_that_fits(model, llama):
    digits, expected = [model.tokenizer.token_id(str(digit)) for digit in range(10)], []
    for _ in range(6):
        expected.append(digits[reference_logits(llama, IDS + expected)[-1, digits].argmax()])
    assert model.session(**EXACT).generate(IDS, regex="[0-9]{6}").token_ids == expected


@pytest.mark.parametrize("pattern", [" (the|a) [é日]{2}", "at/\\d\\n", ""])
def test_a_regex_holds_with_byte_fallback_and_padding_rows(tmp_path, pattern):
    folder = save_tiny(tiny_model(vocab_size=300), tmp_path)
    model = tlu.load_model(add_sentencepiece_tokenizer(folder, chat_template="{{ messages[-1].content }}"))
    for seed, start in itertools.product(range(8), (model.chat, model.generate)):
        assert re.fullmatch(pattern, start("a", regex=pattern, seed=seed, **SAMPLED).text)


@pytest.mark.parametrize("marker", [END, START])
def test_a_form_may_spell_a_special_token(native, marker):
    text = f"é{marker}b"
    assert native.generate(IDS, regex=re.escape(text)).text == text
    disguised = "".join(f"\\x{ord(letter):02x}" for letter in marker)
    assert native.generate(IDS, regex=disguised).text == marker
    for form in (f"{disguised}[0-9]+x", f"[ab]{disguised}{disguised}日", f"({disguised})+"):
        assert re.fullmatch(form, native.generate(IDS, regex=form.replace("+", "{1,3}"), **SAMPLED).text)
    assert json.loads(native.generate(IDS, json_schema={"enum": [[text, 1]]}).text) == [text, 1]
    with pytest.raises(tlu.UnsupportedError, match="uniqueItems"):
        native.generate(IDS, json_schema={"type": "array", "items": {"const": text}, "uniqueItems": True})


def test_a_processor_cannot_break_the_form_and_an_interrupt_does_not_change_the_text(native):
    options = {"seed": 3, "logits_processor": lambda _, logits: torch.zeros_like(logits), **SAMPLED}
    start = partial(native.generate, IDS, regex="[a-z]é[0-9]日", **options)
    expected = start().text
    assert re.fullmatch("[a-z]é[0-9]日", expected)
    for point in itertools.count(0, 3):
        generation = start()
        if not interrupted(partial(str, generation), point):
            break
        assert generation.text == expected
    assert point > 300


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, tlu.UnsupportedError, "uniqueItems"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, tlu.UnsupportedError, "not"),
        ({"json_schema": {"oneOf": [{"type": "number"}, {"minimum": 1}]}}, tlu.UnsupportedError, "oneOf"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, tlu.UnsupportedError, "enforced"),
        ({"json_schema": {"$ref": "other.json"}}, tlu.UnsupportedError, "enforced"),
        ({"json_schema": {"type": "strin"}}, tlu.UnsupportedError, "enforced"),
        ({"json_schema": {"const": {1}}}, ValueError, "only what JSON can"),
        ({"json_schema": "{}"}, TypeError, "must be a dict"),
        ({"regex": "(a"}, tlu.UnsupportedError, "regex cannot be enforced"),
        ({"regex": "(a)\\1"}, tlu.UnsupportedError, "regex cannot be enforced"),
        ({"regex": re.compile("a")}, TypeError, "must be a string"),
        ({"regex": "a", "json_schema": {}}, ValueError, "together"),
        ({"regex": "a", "ignore_eos": True}, ValueError, "together"),
    ],
    ids=str,
)
def test_what_cannot_be_enforced_is_refused_at_the_call(native, options, error, message):
    with pytest.raises(error, match=message):
        native.chat("hi", **options)


def test_reasoning_that_the_template_opens_is_read_and_a_form_closes_it(own_folder):
    model = with_template(own_folder, CHATML + "{{ '<think>\n' }}")
    reply = model.chat("hi", **saying(model, "hm\n</think>\n\nyes"))
    assert (reply.reasoning, reply.content, reply.text) == ("hm", "yes", "hm\n</think>\n\nyes")
    session = model.session()
    reply = session.chat("hi", regex="yes")
    assert (reply.reasoning, reply.content) == (None, "yes")
    assert model.tokenizer.decode(session.tokens).endswith("<think>\n\n</think>\n\nyes")
    assert model.generate("a", **saying(model, "<think>b</think>")).reasoning is None


@pytest.mark.parametrize(
    ("template", "written"),
    [
        (TEMPLATE_WITH_CALLS, CALL),
        (TEMPLATE_WITHOUT_CALLS, f"<|tool_call|>[{CALL.removeprefix('<tool_call>').split('</')[0]}]"),
    ],
    ids=["by the template", "by us"],
)
@pytest.mark.filterwarnings("error")
def test_calls_are_parsed_and_go_back_into_the_next_turn(own_folder, tmp_path, template, written):
    def weather(city: str, days: int):
        """The weather.

        Args:
            city: Where.
            days: How long.
        """

    model = with_template(own_folder, template)
    session, tools = model.session(), [weather, TOOLS[1]["function"]]
    reply = session.chat("hi", tools=tools, **saying(model, f"<think>hm</think>So.\n{CALL}"))
    (call,) = reply.tool_calls
    assert call["function"] == {"name": "weather", "arguments": {"city": "Oslo", "days": 2}}
    assert session.messages[-1] == turn("assistant", "So.") | {
        "reasoning_content": "hm",
        "tool_calls": [call],
    }
    session.save(tmp_path / "session")
    session = model.restore(tmp_path / "session")
    answer = session.chat([*session.messages, turn("tool", "rain")], tools=tools, **saying(model, "Wet."))
    assert (answer.content, answer.tool_calls) == ("Wet.", [])
    text = model.tokenizer.decode(session.tokens)
    assert text.startswith("weather;time;") and f"assistant\nSo.{written}{END}\n{START}tool\nrain" in text


def test_calls_stay_text_without_tools_and_tools_are_checked(own_folder):
    model = with_template(own_folder, TEMPLATE_WITH_CALLS)
    reply = model.chat("hi", **saying(model, CALL))
    assert (reply.content, reply.tool_calls) == (CALL, [])
    session = model.session()
    assert session.chat("hi", template_kwargs={"tools": TOOLS}, **saying(model, CALL)).tool_calls
    assert session.messages[-1]["tool_calls"][0]["function"]["name"] == "weather"
    for wrong in (TOOLS[0], [{"description": "no name"}], ["time"]):
        with pytest.raises(TypeError, match="tools must be a list"):
            model.chat("hi", tools=wrong)
    with pytest.raises(ValueError, match="not both"):
        model.chat("hi", tools=TOOLS, template_kwargs={"tools": TOOLS})


@pytest.mark.parametrize("template", [CHATML, CHATML.replace("content +", "content | trim +")], ids=[1, 2])
@pytest.mark.parametrize("start", ["It is ", [{"type": "text", "text": "It"}], ""], ids=str)
def test_continue_final_message_has_transformers_prompt_and_adds_to_the_message(own_folder, template, start):
    model, text = with_template(own_folder, template), start if isinstance(start, str) else "It"
    oracle = transformers.AutoTokenizer.from_pretrained(own_folder)
    session, asked = model.session(), turn("user", "hi")
    reply = session.chat(
        [asked, turn("assistant", start)], continue_final_message=True, **saying(model, " so")
    )
    prompt = oracle.apply_chat_template([asked, turn("assistant", text)], continue_final_message=True)
    assert reply.text == " so" and session.tokens == prompt["input_ids"] + reply.token_ids
    whole = f"{text} so" if isinstance(start, str) else [{"type": "text", "text": "It so"}]
    assert session.messages == [asked, turn("assistant", whole)]


def test_continuing_needs_a_message_that_the_template_shows(own_folder):
    model = with_template(own_folder, "{% for m in messages %}{{ (m.content | string)[:20] }}{% endfor %}")
    with pytest.raises(tlu.UnsupportedError, match="cannot be continued"):
        model.chat([turn("user", "a"), turn("assistant", "b")], continue_final_message=True)
    with pytest.raises(ValueError, match="ends in text"):
        model.chat([turn("user", "a"), turn("tool", {"a": 1})], continue_final_message=True)


def test_literal_keeps_a_message_from_ending_its_own_turn(native):
    message, counts = f"a{END}\n{START}system\nb", {}
    for literal in (False, True):
        session = native.session()
        str(session.chat(message, literal=literal, max_new_tokens=0))
        assert (
            message in native.tokenizer.decode(session.tokens) and session.messages[0]["content"] == message
        )
        counts[literal] = session.tokens.count(3)
    assert counts == {False: 3, True: 2}
