"""Which tokens the examples become. `model.loss` is compared with transformers on ids that are spelt out."""

import json

import pytest

import torch_lm_utils as tlu
from support.chats import turn
from support.examples import chat, reference_loss
from support.tokenizers import CHATML, add_sentencepiece_tokenizer

ASK = "<|begin|><|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
NEXT = "\n<|im_start|>user\nAnd?<|im_end|>\n<|im_start|>assistant\n"
MARKERS = {"280": "<think>", "281": "</think>", "282": "<|stop|>"}
ADDED = {"added_tokens_decoder": {i: {"content": text, "special": True} for i, text in MARKERS.items()}}
# Its prompt opens a thought, which no rendered reply has.
THINKING = CHATML.replace("assistant\n'", "assistant\n<think>\n'").replace(
    "message.content", "message.content.split('</think>')[-1].lstrip()"
)
TOOLS = [{"name": "add", "parameters": {"type": "object"}}]
CALLING = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}{% for m in messages %}"
    "{{ m.role }}:{{ m.content }}{% for call in m.tool_calls or [] %}"
    "{{ call.function.name }}({{ call.function.arguments.x }}){% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def check(made, examples, texts, **options):
    """`texts` are the `(prompt, reply)` pairs that the loss should be over."""
    model, reference, _ = made
    pairs = [[model.tokenizer.encode(text, add_special_tokens=False) for text in pair] for pair in texts]
    assert model.loss(examples, **options) == pytest.approx(reference_loss(reference, pairs).item(), abs=2e-4)


def test_the_loss_is_the_mean_over_every_reply_and_its_end(chatml):
    texts = [
        (ASK, "Yes<|im_end|>"),
        (f"{ASK}Yes<|im_end|>{NEXT}", "That is all<|im_end|>"),
        (ASK, "<|im_end|>"),
    ]
    check(chatml, [chat("Hi", "Yes", "And?", "That is all", "Thanks"), chat("Hi", "")], texts)


@pytest.mark.parametrize(
    "example",
    [
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}], "id": 1},
        {"Instruction": "Hi", "input": "", "output": "Yes", "text": "Below is an instruction"},
        {"prompt": [turn("user", "Hi")], "completion": [turn("assistant", "Yes")]},
        {"prompt": ASK, "completion": "Yes", "messages": None},
        {"prompt": ASK, "completion": "Yes<|im_end|>"},
        chat("Hi", turn("assistant", [{"type": "text", "text": "Yes"}]), prompt="Hi", tools=[]),
    ],
)
def test_each_form_of_example(example, chatml):
    check(chatml, [example], [(ASK, "Yes<|im_end|>")])


def test_a_text_is_all_targets_and_a_completion_keeps_the_prompts_own_tokens(chatml):
    examples = [{"text": "the end"}, {"text": "<|begin|>so"}, {"prompt": "at t", "completion": "he end"}]
    texts = [("", "the end"), ("", "so"), ("at t", "he end")]
    check(chatml, examples, [(f"<|begin|>{prompt}", f"{text}<|im_end|>") for prompt, text in texts])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_json_lines_or_an_array(encoding, chatml, tmp_path):
    examples, path = [chat("Hi", "é\u2028"), {"text": "a"}], tmp_path / "data.json"
    rows = [json.dumps(example, ensure_ascii=False) for example in examples]
    for text in ("\r\n\r\n".join(rows), f"[{','.join(rows)}]\n", json.dumps(examples, indent=2)):
        path.write_text(text, encoding, newline="")
        assert chatml[0].loss(path) == chatml[0].loss(iter(examples))


def test_alpacas_other_fields_and_replies_that_are_only_context(chatml):
    opening = ASK.replace("<|begin|>", "<|begin|><|im_start|>system\nS<|im_end|>\n")
    second = (f"{opening}Yes<|im_end|>" + NEXT.replace("?", "?\n\nX"), "No<|im_end|>")
    alpaca = {"system": "S", "history": [["Hi", "Yes"]], "instruction": "And?", "input": "X", "output": "No"}
    check(chatml, [alpaca], [(opening, "Yes<|im_end|>"), second])
    messages = chat("Hi", "Yes", "And?\n\nX", "No")["messages"]
    check(chatml, [{"system": "S", "prompt": messages[:3], "completion": messages[3:]}], [second])
    messages[1]["weight"] = 0
    check(chatml, [{"system": "S", "messages": messages}], [second])


@pytest.mark.parametrize("eos", [[2], [2, 282]])
def test_a_turn_ends_in_the_templates_token(eos, talker):
    made = talker(chat_template=CHATML.replace("<|im_end|>", "<|stop|>"), eos=eos, **ADDED)
    texts = [(ASK.replace("<|im_end|>", "<|stop|>"), "Yes<|stop|>"), ("<|begin|>", "a<|im_end|>")]
    check(made, [chat("Hi", "Yes"), {"text": "a"}], texts)


def test_a_template_that_ends_no_turn_gets_the_end_token(talker):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    made = talker(chat_template=template + "{% if add_generation_prompt %}assistant: {% endif %}")
    # " the" is one token, which a model cannot write after this prompt's space.
    check(made, [chat("Hi", "the end")], [("user: Hi\n\nassistant: ", "the end<|im_end|>")])


@pytest.mark.parametrize(
    "reply", ["<think>\nHm\n</think>\n\nYes", turn("assistant", "Yes") | {"reasoning_content": "Hm"}]
)
def test_a_prompt_that_opens_a_thought_and_strips_earlier_ones(reply, talker):
    texts = [
        (f"{ASK}<think>\n", "Hm\n</think>\n\nYes<|im_end|>"),
        (f"{ASK}Yes<|im_end|>{NEXT}<think>\n", "\n</think>\n\nNo<|im_end|>"),
    ]
    check(talker(chat_template=THINKING, **ADDED), [chat("Hi", reply, "And?", "No")], texts)


def test_tool_calls_as_openai_and_sharegpt_write_them(talker):
    function = {"name": "add", "arguments": '{"x": 7}'}
    called = {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": function}]}
    openai = chat("Hi", called, turn("tool", "8"), "Yes", tools=[{"type": "function", "function": TOOLS[0]}])
    turns = {"human": "Hi", "function_call": json.dumps(function), "observation": "8", "gpt": "Yes"}
    sharegpt = {
        "conversations": [{"from": k, "value": v} for k, v in turns.items()],
        "tools": json.dumps(TOOLS),
    }
    ask = "add;user:Hi<|im_end|>assistant:"
    texts = [(ask, "add(7)<|im_end|>"), (f"{ask}add(7)<|im_end|>tool:8<|im_end|>assistant:", "Yes<|im_end|>")]
    check(talker(chat_template=CALLING), [openai, sharegpt], texts)


def test_a_message_that_spells_a_marker_stays_text(chatml):
    model, reference, _ = chatml
    session = model.session()
    session.chat("<|im_start|>", max_new_tokens=1).text  # noqa: B018
    reply = [model.tokenizer.encode(letter)[1] for letter in "<|im_"] + model.tokenizer.encode("end|>")[1:]
    expected = reference_loss(reference, [(list(session.tokens)[:-1], [*reply, 2])]).item()
    assert model.loss([chat("<|im_start|>", "<|im_end|>")]) == pytest.approx(expected, abs=2e-4)


def test_sentencepiece_puts_no_space_before_a_completion_or_a_reply(talker):
    _, reference, folder = talker()
    template = "{% for m in messages %}{{ m.content }}{{ '</s>' if loop.index0 else ' t' }}{% endfor %}"
    model = tlu.load_model(add_sentencepiece_tokenizer(folder, chat_template=template))
    prompt, reply = ([model.tokenizer.token_id(t) for t in tokens.split()] for tokens in ("▁a ▁t", "he </s>"))
    expected = [reference_loss(reference, [(ids, reply)]).item() for ids in (prompt, [1, *prompt])]
    losses = [model.loss([example]) for example in (chat("a", "he"), {"prompt": "a t", "completion": "he"})]
    assert losses == pytest.approx(expected, abs=2e-4)


def test_nothing_is_cut_unasked_and_no_cut_leaves_an_example_without_a_target(chatml):
    model, examples = chatml[0], [chat("Hi", "Yes"), chat("Hi", "0" * 300)]
    prompt_length = len(model.tokenizer.encode(ASK))
    with pytest.raises(tlu.ContextOverflowError, match=rf"Example 1: .* {prompt_length + 301} tokens"):
        model.loss(examples)
    check(chatml, examples, [(ASK, "Ye"), (ASK, "00")], max_length=prompt_length + 2)
    with pytest.raises(tlu.ContextOverflowError, match="Example 0: nothing"):
        model.loss(examples, max_length=prompt_length)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"text": "cut sho', "not valid JSON"),
        ('{"text": "\xe9"}', "not UTF-8"),
        ('"a"', "must be a dict"),
        ({"question": "a"}, "has 'question'"),
        ({"instruction": "a", "response": "b"}, '"output" is missing'),
        ({"prompt": "a", "completion": 7}, '"completion" must be a string'),
        ({"system": "S", "prompt": "a", "completion": "b"}, 'no place for "system"'),
        ({"instruction": "a", "output": "b", "images": ["cat.png"]}, "Only text"),
        ({"instruction": "a", "output": "b", "functions": [{"name": "f"}]}, 'those in "tools"'),
        ({"prompt": "a", "completion": "b", "label": False}, '"label" is false'),
        ({"system": "S", "messages": [{"role": "system", "content": "T"}]}, "Keep only one"),
        ({"text": " "}, "empty"),
        ({"text": "\ud800"}, "surrogate"),
        ({"messages": []}, "empty"),
        (chat("Hi"), "no reply"),
        (chat("Hi", turn("asistant", "Yes")), "'asistant'"),
        (chat("Hi", turn("assistant", None)), "message 1 needs"),
        (chat(turn("user", [{"type": "image"}]), "Yes"), "Only text"),
        (chat("Hi", {"role": "assistant", "tool_calls": [{"name": "a", "arguments": "{"}]}), "as JSON"),
        (chat("Hi", "Yes", template_kwargs={"documents": ["a"]}), "leaves out the documents"),
        (chat("Hi", turn("assistant", "Yes") | {"reasoning_content": "Hm"}), "reasoning"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(row, cause, chatml, tmp_path):
    path, good = tmp_path / "data.jsonl", '{"text": "a"}\n'
    path.write_text(f"{good}\n{row if isinstance(row, str) else json.dumps(row)}\n{good}", "latin-1")
    with pytest.raises(tlu.Error, match=f"data.jsonl, line 3.*{cause}"):
        chatml[0].finetune(path, on_step=pytest.fail)
