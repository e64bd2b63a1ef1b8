"""Bad requests, and who may make one. Every socket here is the test's own, on loopback."""

import json
import select
import socket
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest

from support.serving import serving
from support.structure import TOOLS
from torch_lm_utils.server.app import MAX_BODY_BYTES

CHAT = {"model": "tuned", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
SET = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
STRICT = [{"type": "function", "function": {"name": "f", "strict": True, "parameters": SET}}]


def send(client, body=None, path="/v1/chat/completions", method="POST", **headers):
    """Gives the status, and the message if it is an error in OpenAI's shape."""
    with closing(HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)) as connection:
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
        response = connection.getresponse()
        error = json.load(response).get("error")
    assert (response.status == 200) if error is None else error.keys() == {"message", "type", "param", "code"}
    return response.status, error and error["message"]


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": value}}}


def saying(**message):
    return {"messages": [{"role": "user", "content": "hi"} | message]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model": None}, "model is required"),
        ({"messages": []}, "empty"),
        ({"messages": "hi"}, "messages must be a valid list"),
        ({"messages": ["hi"]}, "messages[0] must be a JSON object"),
        (saying(role="king"), "messages[0].role"),
        (saying(content=None), "messages[0] needs a content"),
        (saying(content={"a": 1}), "messages[0].content must be a string or an array"),
        (saying(content="\ud800"), "surrogate"),
        (saying(type="image"), "messages[0].type must be 'text'"),
        (saying(audio={"id": "a"}), "messages[0].audio is not supported"),
        (
            saying(tool_calls=[{"function": {"name": "f", "arguments": "{"}}]),
            "arguments must hold a JSON object",
        ),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "1"}, "temperature must be a valid number"),
        ({"max_tokens": True}, "max_tokens must be a valid integer"),
        ({"max_tokens": -2}, "max_tokens must be greater than or equal to 0"),
        ({"n": 0}, "n must be greater than or equal to 1"),
        ({"n": 10**30}, "at most 136 choices"),
        ({"stop": [1]}, "stop"),
        ({"stop": ["a"] * 65}, "at most 64"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "less than or equal to 20"),
        ({"logit_bias": {"280": 1}}, "out of range"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logit_bias": {"9" * 19: 1}}, "logit_bias"),
        ({"stream_options": {"include_usag": True}}, "stream_options.include_usag is not supported"),
        ({"web_search_options": {}}, "web_search_options is not supported"),
        ({"modalities": ["audio"]}, "modalities[0] must be 'text'"),
        ({"\ud800": 1}, "unicode"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"tools": STRICT}, "uniqueItems"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice.function is required"),
        ({"reasoning_effort": "off"}, "reasoning_effort must be 'none'"),
        ({"response_format": {"type": "json_schema", "json_schema": SET}}, "needs a json_schema.schema"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}}, "not in tools"),
        ({"chat_template_kwargs": {"messages": []}}, "messages"),
    ],
    ids=lambda value: ascii(value)[:50],
)
def test_a_bad_chat_is_a_400_that_names_the_cause_even_if_it_would_stream(client, fields, cause):
    status, message = send(client, CHAT | {"stream": True} | fields)
    assert status == 400 and cause in message


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": [1.5]}, "prompt must be"),
        ({"prompt": ["a", [999]]}, "out of range"),
        ({"suffix": "b"}, "suffix must be ''"),
        ({"best_of": 2}, "best_of is not supported"),
    ],
    ids=str,
)
def test_a_bad_completion(client, fields, cause):
    status, message = send(client, {"model": "tuned", "prompt": "a"} | fields, "/v1/completions")
    assert status == 400 and cause in message


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff\xfe\xfd", b'{"n": NaN}', b"[" * 10**5], ids=lambda b: repr(b[:9])
)
def test_a_body_that_is_no_json_object(client, body):
    assert send(client, body)[0] == 400


def test_the_client_raises_its_own_errors(client, tiny):
    for name in ("other", str(tiny.folder.with_name("tuned")), str(tiny.folder)):
        with pytest.raises(openai.NotFoundError) as caught:
            client.chat.completions.create(**CHAT | {"model": name})
        assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    with pytest.raises(openai.NotFoundError):
        client.embeddings.create(model="tuned", input="a")
    for length in (
        512 - len(tiny.model.tokenizer.apply_chat_template(saying(content="")["messages"])),
        600,
        10**6,
    ):
        with pytest.raises(openai.BadRequestError) as caught:
            client.chat.completions.create(**CHAT | saying(content="x" * length))
        assert (caught.value.code, caught.value.type) == ("context_length_exceeded", "invalid_request_error")
        assert (
            caught.value.param == "messages"
            and "maximum context length is 512 tokens" in caught.value.message
        )
    assert send(client, method="GET")[0] == 405


def test_a_body_past_the_limit_is_a_413_whether_or_not_its_length_is_given(client):
    body = json.dumps(CHAT).encode().ljust(MAX_BODY_BYTES)
    assert send(client, body)[0] == 200
    assert send(client, iter([body, b" "]))[0] == send(client, **{"Content-Length": str(10**12)})[0] == 413


def test_no_url_is_fetched(client):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/a"
        image = saying(content=[{"type": "image_url", "image_url": {"url": url}}])
        assert send(client, CHAT | image)[0] == send(client, CHAT | schema({"$ref": url}))[0] == 400
        assert not select.select([bait], [], [], 0)[0]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "LOCALHOST:1"}, 200),
        ({"Host": "[::1]:1", "Origin": "http://localhost:3000"}, 200),
        ({"Host": "site.test"}, 403),
        ({"Host": "127.0.0.1.site.test"}, 403),
        ({"Host": "localhost:1@site.test"}, 403),
        ({"Origin": "https://site.test"}, 403),
        ({"Origin": "null"}, 403),
    ],
    ids=str,
)
def test_on_loopback_the_host_and_the_origin_must_be_local(client, headers, status):
    assert send(client, CHAT, **headers)[0] == status


def test_a_key_guards_every_route_and_elsewhere_any_host_will_do(tiny):
    with serving(tiny.model, tiny.adapters, api_key="sesame", is_local=False) as client:
        assert client.chat.completions.create(**CHAT, extra_headers={"Host": "site.test"}).choices
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="sesam").models.list()
        for headers in (
            {},
            {"Authorization": "Bearer "},
            {"Authorization": "Bearer é"},
            {"Authorization": "sesame"},
        ):
            assert (
                send(client, CHAT, **headers)[0] == send(client, None, "/health", "GET", **headers)[0] == 401
            )
        assert client.get(str(client.base_url.join("/health")), cast_to=object) == {"status": "ok"}


def cors(client, origin, method="OPTIONS", **headers):
    """The status, and the origin that a browser would show the answer to."""
    headers |= {"Origin": origin, "Access-Control-Request-Method": "POST"}
    headers["Access-Control-Request-Headers"] = asked = "authorization,content-type,x-stainless-os"
    with closing(HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)) as connection:
        connection.request(method, "/v1/chat/completions", json.dumps(CHAT), headers)
        response = connection.getresponse()
    if (method, response.status) == ("OPTIONS", 200):
        assert response.headers["Access-Control-Allow-Headers"] == asked
    return response.status, response.headers["Access-Control-Allow-Origin"]


@pytest.mark.parametrize("is_local", [True, False])
def test_only_local_and_named_pages_pass_a_preflight_and_they_still_need_the_key(tiny, is_local):
    settings = {"api_key": "sesame", "is_local": is_local, "origins": ["https://App.test/"]}
    key = {"Authorization": "Bearer sesame"}
    with serving(tiny.model, tiny.adapters, **settings) as client:
        for origin in ("http://localhost:5173", "http://[::1]", "https://app.test"):
            assert cors(client, origin) == cors(client, origin, "POST", **key) == (200, origin)
            assert cors(client, origin, "POST") == (401, origin)
        for origin in ("http://app.test", "https://app.test.site.test", "http://localhost.site.test", "null"):
            assert cors(client, origin) == (403 if is_local else 400, None)
            assert cors(client, origin, "POST", **key) == (403 if is_local else 200, None)
        assert cors(client, "https://app.test", Host="app.test")[0] == (403 if is_local else 200)
