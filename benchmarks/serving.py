"""What a JSON schema costs, and what clients get from the server."""

import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import jsonschema
import openai

import torch_lm_utils as tlu
from benchmarks.checkpoints import SMALL, checkpoint
from benchmarks.engines import interleaved_medians
from benchmarks.gguf_files import gguf_file
from benchmarks.llama_cpp_peer import LlamaCpp
from benchmarks.report import PEER, Table, verdict
from benchmarks.server_process import save_adapters, served
from benchmarks.settings import Settings

SAMPLES = 100
TOPICS = ("tides", "glass", "bees", "maps", "bread", "comets", "chess", "rain")


def _closed(**properties: object) -> dict[str, object]:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


_WORDS = {"type": "string", "maxLength": 30}
SCHEMA = _closed(
    name=_WORDS,
    age={"type": "integer", "minimum": 0, "maximum": 120},
    address=_closed(city=_WORDS, code={"type": "string", "pattern": "^[0-9]{5}$"}),
    pets={"type": "array", "items": _closed(kind={"enum": ["cat", "dog"]}, name=_WORDS), "maxItems": 3},
)


def schema_cost(settings: Settings) -> Iterator[Table]:
    """Sampled replies that are held to a nested schema, beside free ones."""
    rows = []
    for name in dict.fromkeys([settings.model, SMALL]):
        model = tlu.load_model(checkpoint(name), quantize="int8", backend="native")
        chat = partial(model.chat, "Invent a person with pets, in JSON.", temperature=1.0, draft=False)
        batch = model.batch()
        replies = [batch.add(chat(json_schema=SCHEMA, seed=seed)) for seed in range(SAMPLES)]
        valid = sum(_is_valid(reply.text) for reply in replies)

        seconds, steps = [0.0, 0.0], [0, 0]
        for seed in range(2 * settings.repeats):
            pair = chat(seed=seed, ignore_eos=True), chat(seed=seed, json_schema=SCHEMA)
            for _ in zip(*pair, strict=False):
                pass
            for index, each in enumerate(pair):
                seconds[index] += each.stats.decode_seconds
                steps[index] += each.stats.decode_steps
        free, held = (count / total for count, total in zip(steps, seconds, strict=True))
        row = {
            "model": name,
            "valid": f"{valid} of {SAMPLES}",
            "free": f"{free:,.1f}",
            "held": f"{held:,.1f}",
        }
        cost = 1 - held / free
        rows.append(
            row | {"cost": f"{cost:.1%}"} | verdict("all, and under 10%", valid == SAMPLES and cost < 0.1)
        )
    note = (
        "Replies sampled at temperature 1 and checked by jsonschema, and decode tokens/s in int8 with no "
        "draft. A free reply and one that is held to the schema alternate at every token."
    )
    yield Table("A JSON schema", note, rows)


def clients(settings: Settings) -> Iterator[Table]:
    """OpenAI's client on the server, beside the library and llama.cpp on the same requests."""
    folder, count = checkpoint(settings.model), settings.decode
    model, everyone = tlu.load_model(folder, quantize="int8", backend="native"), range(len(TOPICS))
    chats = [[{"role": "user", "content": f"Tell me about {topic}."}] for topic in TOPICS]
    with TemporaryDirectory() as scratch:
        paths = save_adapters(folder, len(TOPICS), Path(scratch))
        adapters = [tlu.load_adapter(path) for path in paths]

        def alone(i: int) -> tlu.Generation:
            options = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True, "draft": False}
            return model.chat(chats[i], adapter=adapters[i], **options)

        texts, steps = [], []
        for i in everyone:
            texts.append((reply := alone(i)).text)
            steps.append(
                [model.tokenizer.apply_chat_template(chats[i]), *([t] for t in reply.token_ids[:-1])]
            )
            adapters[i].save(paths[i].with_suffix(".gguf"), "gguf", folder)

        def ask(client: openai.OpenAI, i: int, stream: bool = True) -> None:
            fields = {
                "max_tokens": count,
                "temperature": 0,
                "extra_body": {"ignore_eos": True},
                "stream": stream,
            }
            found = client.chat.completions.create(model=paths[i].name, messages=chats[i], **fields)
            parts = [chunk.choices[0].delta for chunk in found] if stream else [found.choices[0].message]
            if "".join(part.content or "" for part in parts) != texts[i]:
                raise AssertionError("The server's reply is not the library's.")

        def together() -> list[str]:
            return [each.text for each in list(map(model.batch().add, map(alone, everyone)))]

        def peer(flash_attention: bool) -> Callable[[], dict[str, float]]:
            engines = [
                LlamaCpp(gguf_file(folder, "Q8_0"), context=256, flash_attention=flash_attention, lora=lora)
                for lora in (path.with_suffix(".gguf") for path in paths)
            ]
            for engine in engines:
                engine.seconds(steps[0][1:2])  # Faults the weights in.

            def trial() -> dict[str, float]:
                for engine in engines:
                    engine.reset()
                return {"seconds": sum(map(LlamaCpp.seconds, engines, steps))}

            return trial

        flags = "--draft=false", "--cache-mb=0"
        with served(folder, paths, *flags) as (client, _), ThreadPoolExecutor(len(TOPICS)) as pool:
            trials = {
                "one": partial(_timed, partial(ask, client, 0)),
                "eight": partial(_timed, lambda: list(pool.map(partial(ask, client), everyone))),
            }
            trials["batch"] = partial(_timed, together)
            trials["eight"]()
            found = interleaved_medians(
                trials | {flash: peer(flash) for flash in (False, True)}, settings.repeats
            )
            shares = {
                stream: _share(lambda: list(alone(0)), partial(ask, client, 0, stream), 3 * settings.repeats)
                for stream in (True, False)
            }

    one = count / found["one"]["seconds"]
    eight, batch = (len(TOPICS) * count / found[name]["seconds"] for name in ("eight", "batch"))
    theirs = len(TOPICS) * count / min(found[flash]["seconds"] for flash in (False, True))
    rows = [
        {"figure": "one client, tokens/s", "value": f"{one:,.1f}"},
        {"figure": "eight clients with eight adapters, in all", "value": f"{eight:,.1f} ({eight / one:.2f}x)"}
        | verdict("2.5x", eight >= 2.5 * one),
        {"figure": "the same eight in the library's batch", "value": f"{batch:,.1f} ({batch / one:.2f}x)"},
        {"figure": f"{PEER}, one after another", "value": f"{theirs:,.1f} (ours is {eight / theirs:.2f}x)"}
        | verdict("2x", eight >= 2 * theirs),
        *(
            {"figure": f"one client's share of the library's speed, {how}", "value": f"{shares[stream]:.1%}"}
            | verdict("95%", shares[stream] >= 0.95)
            for stream, how in ((True, "streamed"), (False, "whole"))
        ),
    ]
    note = (
        f"{settings.model} in int8 (Q8_0 for {PEER}) with rank-16 adapters, and no drafts or prompt "
        f"cache. Each chat has {len(steps[0][0])} prompt tokens and {count} new ones, and is timed from "
        "request to last token. OpenAI's client streams them, on the server's own cores."
    )
    yield Table("The server", note, rows)


def _is_valid(text: str) -> bool:
    try:
        jsonschema.validate(json.loads(text), SCHEMA)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def _timed(work: Callable[[], object]) -> dict[str, float]:
    start = time.perf_counter()
    work()
    return {"seconds": time.perf_counter() - start}


def _share(library: Callable[[], object], server: Callable[[], object], pairs: int) -> float:
    """The difference is smaller than a shared machine's drift, so each run is compared with its neighbour."""
    return median(_timed(library)["seconds"] / _timed(server)["seconds"] for _ in range(pairs))
