"""One client cannot harm another. Every server here is the test's own, on loopback."""

import asyncio
import json
import os
import shutil
import socket
import threading
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest
import torch

import torch_lm_utils as tlu
from support.parity import random_ids
from support.serving import serving
from support.steps import step_sizes
from support.structure import TEMPLATE_WITH_CALLS
from support.tiny import save_tiny, tiny_model
from support.tokenizers import add_tokenizer
from torch_lm_utils.sampling import grammar
from torch_lm_utils.server import bodies, listening, memory, service

HI = [{"role": "user", "content": "hi"}]
SHORT = {"model": "tuned", "prompt": "a", "max_tokens": 1}


def chain(length):
    """A schema of objects that refer each to the next."""
    links = {str(i): {"properties": {"next": {"$ref": f"#/$defs/{i + 1}"}}} for i in range(length)}
    return {"$defs": links | {str(length): {"type": "null"}}, "properties": {"first": {"$ref": "#/$defs/0"}}}


def post(client, fields):
    """A connection that has sent a request, has read nothing, and has little room for the answer."""
    connection = HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.sock.connect((connection.host, connection.port))
    connection.request("POST", "/v1/completions", json.dumps(fields))
    return closing(connection)


@pytest.mark.skipif(
    os.name == "nt" and "WINEPREFIX" in os.environ, reason="Wine ends only the thread whose stack overflows"
)
def test_a_schema_that_would_crash_llguidance_is_refused_wherever_it_is_given(tiny, wide):
    with pytest.raises(tlu.UnsupportedError, match="nested too deeply"):
        tiny.model.chat("hi", json_schema=chain(5000))
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": chain(5000)}}
    tool = {"type": "function", "function": {"name": "f", "parameters": chain(1000), "strict": True}}
    with serving(wide, {"tuned": None}) as client:
        for fields in (
            {"response_format": form},
            {"tools": [tool], "tool_choice": "required"},
            {"tools": [tool]},
        ):
            with pytest.raises(openai.BadRequestError, match="nested too deeply"):
                client.chat.completions.create(model="tuned", messages=HI, **fields)
    schema = chain(50) | {"type": "object"}
    assert tiny.model.chat("hi", json_schema=schema, max_new_tokens=1).text.startswith("{")


def test_a_form_that_takes_too_long_to_compile_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(grammar, "_TRIAL_SECONDS", 0.2)
    with pytest.raises(tlu.UnsupportedError, match="seconds to compile"):
        tiny.model.generate("a", regex="(a?)" * 200_000)


def test_time_that_a_trial_spends_waiting_does_not_count(tiny, monkeypatch):
    monkeypatch.setattr(grammar, "_TRIAL_SECONDS", 0.5)
    monkeypatch.setattr(grammar, "_TRIAL", grammar._TRIAL.replace("work():", "work():\n    time.sleep(0.7)"))
    assert tiny.model.generate("a", regex="waited").text == "waited"


def test_a_regex_that_proves_too_large_part_way_is_a_400(client):
    with pytest.raises(openai.BadRequestError, match="cannot be held"):
        client.completions.create(model="tuned", prompt="a", extra_body={"regex": "[xy]a{100000000}"})


def test_a_request_that_is_slow_to_prepare_holds_up_no_other(client, processing):
    reached, opened = threading.Event(), threading.Event()

    def slow():
        reached.set()
        assert opened.wait(60)

    processing(slow)
    with post(client, SHORT) as connection:
        assert reached.wait(60)
        processing(lambda: None)
        assert client.completions.create(**SHORT).usage.prompt_tokens
        opened.set()
        assert connection.getresponse().status == 200


def test_choices_are_prepared_only_as_slots_come_free(tiny, monkeypatch, processing):
    reached, opened = threading.Event(), threading.Event()
    processing(lambda: lambda _, logits: reached.set() or (opened.wait(60) and logits))
    prepared, make = [], bodies.Body.choice
    monkeypatch.setattr(bodies.Body, "choice", lambda *args: prepared.append(args[1]) or make(*args))
    with serving(tiny.model, tiny.adapters, slots=1) as client, post(client, SHORT | {"n": 100}):
        assert reached.wait(60)
        so_far = prepared.copy()
        opened.set()
    assert so_far == [0, 0]  # Once to check the request, and once to run.


def test_a_client_that_stops_reading_frees_its_places(tiny, monkeypatch):
    monkeypatch.setattr(listening.Listener, "__init__", with_small_buffer(listening.Listener.__init__))
    ended, run = threading.Event(), service.Service.run

    async def watched(*args):
        try:
            return await run(*args)
        finally:
            ended.set()

    monkeypatch.setattr(service.Service, "run", watched)
    fields = SHORT | {"max_tokens": 400, "logprobs": 20, "ignore_eos": True, "stream": True}
    with serving(tiny.model, tiny.adapters, slots=1, queue=0) as client, post(client, fields) as connection:
        assert ended.wait(60)
        assert client.completions.create(**SHORT).usage.prompt_tokens
        events = connection.getresponse().read()
    assert len(events) > 2**17 and events.endswith(b"data: [DONE]\n\n")


def with_small_buffer(init):
    def small(listener, **options):
        init(listener, **options)
        listener.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)

    return small


@pytest.mark.parametrize("field", ["user", "safety_identifier", "prompt_cache_key"])
def test_prompt_caches_are_kept_apart(client, field):
    def cached(**fields):
        response = client.completions.create(**SHORT | {"prompt": prompt}, extra_body=fields)
        return response.usage.prompt_tokens_details.cached_tokens

    prompt = [len(field), *random_ids(60)]
    assert [cached(**{field: "ann"}), cached(**{field: "bob"}), cached()] == [0, 0, 0]
    assert cached(**{field: "ann"}) > 40


@pytest.mark.parametrize("template", [None, "{{ messages[0].content }}", "{{ raise_exception('no') }}", "{%"])
def test_a_refusal_shows_no_path(tiny, tmp_path, template):
    folder = shutil.copytree(tiny.folder, tmp_path / "my secret", ignore=shutil.ignore_patterns("*.jinja"))
    config = json.loads((folder / "tokenizer_config.json").read_text()) | {"chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with (
        serving(tlu.load_model(folder), {"m": None}) as client,
        pytest.raises(openai.BadRequestError) as caught,
    ):
        client.chat.completions.create(model="m", messages=HI * 2)
    assert "template" in caught.value.message and "secret" not in caught.value.message


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model whose float32 cache takes 4 KiB for each token, so that 4 MiB hold some 800."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 128}
    reference = tiny_model(vocab_size=280, hidden_size=32, max_position_embeddings=2**18, **sizes)
    folder = save_tiny(reference, tmp_path_factory.mktemp("wide"))
    return tlu.load_model(add_tokenizer(folder, chat_template=TEMPLATE_WITH_CALLS), backend="native")


@pytest.fixture
def tight(wide, monkeypatch):
    monkeypatch.setattr(service, "available_bytes", lambda device: 8 * 2**20)
    monkeypatch.setattr(service, "GROWTH_TOKENS", 100)
    with serving(wide, {"m": None}, cache_dtype=torch.float32, draft=False) as client:
        yield lambda **fields: client.completions.create(model="m", extra_body={"ignore_eos": True}, **fields)


def test_a_prompt_whose_cache_cannot_fit_is_refused_before_any_work(tight):
    with step_sizes() as sizes, pytest.raises(openai.BadRequestError) as caught:
        tight(prompt=[[5], [5] * 1025], stream=True)
    assert caught.value.code == "context_length_exceeded" and not sizes


def test_replies_that_do_not_fit_together_take_turns(tight, wide):
    prompt = random_ids(450)
    with step_sizes() as sizes:
        choices = tight(prompt=prompt, n=3, max_tokens=30).choices
    expected = wide.session(cache_dtype=torch.float32).generate(prompt, max_new_tokens=30, ignore_eos=True)
    assert [choice.text for choice in choices] == [expected.text] * 3
    assert sizes.count(1) >= 3 * 29


def test_a_reply_that_can_never_fit_grows_until_the_memory_is_used(tight, wide):
    response = tight(prompt=[5] * 400, max_tokens=10**6)
    count = response.usage.completion_tokens
    assert response.choices[0].finish_reason == "length" and 700 < 400 + count <= 1024
    expected = wide.session(cache_dtype=torch.float32).generate(
        [5] * 400, max_new_tokens=count, ignore_eos=True
    )
    assert response.choices[0].text == expected.text


def test_memory_is_given_in_order_and_a_waiter_can_leave():
    async def play():
        budget = memory.MemoryBudget(100)
        await budget.reserve("first", 50)
        large, small = (asyncio.create_task(budget.reserve(size, size)) for size in (90, 5))
        await asyncio.sleep(0)
        assert not large.done() and not small.done()
        large.cancel()
        await small
        assert budget.grow("first", 95) and not budget.grow(5, 6)
        budget.release("first")
        assert budget.grow(5, 100)

    asyncio.run(play())


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_LIMIT_FILES", [tmp_path / "missing", tmp_path / "limit"])
    for limit, is_full in (("max\n", False), ("4096\n", True)):
        (tmp_path / "limit").write_text(limit)
        assert (memory.available_bytes(torch.device("cpu")) == 0) == is_full


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text", "gemma4_text"])
def test_the_estimate_of_a_state_covers_what_it_takes(family, tmp_path):
    session = tlu.load_model(save_tiny(tiny_model(family, max_position_embeddings=1024), tmp_path)).session()
    state = session._sequence.cursor.state
    estimate = state.nbytes_at(900)
    for _ in range(3):
        session.feed(random_ids(300))
        assert state.nbytes <= estimate
    assert estimate < 3 * state.nbytes
