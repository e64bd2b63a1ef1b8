"""Thousands of mixed requests to one server: good ones, bad ones, and ones whose clients leave.

Every reply that finishes must be what the library gives that request alone, and memory must stay flat. Exits
with status 1 if a target is missed. Memory is read the way Linux reports it.
"""

import argparse
import json
import random
import sys
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import openai
import psutil

import torch_lm_utils as tlu
from benchmarks.checkpoints import SMALL, checkpoint
from benchmarks.report import MISSED, Table, verdict
from benchmarks.server_process import save_adapters, served

CLIENTS, CONVERSATIONS, PARTS, CACHE_MB = 12, 100, 5, 64
WORDS = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8").split()
SCHEMA = {"type": "object", "properties": {"tags": {"type": "array", "items": {"type": "string"}}}}
BAD_BODIES = [b"{", b"[]", b'{"model": "base"}', b'{"model": "base", "messages": [{}], "n": 0}', b"[" * 9999]
KINDS = {"whole": 8, "streamed": 6, "left early": 3, "bad body": 2, "overlong": 1}
ALLOWED_GROWTH_MB = 25
# Each route, and its field for the most new tokens.
LIMITS = {"completions": "max_tokens", "chat/completions": "max_tokens", "responses": "max_output_tokens"}


class Case(NamedTuple):
    route: str
    fields: dict[str, Any]
    texts: list[str]
    """Each choice's, from the library."""


def prompt_field(route: str, messages: list[dict[str, str]]) -> dict[str, Any]:
    if route == "completions":
        return {"prompt": messages[-1]["content"]}
    return {"input" if route == "responses" else "messages": messages}


def make_cases(model: tlu.Model, adapters: dict[str, tlu.Adapter | None]) -> list[Case]:
    """Completions, and conversations of up to three turns in either API, with all sorts of options."""
    rng, cases = random.Random(0), []
    for index in range(CONVERSATIONS):
        name, route = rng.choice([*adapters]), [*LIMITS, "chat/completions"][index % 4]
        is_chat, messages = route != "completions", []
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(WORDS) - 500)
            text = " ".join(WORDS[start : start + (500 if index % 50 == 1 else rng.randint(1, 30))])
            messages = [*messages, {"role": "user", "content": text}]
            options = rng.choice([{}, {"stop": [".", " and"]}, {"frequency_penalty": 1}, {"top_p": 0.8}])
            options |= {"temperature": rng.choice([0, 0.7, 1.2])}
            schema = SCHEMA if is_chat and rng.random() < 0.15 else None
            seed, limit = rng.randrange(1000), rng.randint(1, 24)
            n = 1 if route == "responses" else rng.choice([1, 1, 1, 1, 2])
            fields = {"model": name, "seed": seed, LIMITS[route]: limit, "n": n, **options}
            fields |= prompt_field(route, messages)
            if schema and route == "responses":
                fields["text"] = {"format": {"type": "json_schema", "name": "x", "schema": schema}}
            elif schema:
                fields["response_format"] = {
                    "type": "json_schema",
                    "json_schema": {"name": "x", "schema": schema},
                }
            alone = partial(model.chat, messages, literal=True) if is_chat else partial(model.generate, text)
            options |= {"adapter": adapters[name], "max_new_tokens": limit, "json_schema": schema}
            cases.append(Case(route, fields, [alone(seed=seed + i, **options).text for i in range(n)]))
            messages = [*messages, {"role": "assistant", "content": cases[-1].texts[0]}]
    return cases


def complete(client: openai.OpenAI, fields: dict[str, Any], *, stream: bool) -> tuple[list[str], int]:
    """Each choice's text, and how many of the prompt's tokens were cached."""
    is_chat = "messages" in fields
    create = (client.chat.completions if is_chat else client.completions).create
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    chunks = list(create(**fields, **streaming)) if stream else [create(**fields)]
    texts = [""] * fields["n"]
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        part = (choice.delta if stream else choice.message).content if is_chat else choice.text
        texts[choice.index] += part or ""
    return texts, chunks[-1].usage.prompt_tokens_details.cached_tokens


def respond(client: openai.OpenAI, fields: dict[str, Any], *, stream: bool) -> tuple[list[str], int]:
    """As `complete`, on /v1/responses."""
    result = client.responses.create(stream=stream, extra_body=fields)
    if not stream:
        return [result.output_text], result.usage.input_tokens_details.cached_tokens
    events = list(result)
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    return [text], events[-1].response.usage.input_tokens_details.cached_tokens


def one_request(client: openai.OpenAI, cases: list[Case], index: int) -> tuple[str, bool, int]:
    """Gives its kind, whether all was as it should be, and how many of its prompt's tokens were cached."""
    rng = random.Random(index)
    (kind,), (route, fields, texts) = rng.choices([*KINDS], KINDS.values()), cases[index % len(cases)]
    if kind in ("whole", "streamed"):
        ask = respond if route == "responses" else complete
        replies, cached = ask(client, fields, stream=kind == "streamed")
        return kind, replies == texts, cached

    with closing(HTTPConnection(client.base_url.host, client.base_url.port)) as connection:
        path = f"/v1/{route}"
        post = partial(
            connection.request, "POST", path, headers={"Authorization": f"Bearer {client.api_key}"}
        )
        if kind == "left early":
            post(json.dumps(fields | {LIMITS[route]: 4000, "stream": rng.random() < 0.5}))
            time.sleep(rng.random() * 0.5)
            return kind, True, 0
        long = "word " * rng.choice([9000, 200_000])
        overlong = prompt_field(route, [{"role": "user", "content": long}])
        post(json.dumps(fields | overlong) if kind == "overlong" else rng.choice(BAD_BODIES))
        response = connection.getresponse()
        code = json.load(response)["error"]["code"]
        return (
            kind,
            (response.status, code) == (400, "context_length_exceeded" if kind == "overlong" else None),
            0,
        )


def soak(requests: int, scratch: Path) -> list[Table]:
    folder = checkpoint(SMALL)
    paths = save_adapters(folder, 3, scratch)
    adapters = {"base": None} | {path.name: tlu.load_adapter(path) for path in paths}
    cases, results, readings = make_cases(tlu.load_model(folder, quantize="int8"), adapters), [], {}
    with (
        served(folder, paths, f"--cache-mb={CACHE_MB}") as (client, pid),
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        for part in range(PARTS):
            indices = range(requests * part // PARTS, requests * (part + 1) // PARTS)
            results += pool.map(partial(one_request, client, cases), indices)
            memory = psutil.Process(pid).memory_info()
            readings[f"after {indices.stop:,}"] = (memory.rss - memory.shared) / 1e6

    totals, good = (
        Counter(kind for kind, *_ in results),
        Counter(kind for kind, is_good, _ in results if is_good),
    )
    rows = [
        {"request": kind, "sent": f"{totals[kind]:,}"}
        | (
            {}
            if kind == "left early"
            else {"right": f"{good[kind]:,}"} | verdict("all", good[kind] == totals[kind])
        )
        for kind in KINDS
    ]
    note = (
        f"{CLIENTS} clients on {SMALL} in int8, with 3 adapters and a prompt cache of {CACHE_MB} MiB, "
        f"which {sum(cached > 0 for *_, cached in results):,} of the replies used."
    )
    # The allocator keeps more or fewer freed caches from one moment to the next, so a reading can be high.
    first, last = min([*readings.values()][:2]), min([*readings.values()][-2:])
    row = {when: f"{size:,.0f}" for when, size in readings.items()}
    row |= verdict(f"grows by at most {ALLOWED_GROWTH_MB}", last - first <= ALLOWED_GROWTH_MB)
    return [
        Table("Mixed requests", note, rows),
        Table(
            "The server's memory",
            "Anonymous MB. Growth is from the lower of the first two to that of the last two.",
            [row],
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    warnings.filterwarnings("ignore", "deprecated$")  # OpenAI's client says this of /v1/completions.
    with TemporaryDirectory() as scratch:
        text = "\n".join(table.markdown() for table in soak(parser.parse_args().requests, Path(scratch)))
    print(text)
    sys.exit(MISSED in text)


if __name__ == "__main__":
    main()
