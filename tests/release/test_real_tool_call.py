"""Granite calls a tool and uses its result, through the server and through the library."""

import json

import pytest

import torch_lm_utils as tlu
from support.serving import serving
from torch_lm_utils.text.templates.messages import tool_schemas

pytestmark = [pytest.mark.release, pytest.mark.hub, pytest.mark.filterwarnings("error::UserWarning")]

QUESTION = {"role": "user", "content": "What is the temperature in Oslo right now?"}


def get_temperature(city: str):
    """Get the current temperature in a city.

    Args:
        city: The name of the city.
    """
    return json.dumps({"city": city, "celsius": {"Oslo": 17.5}[city]})


@pytest.fixture(scope="module")
def granite():
    return tlu.load_model("ibm-granite/granite-3.1-1b-a400m-instruct")


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_through_the_server(granite, tool_choice):
    fields = {
        "model": "granite",
        "tools": tool_schemas([get_temperature]),
        "temperature": 0,
        "max_tokens": 80,
    }
    with serving(granite, {"granite": None}) as client:
        first = client.chat.completions.create(
            messages=[QUESTION], tool_choice=tool_choice, **fields
        ).choices[0]
        assert first.finish_reason == "tool_calls", first.message
        (call,) = first.message.tool_calls
        result = get_temperature(**json.loads(call.function.arguments))
        messages = [QUESTION, first.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
        second = client.chat.completions.create(messages=messages, **fields)
    assert "17.5" in second.choices[0].message.content and not second.choices[0].message.tool_calls
    assert second.usage.prompt_tokens_details.cached_tokens > 50


def test_through_the_library(granite):
    session, options = granite.session(), {"tools": [get_temperature], "temperature": 0, "max_new_tokens": 80}
    (call,) = session.chat([QUESTION], **options).tool_calls
    assert call["function"] == {"name": "get_temperature", "arguments": {"city": "Oslo"}}
    result = {"role": "tool", "content": get_temperature(**call["function"]["arguments"])}
    assert "17.5" in session.chat([*session.messages, result], **options).content
