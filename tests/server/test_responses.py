"""/v1/responses through OpenAI's client, whose own types check each response and event."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response

from support.parity import reference_greedy
from support.structure import TOOLS

HI = {"role": "user", "content": "hi"}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Ås", "days": 2}}</tool_call>'
FLAT_TOOLS = [{"type": "function", **tool["function"], "strict": True} for tool in TOOLS]


def whole(client, **fields):
    return Response.model_validate_json(client.responses.with_raw_response.create(**fields).content)


def streamed(client, **fields):
    """The last event's response, having checked that the deltas add up to it."""
    events = [
        event.model_validate(event.to_dict()) for event in client.responses.create(stream=True, **fields)
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    for index, item in enumerate(response.output):
        added, *steps, done = [event for event in events if getattr(event, "output_index", None) == index]
        assert (added.type, added.item.id, done.item) == ("response.output_item.added", item.id, item)
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(step.delta for step in steps if step.type.endswith(".delta")) == text
    return response


@pytest.fixture(params=[whole, streamed])
def ask(request, client):
    return lambda **fields: request.param(client, **{"model": "tuned", "input": "hi"} | fields)


def test_a_greedy_response_is_pefts(ask, tiny):
    tokenizer = tiny.model.tokenizer
    prompt = tokenizer.apply_chat_template(
        [{"role": "system", "content": "Be."}, {"role": "user", "content": "hi"}]
    )
    neutral = {"store": False, "include": [], "reasoning": {"summary": "auto"}, "text": {"verbosity": "low"}}
    neutral["text"]["format"] = None
    response = ask(instructions="Be.", max_output_tokens=9, temperature=0, **neutral)
    assert response.output_text == tokenizer.decode(reference_greedy(tiny.oracles["tuned"], prompt, 9))
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (len(prompt), 9)


def test_reasoning_text_and_calls_are_items_that_go_back_as_one_message(ask, client, say, processing):
    say(f"<think>hm</think>So.\n{CALL}{CALL}")
    response = ask(tools=FLAT_TOOLS)
    thought, _, *calls = response.output
    assert (thought.content[0].text, response.output_text, response.status) == ("hm", "So.", "completed")
    assert [(c.name, json.loads(c.arguments)) for c in calls] == [("weather", {"city": "Ås", "days": 2})] * 2
    message = client.chat.completions.create(model="tuned", messages=[HI], tools=TOOLS).choices[0].message

    prompts = []
    processing(lambda: lambda ids, logits: prompts.append(ids.tolist()) or logits)
    question = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "hi"}]}
    result = {"type": "function_call_output", "call_id": calls[0].call_id, "output": "rain"}
    ask(input=[question, *response.output, result], tools=FLAT_TOOLS, max_output_tokens=1)
    messages = [HI, message, {"role": "tool", "tool_call_id": calls[0].call_id, "content": "rain"}]
    client.chat.completions.create(model="tuned", messages=messages, tools=TOOLS, max_tokens=1)
    ask(input=messages, tools=TOOLS, max_output_tokens=1)  # In the other route's form, they lose nothing.
    assert prompts[0] == prompts[1] == prompts[2]


def test_a_forced_call_and_an_empty_reply(ask, say):
    choice = {"type": "function", "name": "time"}
    response = ask(tools=FLAT_TOOLS, tool_choice=choice)
    assert [(item.name, item.arguments) for item in response.output] == [("time", "{}")]
    assert response.tool_choice.to_dict() == choice
    say("")
    assert [item.content[0].text for item in ask().output] == [""]


def test_the_clients_helpers_parse_a_format(client):
    class Sign(pydantic.BaseModel):
        lit: bool

    fields = {"model": "tuned", "input": "hi", "text_format": Sign}
    with client.responses.stream(**fields) as stream:
        assert stream.get_final_response().output_parsed == client.responses.parse(**fields).output_parsed
        assert isinstance(stream.get_final_response().output_parsed, Sign)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"text": {"type": "json_object"}}, "text.type"),
        ({"reasoning": {"efort": "none"}}, "reasoning.efort"),
        ({"background": True}, "background"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
        ({"input": [HI | {"content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"input": "x" * 600}, "input"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_done_is_refused_by_name(ask, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(**fields)
    assert caught.value.param == param


def test_a_failure_part_way_is_an_error(ask):
    with pytest.raises(openai.APIError, match="cannot be held"):
        ask(extra_body={"regex": "[xy]a{100000000}"})
