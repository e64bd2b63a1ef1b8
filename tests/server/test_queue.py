"""Slots, the queue, clients that leave, failures and shutting down."""

import gc
import json
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import openai
import pytest

from support.serving import serving
from support.steps import step_sizes
from torch_lm_utils.generation.generation import Generation
from torch_lm_utils.server import listening

ENDLESS = {"model": "tuned", "prompt": "a", "max_tokens": 500, "extra_body": {"ignore_eos": True}}
SHORT = {"model": "tuned", "prompt": "a", "max_tokens": 1}


class Gate:
    """A processor that stops inside its generation's first step until it is opened."""

    def __init__(self):
        self.reached, self.opened, self.steps = threading.Event(), threading.Event(), 0

    def __call__(self, ids, logits):
        self.steps += 1
        self.reached.set()
        assert self.opened.wait(60)
        return logits


def test_requests_share_steps_up_to_the_slots_and_a_full_queue_is_a_429(tiny, processing):
    gate, fields = Gate(), ENDLESS | {"prompt": [5], "max_tokens": 9, "stream": True}
    processing(lambda: gate)
    with serving(tiny.model, tiny.adapters, slots=3, queue=2, draft=False) as client, step_sizes() as sizes:
        streams = [client.completions.create(**fields) for _ in range(5)]
        with pytest.raises(openai.RateLimitError) as caught:
            client.completions.create(**SHORT)
        gate.opened.set()
        assert caught.value.response.headers["Retry-After"] == "1"
        assert len({"".join(chunk.choices[0].text for chunk in stream) for stream in streams}) == 1
        assert max(sizes) == 3 and len(client.completions.create(n=5, **SHORT).choices) == 5


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot_and_its_memory(
    tiny, processing, monkeypatch, request, caplog, stream
):
    gate, noticed, cancel, logs = Gate(), threading.Event(), Generation.cancel, []

    def spy(generation):
        cancel(generation)
        logs.append(weakref.ref(generation.request.sequence))
        noticed.set()

    monkeypatch.setattr(Generation, "cancel", spy)
    request.addfinalizer(gc.enable)
    gc.disable()  # In a process with torch's many objects, a full collection is rare.
    processing(lambda: gate)
    with serving(tiny.model, tiny.adapters, slots=1, queue=1) as client:
        connection = HTTPConnection(client.base_url.host, client.base_url.port)
        fields = SHORT | {"max_tokens": 500, "ignore_eos": True, "n": 2, "stream": stream}
        connection.request("POST", "/v1/completions", json.dumps(fields))
        assert gate.reached.wait(60)
        connection.close()
        assert noticed.wait(60)
        gate.opened.set()
        processing(lambda: None)
        patient = client.with_options(max_retries=10)  # The places are free once the step has ended.
        assert len(patient.completions.create(n=2, **SHORT).choices) == 2
        assert [log() for log in logs] == [None]
    assert gate.steps == 1 and not caplog.records


def test_a_generation_that_fails_is_a_500_for_its_own_client_alone(tiny, processing, caplog):
    with serving(tiny.model, tiny.adapters, slots=2) as client:
        processing(lambda: gate)
        gate = Gate()
        other = client.completions.create(stream=True, **ENDLESS | {"max_tokens": 30})
        assert gate.reached.wait(60)
        processing(lambda: lambda *_: 1 / 0)
        failing = client.completions.create(stream=True, **SHORT)
        gate.opened.set()
        with pytest.raises(openai.APIError, match="Its log has the cause"):
            list(failing)
        with pytest.raises(openai.InternalServerError, match="Its log has the cause"):
            client.completions.create(n=3, **SHORT)
        expected = tiny.model.generate(
            "a", adapter=tiny.adapters["tuned"], max_new_tokens=30, ignore_eos=True
        )
        assert "".join(chunk.choices[0].text for chunk in other) == expected.text
    assert {record.exc_info[0] for record in caplog.records} == {ZeroDivisionError}


def test_shutting_down_ends_what_runs_or_waits_with_an_error(tiny, processing, monkeypatch, caplog):
    monkeypatch.setattr(listening, "GRACE_SECONDS", 0)
    processing(lambda: lambda _, logits: time.sleep(0.02) or logits)
    with ThreadPoolExecutor(2) as pool:
        with serving(tiny.model, tiny.adapters, slots=1) as client:
            own = openai.OpenAI(base_url=client.base_url, api_key="-", max_retries=0)
            readers = [pool.submit(list, own.completions.create(stream=True, **ENDLESS)) for _ in range(2)]
        for reader in readers:
            with pytest.raises(openai.APIError, match="shutting down"):
                reader.result(60)
    own.close()
    assert not caplog.records
