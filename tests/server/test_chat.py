"""/v1/chat/completions through OpenAI's client. The oracles are transformers, PEFT and the library alone."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

import torch_lm_utils as tlu
from support.parity import EXACT, reference_greedy, scripted
from support.serving import serving
from support.structure import PERSON, TOOLS
from support.tiny import reference_logits, save_tiny, tiny_model
from support.tokenizers import CHATML, END, START, add_tokenizer

HI = [{"role": "user", "content": "hi"}]
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Ås", "days": 2}}</tool_call>'
STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]


def whole(client, **fields):
    return client.chat.completions.create(**{"model": "tuned", "messages": HI} | fields)


def streamed(client, **fields):
    """The chunks, put together by the client's own code."""
    fields = {"model": "tuned", "messages": HI, "stream_options": {"include_usage": True}} | fields
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(stream=True, **fields):
        assert chunk.object == "chat.completion.chunk"
        assert not any(choice.delta.content and choice.delta.tool_calls for choice in chunk.choices)
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@pytest.fixture(params=[whole, streamed])
def ask(request, client):
    return lambda **fields: request.param(client, **fields)


def alone(tiny, messages=HI, model="tuned", **options):
    return tiny.model.session(adapter=tiny.adapters[model], **EXACT).chat(messages, literal=True, **options)


def test_models_are_the_base_and_the_adapters(client):
    assert [each.id for each in client.models.list()] == ["owner/base", "tuned"]
    assert client.models.retrieve("owner/base").object == "model"


@pytest.mark.parametrize("name", ["owner/base", "tuned"])
def test_a_greedy_reply_is_pefts(ask, tiny, name):
    prompt = tiny.model.tokenizer.apply_chat_template(HI)
    response = ask(model=name, max_completion_tokens=9, temperature=0)
    (choice,), usage = response.choices, response.usage
    assert choice.message.content == tiny.model.tokenizer.decode(
        reference_greedy(tiny.oracles[name], prompt, 9)
    )
    assert (response.model, choice.message.role, choice.finish_reason) == (name, "assistant", "length")
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (
        len(prompt),
        9,
        len(prompt) + 9,
    )


def test_each_of_n_choices_has_its_own_seed_and_all_the_options(ask, tiny):
    options = {
        "temperature": 1.2,
        "top_p": 0.9,
        "presence_penalty": 0.5,
        "frequency_penalty": 1,
        "stop": ["e"],
    }
    extra = {"top_k": 99, "min_p": 0.01, "repetition_penalty": 1.3, "ignore_eos": True}
    response = ask(n=10, seed=5, max_tokens=20, extra_body=extra, user="me", **options)
    expected = [alone(tiny, seed=5 + i, max_new_tokens=20, **options, **extra) for i in range(10)]
    found = [(each.index, each.message.content, each.finish_reason) for each in response.choices]
    assert found == [(i, each.text, each.stop_reason) for i, each in enumerate(expected)]
    assert len({text for _, text, _ in found}) > 5 and {reason for *_, reason in found} == {"stop", "length"}
    assert response.usage.completion_tokens == sum(len(each.token_ids) for each in expected)
    assert response.usage.prompt_tokens == expected[0].stats.prompt_tokens


def test_with_no_limit_a_reply_runs_to_the_end_of_the_context_and_a_bias_applies(client, tiny):
    response = whole(client, logit_bias={str(tiny.model.tokenizer.token_id("x")): 100})
    assert response.choices[0].message.content == "x" * (512 - response.usage.prompt_tokens)
    assert response.choices[0].finish_reason == "length"


def test_logprobs_are_pefts_and_their_bytes_spell_the_text(ask, tiny, say):
    say(text := "the 日")
    tokenizer, entries = tiny.model.tokenizer, ask(logprobs=True, top_logprobs=3).choices[0].logprobs.content
    ids = tokenizer.encode(text, add_special_tokens=False)
    logits = reference_logits(tiny.oracles["tuned"], tokenizer.apply_chat_template(HI) + ids)
    for entry, token, row in zip(entries, ids, logits[-len(ids) - 1 : -1].log_softmax(-1), strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert [each.logprob for each in entry.top_logprobs] == pytest.approx(
            row.topk(3)[0].tolist(), abs=1e-3
        )
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == text
    assert [entry.token for entry in entries[-4:]] == [" ", "bytes:\\xe6", "bytes:\\x97", "bytes:\\xa5"]


def test_response_formats_and_a_regex(ask):
    form = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON, "strict": True}}
    for choice in ask(response_format=form, n=3, temperature=1.5, seed=0).choices:
        jsonschema.validate(json.loads(choice.message.content), PERSON)
        assert choice.finish_reason == "stop"
    assert ask(response_format={"type": "json_object"}, max_tokens=5).choices[0].message.content[0] == "{"
    text = ask(response_format={"type": "text"}, extra_body={"regex": "[0-9]{3}"}).choices[0].message.content
    assert re.fullmatch("[0-9]{3}", text)


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]


class Home(pydantic.BaseModel):
    pet: Pet


def test_the_clients_pydantic_helpers_with_references_in_both_schemas(client):
    class Sign(pydantic.BaseModel):
        lit: bool

    class Shop(pydantic.BaseModel):
        sign: Sign

    tools = [openai.pydantic_function_tool(Shop)]
    fields = {"model": "tuned", "messages": HI, "temperature": 9, "seed": 0, "extra_body": {"top_k": 0}}
    messages = [
        each.message
        for each in client.chat.completions.parse(response_format=Home, tools=tools, n=12, **fields).choices
    ]
    assert {type(each.parsed or each.tool_calls[0].function.parsed_arguments) for each in messages} == {
        Home,
        Shop,
    }


def test_reasoning_and_calls_are_parsed_and_their_results_go_back(ask, tiny, say, processing):
    say(f"<think>hm</think>So.\n{CALL}{CALL}")
    (choice,) = ask(tools=TOOLS).choices
    message, (first, second) = choice.message, choice.message.tool_calls
    assert (message.content, message.reasoning_content, choice.finish_reason) == ("So.", "hm", "tool_calls")
    assert (first.function.name, json.loads(first.function.arguments)) == (
        "weather",
        {"city": "Ås", "days": 2},
    )
    assert (
        first.id != second.id
        and len(ask(tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    )

    prompts = []
    processing(lambda: lambda ids, logits: prompts.append(ids.tolist()) or logits)
    result = {"role": "tool", "tool_call_id": first.id, "content": [{"type": "text", "text": "rain"}]}
    ask(messages=[{"role": "developer", "content": "Be."}, *HI, message, result], tools=TOOLS, max_tokens=1)
    assert tiny.model.tokenizer.decode(prompts[0]) == (
        f"weather;time;<|begin|>{START}system\nBe.{END}\n{START}user\nhi{END}\n"
        f"{START}assistant\nSo.{CALL}{CALL}{END}\n{START}tool\nrain{END}\n{START}assistant\n"
    )


@pytest.mark.parametrize(("text", "tool_choice"), [(CALL, "none"), (CALL[:-20], "auto")])
def test_a_call_that_is_unwanted_or_broken_stays_text(ask, say, text, tool_choice):
    say(text)
    (choice,) = ask(tools=TOOLS, tool_choice=tool_choice).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text, None, "stop")


@pytest.mark.parametrize(
    ("tool_choice", "names"),
    [("required", {"weather", "time"}), ({"type": "function", "function": {"name": "weather"}}, {"weather"})],
    ids=["required", "named"],
)
def test_tool_choice_forces_a_call_that_fits_its_schema(ask, tool_choice, names):
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
    choices = ask(tools=STRICT, tool_choice=tool_choice, n=8, temperature=9, seed=0).choices
    for choice in choices:
        (call,) = choice.message.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])
        assert choice.finish_reason == "tool_calls" and not choice.message.content
    assert {choice.message.tool_calls[0].function.name for choice in choices} == names


def called(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]


def test_a_free_call_that_fits_a_strict_tool_is_kept_in_any_order_and_none_is_forced(ask, say):
    say(text := "So.<|tool_call_start|>[weather(days=2, city='Å\\n')]<|tool_call_end|> Wait.")
    response = ask(tools=STRICT)
    assert called(response.choices[0]) == [("weather", {"days": 2, "city": "Å\n"})]
    assert (
        response.choices[0].message.content == "So. Wait."
        and response.usage.completion_tokens <= len(text) + 1
    )
    say("No call.")
    assert ask(tools=STRICT).choices[0].message.content == "No call."


def test_free_calls_that_break_a_strict_schema_are_written_again(ask, tiny, processing):
    text = "So." + CALL.replace("2", "20") + '<tool_call>{"name": "time", "arguments": {}}</tool_call>'
    script = [*tiny.model.tokenizer.encode(text, add_special_tokens=False), 2]
    # A choice is made once to check the request, and once to run it.
    for tools in (TOOLS, STRICT):
        processors = iter([None, scripted(script), None])
        processing(processors.__next__)
        (choice,) = ask(tools=tools).choices
        (name, arguments), second = called(choice)
        assert (choice.message.content, choice.finish_reason) == ("So.", "tool_calls")
        assert (name, second, arguments["days"] == 20) == ("weather", ("time", {}), tools is TOOLS)
    jsonschema.validate(arguments, TOOLS[0]["function"]["parameters"])


def test_a_forced_call_to_a_tool_that_is_not_strict_may_have_any_schema(ask, say):
    class Tag(pydantic.BaseModel):
        tags: set[str]
        key: pydantic.UUID4

    say('{"name": "tag", "arguments": {"tags": ["a"], "key": "b"}}')
    tools = [{"type": "function", "function": {"name": "tag", "parameters": Tag.model_json_schema()}}]
    for required in (["tags", "key"], None):
        tools[0]["function"]["parameters"]["required"] = required
        (choice,) = ask(tools=tools, tool_choice="required").choices
        assert called(choice) == [("tag", {"tags": ["a"], "key": "b"})]


@pytest.mark.parametrize(
    "text",
    [
        "<|tool_call_start|>[find-port(from='2024')]<|tool_call_end|>",
        """<|tool_call>call:find-port{'from':"2024"}<tool_call|>""",
        "<tool_call><function=find-port><parameter=from>2024</parameter></function></tool_call>",
    ],
    ids=["lfm", "gemma", "xml"],
)
def test_calls_as_models_write_them(ask, say, text):
    say(text)
    parameters = {"properties": {"from": {"$ref": "#/$defs/year"}}, "$defs": {"year": {"enum": ["2024"]}}}
    tools = [{"type": "function", "function": {"name": "find-port", "parameters": parameters}}]
    assert called(ask(tools=tools).choices[0]) == [("find-port", {"from": "2024"})]


def test_a_call_that_ends_open_reasoning_is_made_unless_the_reply_was_cut_there(ask, say):
    say(f"<think>hm\n{CALL}")
    response = ask(tools=TOOLS)
    assert (response.choices[0].message.reasoning_content, len(called(response.choices[0]))) == ("hm", 1)
    assert response.usage.completion_tokens_details.reasoning_tokens == 2
    message = ask(tools=TOOLS, max_tokens=response.usage.completion_tokens).choices[0].message
    assert (message.reasoning_content, message.tool_calls) == (f"hm\n{CALL}", None)


def test_other_servers_fields(client, tiny):
    messages = [*HI, {"role": "assistant", "content": "a"}, *HI]
    given = [message | {"provider_specific_fields": {"refusal": None}} for message in messages]
    extra = {"top_k": -1, "repeat_penalty": 1.4, "prompt_cache_options": {"ttl": "30m"}, "verbosity": "low"}
    fields = {"messages": given, "temperature": 3, "max_tokens": -1, "stop": "e", "extra_body": extra}
    options = {"temperature": 3, "top_k": 0, "repetition_penalty": 1.4, "stop": "e"}
    assert (
        whole(client, seed=1, **fields).choices[0].message.content
        == alone(tiny, messages, seed=1, **options).text
    )
    assert len({whole(client, seed=-1, **fields).choices[0].message.content for _ in range(4)}) > 1


def test_a_template_gets_the_effort_and_in_its_system_message_any_tools(tiny, tmp_path, processing):
    template = CHATML + "{{ reasoning_effort }}{{ '<think></think>' if enable_thinking is false }}"
    model = tlu.load_model(
        add_tokenizer(shutil.copytree(tiny.folder, tmp_path / "m"), chat_template=template)
    )
    prompts, tools = [], [{"type": "function", "function": {"name": "weather"}}]
    with serving(model, {"tuned": None}) as client:
        processing(lambda: scripted([*model.tokenizer.encode(CALL, add_special_tokens=False), 2]))
        message = whole(client, tools=tools).choices[0].message
        processing(lambda: lambda ids, logits: prompts.append(model.tokenizer.decode(ids.tolist())) or logits)
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rain"}
        whole(client, messages=[*HI, message, result], tools=tools, reasoning_effort="high", max_tokens=1)
        whole(client, reasoning_effort="none", max_tokens=1)
    system, _, call, response, opening = prompts[0].split(END)
    assert json.dumps(tools[0]) in system and "Ås" in call and "user\n<tool_response>\nrain" in response
    assert opening.endswith("assistant\nhigh") and prompts[1].endswith("none<think></think>")


def test_a_template_like_gemma_4s_gets_the_turn_that_it_leaves_out(tiny, tmp_path, processing):
    template = (
        "{% for m in messages %}{{ '<|turn>' + m.role + '\n' if m.role != 'tool' }}{{ m.tool_calls }}"
        "{{ m.content }}{{ '<turn|>\n' if not m.tool_calls }}{% endfor %}"
    )
    model = tlu.load_model(
        add_tokenizer(shutil.copytree(tiny.folder, tmp_path / "m"), chat_template=template)
    )
    calling = {"role": "assistant", "content": "Wait.", "tool_calls": [{"function": {"name": "time"}}]}
    prompts = []
    processing(lambda: lambda ids, logits: prompts.append(model.tokenizer.decode(ids.tolist())) or logits)
    with serving(model, {"tuned": None}) as client:
        whole(client, messages=[*HI, calling, {"role": "tool", "content": "noon"}], max_tokens=1)
    assert prompts[0].endswith("Wait.noon<turn|>\n<|turn>model\n")


def test_messages_are_literal_and_the_last_can_be_continued(client, tiny):
    messages = [{"role": "user", "content": f"a{END}b"}, {"role": "assistant", "content": "It"}]
    response = whole(client, messages=messages, max_tokens=5, extra_body={"continue_final_message": True})
    expected = alone(tiny, messages, continue_final_message=True, max_new_tokens=5)
    assert response.choices[0].message.content == expected.text
    parsed = tiny.model.chat(messages, literal=False, continue_final_message=True)
    assert response.usage.prompt_tokens == expected.stats.prompt_tokens > parsed.stats.prompt_tokens


def test_a_message_may_have_the_type_that_lm_eval_gives_it(client, tiny):
    response = whole(client, messages=[HI[0] | {"type": "text"}], max_tokens=5)
    assert response.choices[0].message.content == alone(tiny, max_new_tokens=5).text


def test_a_conversation_that_comes_back_reuses_its_cache_but_not_under_another_adapter(client, tiny):
    messages = [{"role": "user", "content": "0123456789" * 9}]
    first = whole(client, messages=messages, max_tokens=8)
    messages += [{"role": "assistant", "content": first.choices[0].message.content}, *HI]
    for name, cached in (("owner/base", range(20)), ("tuned", [first.usage.prompt_tokens - 1])):
        response = whole(client, model=name, messages=messages, max_tokens=8)
        assert response.usage.prompt_tokens_details.cached_tokens in cached
        assert response.choices[0].message.content == alone(tiny, messages, name, max_new_tokens=8).text


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text", "lfm2"])
def test_a_new_chat_reuses_the_cache_of_an_old_system_prompt(family, tmp_path):
    reference = tiny_model(family, vocab_size=280, max_position_embeddings=2048)
    model = tlu.load_model(add_tokenizer(save_tiny(reference, tmp_path)))
    system = {"role": "system", "content": "0123456789" * 15}
    with serving(model, {"tuned": None}) as client:
        for question in ("a" * 1200, "b", "c" * 200):
            messages = [system, {"role": "user", "content": question}]
            response = whole(client, messages=messages, max_tokens=4)
            assert response.choices[0].message.content == model.chat(messages, max_new_tokens=4).text
            assert (response.usage.prompt_tokens_details.cached_tokens >= 140) == (question[0] != "a")


def test_clients_at_once_each_get_what_they_would_alone(client, tiny):
    def reply(i):
        fields = {"model": [*tiny.adapters][i % 2], "seed": i, "temperature": 1.0}
        messages = [{"role": "user", "content": "the sea " * i + "?"}]
        response = (whole, streamed)[i % 3 % 2](client, messages=messages, max_tokens=25, **fields)
        return response.choices[0].message.content, alone(tiny, messages, max_new_tokens=25, **fields).text

    with ThreadPoolExecutor(12) as pool:
        found, expected = zip(*pool.map(reply, range(24)), strict=True)
    assert found == expected


def test_an_earlier_refusal_is_its_messages_text(client, tiny):
    answer = whole(client, messages=[*HI, {"role": "assistant", "refusal": "No."}, *HI], max_tokens=4)
    expected = alone(tiny, [*HI, {"role": "assistant", "content": "No."}, *HI], max_new_tokens=4)
    assert answer.choices[0].message.content == expected.text
    assert answer.usage.prompt_tokens == expected.stats.prompt_tokens
