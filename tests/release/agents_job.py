"""Runs one agent library's tool loop, and prints its calls and answer. It runs in the libraries' own venv.

The server's address is in OPENAI_BASE_URL. All else is the library's default, except that tracing is off.
"""

import asyncio
import json
import os
import sys
from urllib.parse import urlsplit

MODEL, QUESTION = "granite", "What is the temperature in Oslo right now?"
SERVER = urlsplit(os.environ["OPENAI_BASE_URL"])
cities = []


def only_the_server(event, arguments):
    address = {"socket.connect": arguments[-1:], "socket.getaddrinfo": [arguments[:2]]}.get(event)
    if address and address[0] != (SERVER.hostname, SERVER.port):
        print(f"Stopped before it could contact {address[0]}.", file=sys.stderr, flush=True)
        os._exit(1)


def get_temperature(city: str) -> str:
    """Get the current temperature in a city."""
    cities.append(city)
    return json.dumps({"city": city, "celsius": 17.5})


def openai_agents():
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Forecaster", model=MODEL, tools=[function_tool(get_temperature)])

    async def whole_and_streamed():
        whole = await Runner.run(agent, QUESTION)
        streamed = Runner.run_streamed(agent, QUESTION)
        async for _ in streamed.stream_events():
            pass
        return [whole.final_output, streamed.final_output]

    return asyncio.run(whole_and_streamed())


def pydantic_ai():
    from pydantic_ai import Agent

    agents = [Agent(f"{api}:{MODEL}", tools=[get_temperature]) for api in ("openai", "openai-chat")]
    return [agent.run_sync(QUESTION).output for agent in agents]


def langchain():
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    models = (f"openai:{MODEL}", ChatOpenAI(model=MODEL, use_responses_api=True, streaming=True))
    agents = [create_agent(model, tools=[get_temperature]) for model in models]
    return [agent.invoke({"messages": [QUESTION]})["messages"][-1].text for agent in agents]


if __name__ == "__main__":
    sys.addaudithook(only_the_server)
    answers = globals()[sys.argv[1]]()
    print(json.dumps({"cities": cities, "answers": answers}))
