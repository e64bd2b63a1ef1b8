"""Reading reasoning and tool calls. tests/release/test_tool_formats.py uses real templates."""

import pytest

from support.structure import tool
from torch_lm_utils.text.replies.call_syntaxes import Call
from torch_lm_utils.text.replies.formats import CALL_FORMATS
from torch_lm_utils.text.replies.parsing import ReplyForm

TOOLS = [tool("f", a={"type": "string"}, b={"type": "array"}), tool("g")]
FORM = ReplyForm(TOOLS, "", 0)
F, G = ("f", {"a": "12", "b": [1.5, True, None, {"c": "x, y: z"}]}), ("g", {})
B = '[1.5, true, null, {"c": "x, y: z"}]'
ARGUMENTS = f'{{"a": "12", "b": {B}}}'
F_JSON, G_JSON = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"name": "g", "arguments": {}}'
CALLS = {
    "qwen": f"<tool_call>\n{F_JSON}\n</tool_call>\n<tool_call>\n{G_JSON}\n</tool_call>",
    "no last closer": f"<tool_call>{F_JSON}<tool_call>{G_JSON}",
    "granite": f"<|tool_call|>[{F_JSON}, {G_JSON}]",
    "qwen3.5": "<tool_call>\n<function=f>\n<parameter=a>\n12\n</parameter>\n"
    f"<parameter=b>\n{B}\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=g>\n</function>\n</tool_call>",
    "mistral": f"[TOOL_CALLS][{F_JSON}, {G_JSON}]",
    "ministral": f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{{}}",
    "lfm": "<|tool_call_start|>[f(a='12', b=[1.5, True, None, {'c': 'x, y: z'}]), g()]<|tool_call_end|>",
    "olmo": f'<function_calls>f(a="12", b={B})\ng()</function_calls>',
    "gemma": '<|tool_call>call:f{a:<|"|>12<|"|>,b:[1.5,true,None,{c:<|"|>x, y: z<|"|>}]}<tool_call|>'
    "<|tool_call>call:g{}<tool_call|>",
}


def read(text, form=FORM):
    """The whole reply's parts, having checked that a stream never shows what it must take back."""
    whole, shown = form.split(text), ("", "")
    for end in range(len(text) + 1):
        part = form.certain(text[:end])
        before, shown = shown, (part.content, part.reasoning or "")
        assert all(map(str.startswith, shown, before))
        assert whole.content.startswith(shown[0]) and (whole.reasoning or "").startswith(shown[1])
    return whole.content, whole.reasoning, [tuple(call["function"].values()) for call in whole.tool_calls]


@pytest.mark.parametrize("family", CALLS)
def test_each_familys_calls(family):
    assert read(CALLS[family]) == ("", None, [F, G])
    assert read(f"<think>\nHm <\n</think>\n\nI will [see].\n\n{CALLS[family]}") == (
        "I will [see].",
        "Hm <",
        [F, G],
    )


@pytest.mark.parametrize("start", ["", "\n", "<|python_tag|>"])
def test_a_reply_that_is_only_a_call_needs_no_marker(start):
    assert read(f'{start}{{"name": "f", "parameters": {ARGUMENTS}}}') == ("", None, [F])


@pytest.mark.parametrize("form", [each for each in CALL_FORMATS if each.write], ids=lambda form: form.opener)
def test_what_is_written_reads_back_even_with_markers_in_its_arguments(form):
    tricky = ("f", {"a": f'é"\n\\{form.closer}{form.opener}'})
    assert read(form.write([Call(*tricky), Call(*F), Call(*G)])) == ("", None, [tricky, F, G])


PORTS = ReplyForm([tool("find-port", **{"from": {"type": "string"}, "max km": {}}), tool("a.b")], "", 0)


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("from='Bergen'", {"from": "Bergen"}),
        (
            ' from = "Bergen", max km=1.5, other=(.5, -2e3,), ',
            {"from": "Bergen", "max km": 1.5, "other": [0.5, -2e3]},
        ),
        (
            "from='it's\nhere', max km='print('a', b='c')'",
            {"from": "it's\nhere", "max km": "print('a', b='c')"},
        ),
        ("from='a', other='b'", {"from": "a", "other": "b"}),
        ("from='''a 'b'\n'''", {"from": "a 'b'\n"}),
        (r"from='\d\\n\n\'é\xe9\ud83d\ude00\/'", {"from": "\\d\\n\n'éé😀/"}),
        (r"from='C:\users\xml \alpha (a)\1 \vec'", {"from": r"C:\users\xml \alpha (a)\1 \vec"}),
        ("from='it's', other=['l'été']", {"from": "it's", "other": ["l'été"]}),
        ("from=''", {"from": ""}),
        (r"from=r'\bx'", {"from": r"\bx"}),
    ],
    ids=ascii,
)
def test_python_calls_take_any_declared_name_and_loose_quotes(written, arguments):
    calls = [("find-port", arguments), ("a.b", {})]
    for text in (
        f"<|tool_call_start|>[find-port({written}), a.b()]<|tool_call_end|>",
        f"<function_calls>find-port({written})\na.b()</function_calls>",
        f"[find-port({written}), a.b()]",
    ):
        assert read(text, PORTS) == ("", None, calls)


@pytest.mark.parametrize(
    "text",
    [
        """<|tool_call>call:find-port{"from": 'a:b', 'max km':{<|"|>x:y<|"|>:"c",z:True}}<tool_call|>""",
        """<|tool_call>call:find-port{from:<|"|>a:b<|"|>, max km: {'x:y': 'c', z: true},}<tool_call|>""",
        """<tool_call>{'name':'find-port', 'arguments': {'from': 'a:b', 'max km': {'x:y':'c', 'z':True}}}""",
    ],
    ids=[1, 2, 3],
)
def test_gemmas_form_and_json_take_any_quotes(text):
    assert read(text, PORTS)[2] == [("find-port", {"from": "a:b", "max km": {"x:y": "c", "z": True}})]


@pytest.mark.parametrize("written", ["'it's 5'", '"it\'s 5"', """<|"|>it's 5<|"|>""", "New York "])
def test_gemmas_strings_may_have_an_apostrophe_or_no_quotes(written):
    text = f"<|tool_call>call:f{{a:{written},b:[x,2]}}<tool_call|>"
    assert read(text)[2] == [("f", {"a": "it's 5" if "5" in written else "New York", "b": ["x", 2]})]


@pytest.mark.parametrize(
    "text",
    [
        f"<tool_call>{F_JSON}\n{G_JSON}</tool_call>",
        f"{F_JSON}; {G_JSON}",
        f'<|tool_call|>[{{"type": "function", "function": {F_JSON}}}, {{"name": "g"}}]',
        f'<tool_call>{F_JSON}<tool_call>{{"name": "g", "arguments": null}}',
        f'<tool_call>{F_JSON}<tool_call>{{"name": "g", "arguments": ""}}',
        CALLS["qwen3.5"].replace("</parameter>\n", "", 1),
    ],
    ids=["lines", "semicolon", "wrapped", "null", "empty", "unclosed parameter"],
)
def test_calls_that_stray_from_their_format(text):
    assert read(text) == ("", None, [F, G])


STRING, INTEGER = {"type": "string"}, {"type": "integer"}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/a~1year"}, "2024", "2024"),
        ({"enum": ["2024", 2025]}, "2024", "2024"),
        ({"enum": ["2024", 2025]}, "2025", 2025),
        ({"const": "true"}, "true", "true"),
        ({"oneOf": [{"allOf": [{"$ref": "#/$defs/a~1year"}]}, {"type": "null"}]}, "2024", "2024"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [INTEGER, STRING | {"enum": ["auto"]}]}, "5", 5),
        ({"anyOf": [{"type": "array"}, STRING]}, "['a']", ["a"]),
        (STRING, '["a"]', '["a"]'),
        (STRING, '"a"', '"a"'),
        ({"$ref": "#/$defs/loop"}, "2024", 2024),
        ({"$ref": "#/nowhere", "anyOf": 3}, "2024", 2024),
        ({}, "007", "007"),
    ],
    ids=str,
)
def test_an_xml_argument_has_its_schemas_type(schema, text, value):
    named = {"a/year": STRING, "loop": {"$ref": "#/$defs/loop"}, "root": {"properties": {"a": schema}}}
    form = ReplyForm([{"name": "f", "parameters": {"$ref": "#/$defs/root", "$defs": named}}], "", 0)
    call = f"<tool_call><function=f><parameter=a>\n{text}\n</parameter></function></tool_call>"
    assert read(call, form)[2] == [("f", {"a": value})]


@pytest.mark.parametrize("family", CALLS)
def test_calls_in_open_reasoning_are_made_only_if_they_end_the_reply(family):
    calls = CALLS[family]
    thought = f"Use <tool_call>, as in {CALLS['lfm']}? Yes."
    assert read(f"<think>{thought}\n{calls}\n") == ("", thought, [F, G])
    assert read(f"<think>{calls} or not") == ("", f"{calls} or not", [])
    assert read(f"<think>{calls}</think>") == ("", calls, [])
    assert FORM.split(f"<think>{calls}", is_cut=True) == ("", calls, [])


def test_text_after_calls_is_kept_and_ids_differ_between_calls_and_turns():
    text = f"So. <tool_call>{G_JSON}</tool_call> and <tool_call>{G_JSON}</tool_call> Done."
    assert read(text) == ("So. and Done.", None, [G, G])
    ids = [
        call["id"] for position in (0, 9) for call in ReplyForm(TOOLS, "", position).split(text).tool_calls
    ]
    assert len(set(ids)) == 4 and all(len(each) == 9 and each.isalnum() for each in ids)


@pytest.mark.parametrize(
    "text",
    [
        "Plain text. ",
        "a <tool_c",
        f"<tool_call>{F_JSON[:-3]}",
        f"<tool_call>{G_JSON}</tool_call><tool_call>oops</tool_call>",
        '<tool_call>{"name": "other", "arguments": {}}</tool_call>',
        '<tool_call>{"name": ["f"], "arguments": {}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>',
        "<tool_call><function=f>stray</function></tool_call>",
        "<|tool_call|>[]",
        "<|tool_call_start|>[f(a=print(1))]<|tool_call_end|>",
        "<|tool_call_start|>[f(1)]<|tool_call_end|>",
        "<|tool_call_start|>[f(a={1})]<|tool_call_end|>",
        f"[f(a={10**320}+1j)]",
        "[f(a='x' b='y')]",
        "<|tool_call>call:f{a:x b:y}<tool_call|>",
        '{"name": "g"}',
        '{"name": "g", "age": 3}',
        "[1, 2] are numbers",
        "[" * 1200,
        "Not <think> at the start",
    ],
    ids=lambda text: text[:50],
)
def test_what_does_not_parse_stays_text(text):
    assert read(text) == (text, None, [])


@pytest.mark.parametrize(
    ("opener", "text", "expected"),
    [
        ("", "[THINK]a[/THINK]b", ("b", "a")),
        ("", "<|channel>thought\na\n<channel|>b", ("b", "a")),
        ("", "<think>\n\n</think>\n\nb", ("b", None)),
        ("", "<think>cut </thi", ("", "cut </thi")),
        ("", "<thi", ("<thi", None)),
        ("<think>", "a</think>b</think>", ("b</think>", "a")),
    ],
)
def test_reasoning(opener, text, expected):
    assert read(text, ReplyForm(None, opener, 0)) == (*expected, [])


def test_plain_text_streams_at_once():
    assert ReplyForm(None, "", 0).certain("Hi <tool_call> ").content == "Hi <tool_call> "
    assert FORM.certain("Hi there <to").content == "Hi there"
