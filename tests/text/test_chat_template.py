import json
import pickle

import pytest
from transformers import AutoTokenizer

import torch_lm_utils as tlu
from support.tokenizers import CHATML, add_tokenizer, open_tokenizer
from torch_lm_utils.text import template_sandbox

CHAT = [
    {"role": "system", "content": "Be <brief> & {{ kind }}, café."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "<think>hm</think> Hi", "reasoning": "hm", "tool_calls": None},
    {"role": "user", "content": "{% raw %}"},
]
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
        "{% for m in messages %}\n  {% if loop.first %}{% continue %}{% endif %}\n"
        "  {{ m.content.split('</think>')[-1] }}\n  {% if loop.index > 2 %}{% break %}{% endif %}\n"
        "{% endfor %}\n",
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ messages[x].content }}{% endgeneration %}{{ x }}",
        "{% macro show(m) %}[{{ m.content }}]{% endmacro %}{% set ns = namespace(text='') %}"
        "{% for m in messages[::-1] %}{% set ns.text = ns.text ~ show(m) %}{% endfor %}{{ ns.text }}",
        [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": "{{ tools[0].name }}"}],
    ],
)
def test_equals_transformers(tmp_path, template, variables):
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
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "processor"}))
    assert render(tmp_path, None) == "processor"
    assert render(tmp_path, "config") == reference(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(CHATML + "\nfile\n")
    clean = reference(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(CHATML + "\nfile\n", "utf-8-sig", newline="\r\n")
    assert render(tmp_path, "config") == clean


def test_a_string_reaches_a_template_that_expects_parts(tmp_path):
    picture = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}
    ours = render(tmp_path, PARTS_ONLY, [{"role": "system", "content": "Look."}, picture])
    assert ours == reference(
        tmp_path, [{"role": "system", "content": [{"type": "text", "text": "Look."}]}, picture]
    )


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
        ("{{ 'x' * 10 ** 12 }}", "longer than"),
        ("{{ 9 ** (9 ** 9) }}", "bits"),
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
