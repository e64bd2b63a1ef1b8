"""Granite calls a tool and uses its result, through the server, the library and three agent libraries."""

import json
import subprocess
from pathlib import Path

import pytest

import torch_lm_utils as tlu
from support.serving import serving
from torch_lm_utils.text.templates.messages import tool_schemas

pytestmark = [pytest.mark.release, pytest.mark.hub, pytest.mark.filterwarnings("error::UserWarning")]

QUESTION = {"role": "user", "content": "What is the temperature in Oslo right now?"}
AGENTS_PYTHON = Path(__file__).parents[2] / "build/agents/bin/python"
NO_TRACING = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "OTEL_SDK_DISABLED": "true"}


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


@pytest.mark.skipif(not AGENTS_PYTHON.exists(), reason="make release-check installs the agent libraries")
@pytest.mark.parametrize("library", ["openai_agents", "pydantic_ai", "langchain"])
def test_an_agent_library_finishes_two_tool_loops(granite, library, tmp_path):
    command = [AGENTS_PYTHON, Path(__file__).with_name("agents_job.py"), library]
    with serving(granite, {"granite": None}) as client:
        settings = {"OPENAI_BASE_URL": str(client.base_url), "OPENAI_API_KEY": "-", "HOME": str(tmp_path)}
        done = subprocess.run(command, env=settings | NO_TRACING, capture_output=True, text=True, timeout=900)
    assert not done.returncode, done.stderr
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["cities"] == ["Oslo"] * 2 and all("17.5" in answer for answer in result["answers"]), result
