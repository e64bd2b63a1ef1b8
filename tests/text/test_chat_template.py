import json
import pickle
import sys
import time
from itertools import count
from typing import Literal

import pytest
from transformers import AutoTokenizer

import torch_lm_utils as tlu
from support.tokenizers import CHATML, add_tokenizer, open_tokenizer
from torch_lm_utils.text.templates import sandbox as template_sandbox

CHAT = [
    {"role": "system", "content": "Be <brief> & {{ kind }}, café."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "<think>hm</think> Hi", "reasoning": "hm", "tool_calls": None},
    {"role": "user", "content": "{% raw %}"},
]
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"name": "é<", "arguments": {"b": 1, "a": 2}}]
PARTS_ONLY = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}"
    "{% endfor %}\n{% endfor %}"
)


def render(folder, template, messages=CHAT, **variables):
    return open_tokenizer(add_tokenizer(folder, chat_template=template)).render_chat(messages, **variables)


def reference(folder, messages=CHAT, **variables):
    variables = {"add_generation_prompt": True, "tokenize": False} | variables
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, **variables)


@pytest.mark.parametrize("variables", [{}, {"add_generation_prompt": False, "tools": TOOLS, "think": True}])
@pytest.mark.parametrize(
    "template",
    [
        CHATML,
        "{{ messages | tojson(sort_keys=true) }}{{ tools | tojson(indent=2) }}{{ documents }}{{ think }}",
        "{{ strftime_now('%Y') }} {{ eos_token }} {{ pad_token is defined }} {{ '-' * 3 }} {{ 2 ** 3 }}",
        "{{ 'a' | center(9) }}{{ 'a\nb' | indent(width=2) }}{{ '%3d %s' % (1, 'a') }}{{ 7 % 4 }}{{ 2 * [1] }}"
        "{{ messages | map(attribute='role') | join(', ') | replace('s', '') | wordwrap(9) }}"
        "{{ '-'.join(messages | map(attribute='role')) }}{{ '{:>{}} 20240101'.format('a', 4) }}"
        "{{ '7'.zfill(3) }}"
        "{{ range(5) | batch(2, 0) | list }}{{ '%s' | format(10 ** 12) }}{{ 'a\tb'.expandtabs() }}",
        "{% for m in messages %}\n  {% if loop.first %}{% continue %}{% endif %}\n"
        "  {{ m.content.split('</think>')[-1] }}\n  {% if loop.index > 2 %}{% break %}{% endif %}\n"
        "{% endfor %}\n",
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ messages[x].content }}{% endgeneration %}{{ x }}",
        "{% macro show(m) %}[{{ m.content }}]{% endmacro %}{% set ns = namespace(text='') %}"
        "{% for m in messages[::-1] %}{% set ns.text = ns.text ~ show(m) %}{% endfor %}{{ ns.text }}",
        [
            {"name": "default", "template": CHATML},
            {"name": "tool_use", "template": "{{ tools[0].name }}{{ think }}" + CHATML},
        ],
    ],
)
def test_equals_transformers(tmp_path, template, variables):
    if isinstance(template, str):
        template += "{{ tools }}{{ think }}" + CHATML
    assert render(tmp_path, template, **variables) == reference(tmp_path, **variables)


def test_ids_have_the_templates_bos_alone(tmp_path):
    ids = open_tokenizer(add_tokenizer(tmp_path)).apply_chat_template(CHAT)
    assert ids == reference(tmp_path, tokenize=True).input_ids


def test_a_tokenizer_that_has_been_used_can_be_pickled(tmp_path):
    tokenizer = open_tokenizer(add_tokenizer(tmp_path))
    tokenizer.render_chat(CHAT)
    assert pickle.loads(pickle.dumps(tokenizer)).render_chat(CHAT) == reference(tmp_path)


def test_the_three_places_of_a_template(tmp_path):
    with pytest.raises(tlu.UnsupportedError, match="no chat template"):
        render(tmp_path, None)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "processor" + CHATML}))
    assert render(tmp_path, None).startswith("processor")
    assert render(tmp_path, "config" + CHATML) == reference(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(CHATML + "\nfile\n")
    clean = reference(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(CHATML + "\nfile\n", "utf-8-sig", newline="\r\n")
    assert render(tmp_path, "config" + CHATML) == clean


def test_a_string_reaches_a_template_that_expects_parts(tmp_path):
    picture = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}
    ours = render(tmp_path, PARTS_ONLY, [{"role": "system", "content": "Look."}, picture])
    assert ours == reference(
        tmp_path, [{"role": "system", "content": [{"type": "text", "text": "Look."}]}, picture]
    )


def test_text_parts_reach_a_template_that_expects_a_string(tmp_path):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    for template in (CHATML, "{{ messages[0].content }}"):
        assert render(tmp_path, template, [{"role": "user", "content": parts}]) == reference(tmp_path, HELLO)


def only_with_system(name):
    return f"{{% if messages[0].role == 'system' %}}{{{{ {name} }}}}{{% endif %}}{CHATML}"


def test_documents_that_would_vanish_are_refused(tmp_path):
    for template in (CHATML, only_with_system("documents")):
        assert render(tmp_path, template, HELLO, documents=[]) == reference(tmp_path, HELLO)
        with pytest.raises(tlu.UnsupportedError, match="leaves out the documents"):
            render(tmp_path, template, HELLO, documents=TOOLS)
    assert render(tmp_path, template, documents=TOOLS) == reference(tmp_path, documents=TOOLS)


def test_tools_with_no_place_go_into_the_system_message(tmp_path):
    listed = '\n{"name": "é<", "arguments": {"b": 1, "a": 2}}\n'
    for template in (CHATML, only_with_system("tools")):
        assert render(tmp_path, template, HELLO, tools=[]) == reference(tmp_path, HELLO)
        system, user, _ = render(tmp_path, template, HELLO, tools=TOOLS).split("<|im_end|>")
        assert listed in system.partition("<|im_start|>system\n")[2] and user.endswith("user\nHello")
    assert render(tmp_path, template, tools=TOOLS) == reference(tmp_path, tools=TOOLS)
    text = render(tmp_path, REFUSES_SYSTEM, CHAT[:2], tools=TOOLS)
    assert text.index("user\n" + CHAT[0]["content"]) < text.index(listed) < text.index("Hello")


def test_calls_and_results_with_no_place_become_text(tmp_path):
    call = f"<tool_call>\n{json.dumps(TOOLS[0], ensure_ascii=False)}\n</tool_call>"
    results = [{"role": "tool", "content": content} for content in ("rain", {"mm": 3})]
    responses = '<tool_response>\nrain\n</tool_response>\n\n<tool_response>\n{"mm": 3}\n</tool_response>'
    written = [{"role": "assistant", "content": f"{call}\n{call}"}, {"role": "user", "content": responses}]
    assert render(tmp_path, CHATML, [*HELLO, CALLING, *results]) == reference(tmp_path, [*HELLO, *written])


@pytest.mark.parametrize(
    ("ending", "effort", "expected"),
    [
        ("{{ reasoning_effort }}", "low", "low"),
        ("{{ enable_thinking }}", "low", "True"),
        ("{{ enable_thinking }}", "none", "False"),
        ("", "high", ""),
        ("", "none", ""),
        ("{{ '<think>\n' }}", "none", "<think>\n\n</think>\n\n"),
        ("{# </think> #}", "none", "<think>\n\n</think>\n\n"),
    ],
    ids=count(),
)
def test_reasoning_effort_reaches_the_template_or_its_switch(tmp_path, ending, effort, expected):
    text = render(tmp_path, CHATML + ending, HELLO, reasoning_effort=effort)
    assert text.rpartition("assistant\n")[2] == expected


@pytest.mark.parametrize(
    ("template", "part"),
    [
        (CHATML, {"type": "image"}),
        ("{{ messages[0].content }}", {"type": "input_audio", "input_audio": {"data": "AA=="}}),
        (PARTS_ONLY, {"type": "image_url", "image_url": {"url": "cat.png"}}),
        ("{% for p in messages[0].content %}{{ p.text }};{% endfor %}", {"type": "video"}),
        ("{{ messages[0].content[0].text }}", {"type": "text", "text": "And this."}),
    ],
)
def test_a_part_that_would_vanish_is_refused(tmp_path, template, part):
    with pytest.raises(tlu.UnsupportedError, match=f"the '{part['type']}' part of message 0"):
        render(tmp_path, template, [{"role": "user", "content": [{"type": "text", "text": "Look."}, part]}])


@pytest.mark.filterwarnings("error")
def test_what_a_template_trims_on_purpose_is_no_omission(tmp_path):
    thought = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": ""}]
    messages = [{"role": "system", "content": " "}, *HELLO, {"role": "assistant", "content": thought}, *HELLO]
    assert render(tmp_path, PARTS_ONLY, messages) == "system:  user: Helloassistant: user: Hello"
    template = "{% if think is false %}No.{% endif %}" + CHATML
    assert render(tmp_path, template, think=True) == reference(tmp_path)


@pytest.mark.parametrize(
    ("template", "thought"),
    [
        (CHATML, {"type": "thinking", "text": "hm"}),
        (
            "{% for m in messages %}{{ (m.content | map(attribute='text') | join).split('</think>')[-1] }}"
            "{% endfor %}",
            {"type": "text", "text": "<think>hm</think>"},
        ),
    ],
)
def test_earlier_reasoning_in_a_part_is_neither_refused_nor_shown(tmp_path, template, thought):
    reply = {"role": "assistant", "content": [thought, {"type": "text", "text": "Hi"}]}
    text = render(tmp_path, template, [*HELLO, reply, *HELLO])
    assert "Hi" in text
    assert "hm" not in text


def conversation(text):
    """From words such as "user:Hello", with a blank line for each "+"."""
    pairs = (word.replace("+", "\n\n").split(":") for word in text.split())
    return [{"role": role, "content": content} for role, content in pairs]


def leaving_out(condition):
    return CHATML.replace("in messages %}", f"in messages %}}{{% if not ({condition}) %}}").replace(
        "{% endfor %}", "{% endif %}{% endfor %}"
    )


NO_SYSTEM = leaving_out("message.role == 'system'")
FIRST_SYSTEM = leaving_out("message.role == 'system' and not loop.first")
REFUSES_SYSTEM = "{{ raise_exception('No') if 'system' in messages | map(attribute='role') }}" + CHATML


@pytest.mark.parametrize(
    ("template", "given", "placed"),
    [
        (CHATML, "system:A user:B system:C user:D", "system:A user:B system:C user:D"),
        (NO_SYSTEM, "system:A user:B assistant:C user:D", "user:A+B assistant:C user:D"),
        (NO_SYSTEM, "system:user user:user", "user:user+user"),
        (REFUSES_SYSTEM, "system:A system:B user:C", "user:A+B+C"),
        (FIRST_SYSTEM, "system:A system:B user:C", "system:A+B user:C"),
        (FIRST_SYSTEM, "system:A user:B assistant:C system:D user:E", "system:A user:B assistant:C user:D+E"),
        (FIRST_SYSTEM, "user:A system:B", "user:A+B"),
        (FIRST_SYSTEM, "user:A assistant:B system:C", "user:A assistant:B user:C"),
        (leaving_out("message.role == 'developer'"), "developer:A user:B", "system:A user:B"),
    ],
    ids=count(),
)
def test_a_system_message_with_no_place_is_joined_to_another(tmp_path, template, given, placed):
    assert render(tmp_path, template, conversation(given)) == reference(tmp_path, conversation(placed))


def test_a_system_message_is_joined_to_a_message_with_parts(tmp_path):
    template = PARTS_ONLY.replace("in messages", "in messages if m.role != 'system'")
    picture = {"role": "user", "content": [{"type": "image"}]}
    assert render(tmp_path, template, [*conversation("system:Look."), picture]) == "user: Look.\n\n<image>"


CALLING = {"role": "assistant", "content": "", "tool_calls": [{"function": TOOLS[0]}, {"function": TOOLS[0]}]}


@pytest.mark.parametrize(
    ("template", "messages", "named"),
    [
        (
            leaving_out("message.role == 'tool'"),
            conversation("user:A tool:A"),
            "text of message 1, .* 'tool'",
        ),
        (leaving_out("loop.index == 3"), conversation("user:A tool:B tool:B"), "text of message 2"),
        (leaving_out("loop.last"), [*HELLO, {"role": "tool", "content": {"a": 1}}], "data of message 1"),
        ("{{ messages[-1].content }}", conversation("user:A assistant:B user:C"), "text of message 0"),
        (CHATML + "{# tool_calls #}", [*HELLO, CALLING], "a tool call of message 1"),
        (CHATML + "{{ (messages[-1].tool_calls or [0])[0] }}", [*HELLO, CALLING], "a tool call of message 1"),
        (NO_SYSTEM, conversation("system:A"), "whose role is 'system'"),
    ],
    ids=count(),
)
def test_a_message_or_a_call_that_would_vanish_is_refused(tmp_path, template, messages, named):
    with pytest.raises(tlu.UnsupportedError, match=named):
        render(tmp_path, template, messages)


def test_calls_are_written_for_a_template_that_names_their_marker_and_has_no_place_for_them(tmp_path):
    written = '<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]'
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]}
    text = render(tmp_path, "{# <|tool_call|> #}" + CHATML, [*HELLO, called])
    assert text == reference(tmp_path, [*HELLO, {"role": "assistant", "content": written}])


def test_an_unused_variable_is_refused_unless_it_asks_for_nothing(tmp_path):
    assert render(tmp_path, CHATML, enable_thinking=False, mood=None) == reference(tmp_path)
    for template, variables in [
        (CHATML, {"enable_thinkng": False}),
        (CHATML, {"enable_thinking": True}),
        (CHATML + "<think>", {"enable_thinking": False}),
    ]:
        with pytest.raises(tlu.UnsupportedError, match="no use for enable_think"):
            render(tmp_path, template, **variables)


def forecast(city: str, days: list[int] | None = None, unit: Literal["C", "F"] = "C") -> str:
    """Tells the weather.

    Args:
        city: Where.
        days: How far ahead.
        unit: Of the temperature.
    """


def test_a_function_in_tools_becomes_its_schema(tmp_path, monkeypatch):
    template, tools = "{{ tools }}" + CHATML, [forecast, *TOOLS]
    assert render(tmp_path, template, tools=tools) == reference(tmp_path, tools=tools)
    with pytest.raises(ValueError, match="docstring"):
        render(tmp_path, template, tools=[lambda city: city])
    with pytest.raises(TypeError, match="even for one function"):
        render(tmp_path, template, tools=forecast)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(tlu.UnsupportedError, match="pip install"):
        render(tmp_path, template, tools=tools)


def test_a_long_conversation_can_be_edited_by_its_template(tmp_path):
    template = (
        "{{ messages[0].content | replace('<think>', '') | replace('\n', '\r\n') | indent(4) | tojson }}"
    )
    messages = [{"role": "user", "content": "A line of text, and no more.\n" * 150_000}]
    assert render(tmp_path, template, messages) == reference(tmp_path, messages)


@pytest.mark.parametrize(
    ("messages", "error"),
    [
        ("Hello", TypeError),
        ([], ValueError),
        (["Hello"], TypeError),
        ([{"content": "Hello"}], ValueError),
        ([{"role": "user", "text": "Hello"}], ValueError),
        ([{"role": "user", "content": 5}], TypeError),
        ([{"role": "user", "content": ["Hello"]}], TypeError),
    ],
)
def test_bad_messages_are_refused(tmp_path, messages, error):
    with pytest.raises(error, match="message"):
        render(tmp_path, CHATML, messages)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "refuses this conversation: Roles must alternate"),
        ("\n{% if %}", "not valid Jinja at line 2"),
        (7, "must be a text"),
        ([{"name": "rag", "template": "x"}], "no chat template is named 'default'"),
        ("{{ missing.field }}", "'missing' is undefined"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "seconds"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% macro f(n) %}{{ f(n - 1) + f(n - 1) if n }}{% endmacro %}{{ f(40) }}", "seconds"),
        ("{{ 'x' * 2 ** 25 }}", "longer than"),
        ("{{ lipsum(10 ** 8) }}", "'lipsum' is undefined"),
        ("{% set x = 'x' * 10 ** 6 %}{% for a in range(99999) %}{{ x }}{% endfor %}", "longer than"),
        (
            "{% set n = namespace(x='x') %}{% for a in range(60) %}{% set n.x = n.x ~ n.x %}{% endfor %}",
            "longer than",
        ),
    ],
)
def test_faulty_and_runaway_templates_give_our_errors(tmp_path, monkeypatch, template, cause):
    if cause == "seconds":
        monkeypatch.setattr(template_sandbox, "MAX_SECONDS", 0.05)
    with pytest.raises(tlu.Error, match=cause):
        render(tmp_path, template)


def test_time_that_a_template_spends_waiting_does_not_count(monkeypatch):
    monkeypatch.setattr(template_sandbox, "MAX_SECONDS", 0.2)
    template, _ = template_sandbox.compile_template("{% set nothing = sleep(0.3) %}done")
    assert template_sandbox.render_template(template, {"sleep": time.sleep}) == "done"
