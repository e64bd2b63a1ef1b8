"""The commands that generate text: `generate`, `chat` and `serve`."""

import os
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, Literal

import torch

from torch_lm_cli.commands import flags
from torch_lm_cli.messages import MISTAKE, complain
from torch_lm_utils.errors import ContextOverflowError
from torch_lm_utils.generation.generation import Generation
from torch_lm_utils.generation.options import Options
from torch_lm_utils.lora import load_adapter
from torch_lm_utils.media.pictures import loaded
from torch_lm_utils.runtime.loading import load_model
from torch_lm_utils.runtime.model import Model
from torch_lm_utils.runtime.session import Session
from torch_lm_utils.storage.formats.json_file import read_json
from torch_lm_utils.storage.system.paths import local_path
from torch_lm_utils.text.templates.messages import text_part


def generate(args: Namespace) -> None:
    options = _options(args)  # First, as calibrating the model can take minutes.
    _stream(_session(args).generate(flags.text_or_stdin(args.prompt), **options))


def chat(args: Namespace) -> int:
    pictures = [loaded({"type": "image", "image": path}) for path in args.images]
    options = _options(args) | flags.given(args, "system")
    session, status = _session(args), 0

    def reply(text: str) -> Generation:
        if pictures and not session.messages:
            return session.chat([{"role": "user", "content": [*pictures, text_part(text)]}], **options)
        return session.chat(text, **options)

    if args.message is not None:
        _stream(reply(flags.text_or_stdin(args.message)))
        return status
    for line in _lines():
        try:
            _stream(reply(line))
        except KeyboardInterrupt:
            print(flush=True)
        except ContextOverflowError as error:  # The session is as it was, and a shorter message may fit.
            complain("error", error)
            status = MISTAKE
    return status


def serve(args: Namespace) -> None:
    from torch_lm_utils.server.listening import Listener, Server
    from torch_lm_utils.server.service import Service

    path = local_path(args.model)
    default_name = (path.name or path.resolve().name) if path.exists() else args.model
    names = [args.name or default_name, *(name for name, _ in args.adapters)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"The name {twice[0]!r} is given twice. The model's own is {names[0]!r}.")
    key = os.environ.get("TORCH_LM_API_KEY") if args.api_key is None else args.api_key
    listener = Listener(api_key=key, **flags.given(args, "host", "port"))
    with listener.socket:
        draft = _draft(args)
        model, _ = flags.load(args, quantize=args.quantize, calibration=flags.calibration(args))
        adapters = [None, *(load_adapter(source, config=model.config.fields) for _, source in args.adapters)]
        settings = flags.given(args, "slots", "queue", "memory_mb", "cache_mb") | _session_options(args)
        service = Service(model, dict(zip(names, adapters, strict=True)), draft=draft, **settings)
        server = Server(service, listener)
        signal.signal(signal.SIGTERM, server.handle_exit)  # Or uvicorn would end by dying of the signal.
        print(f"Serving {', '.join(names)} at {listener.url}", file=sys.stderr, flush=True)
        server.run()


def _session(args: Namespace) -> Session:
    model, adapter = flags.load(args, quantize=args.quantize, calibration=flags.calibration(args))
    return model.session(adapter=adapter, **_session_options(args), **flags.given(args, "keep_first"))


def _session_options(args: Namespace) -> dict[str, Any]:
    cache_dtype = args.cache_dtype and getattr(torch, args.cache_dtype)
    return flags.given(args, "token_batch", "chunks", "max_length", "slide") | {"cache_dtype": cache_dtype}


def _options(args: Namespace) -> dict[str, Any]:
    schema = read_json(args.json_schema) if args.json_schema else None
    return flags.given(args, *Options.__annotations__) | {"json_schema": schema, "draft": _draft(args)}


def _draft(args: Namespace) -> Model | Literal["lookup", False]:
    word = "lookup" if args.draft is None else args.draft.lower()
    if word not in ("lookup", "false", "none", "off"):
        return load_model(args.draft, quantize=args.draft_quantize)
    if args.draft_quantize:
        raise ValueError("--draft-quantize needs a model as --draft.")
    return "lookup" if word == "lookup" else False


def _lines() -> Iterator[str]:
    """The lines of stdin that are not blank, each asked for if a person is typing them."""
    lines, typing = flags.stdin_lines(), sys.stdin.isatty()
    if typing:
        print("Ctrl-C ends a reply, and Ctrl-D leaves.", file=sys.stderr)
    while True:
        if typing:
            print("> ", end="", file=sys.stderr, flush=True)
        line = next(lines, "")
        if not line:
            break
        if line.strip():
            yield line.strip()
    if typing:
        print(file=sys.stderr)


def _stream(generation: Generation) -> None:
    for piece in generation:
        print(piece, end="", flush=True)
    print(flush=True)
    print(f"[{generation.stats}; ended by {generation.stop_reason}]", file=sys.stderr)
