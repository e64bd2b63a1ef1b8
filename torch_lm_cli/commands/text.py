"""The commands that generate text: `generate`, `chat` and `serve`."""

import os
import signal
import sys
from argparse import Namespace
from contextlib import suppress
from typing import Any, Literal

from torch_lm_cli.commands import flags
from torch_lm_cli.commands.conversation import Chat, show_generation
from torch_lm_cli.messages import MISTAKE, complain
from torch_lm_utils.errors import ContextOverflowError
from torch_lm_utils.generation.options import Options
from torch_lm_utils.lora import load_adapter
from torch_lm_utils.media.pictures import loaded
from torch_lm_utils.runtime.loading import load_model
from torch_lm_utils.runtime.model import Model
from torch_lm_utils.runtime.session import Session
from torch_lm_utils.storage.formats.json_file import read_json
from torch_lm_utils.storage.system.paths import local_path


def generate(args: Namespace) -> None:
    options = _options(args)  # First, as calibrating the model can take minutes.
    _, session = _load(args)
    show_generation(session.generate(flags.text_or_stdin(args.prompt), **options))


def chat(args: Namespace) -> int:
    pictures = [loaded({"type": "image", "image": path}) for path in args.image]
    options = _options(args) | flags.given(args, "system")
    conversation, status = Chat(*_load(args), options, pictures), 0
    if args.message is not None:
        show_generation(conversation.reply(flags.text_or_stdin(args.message)))
    elif sys.stdin.isatty():
        from torch_lm_cli.commands.terminal import converse

        converse(conversation)
    else:
        for line in filter(None, map(str.strip, flags.stdin_lines())):
            try:
                with suppress(KeyboardInterrupt):
                    show_generation(conversation.reply(line))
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
    listener = Listener(api_key=key, origins=args.allow_origin or (), **flags.given(args, "host", "port"))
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


def _load(args: Namespace) -> tuple[Model, Session]:
    model, adapter = flags.load(args, quantize=args.quantize, calibration=flags.calibration(args))
    return model, model.session(adapter=adapter, **_session_options(args), **flags.given(args, "keep_first"))


def _session_options(args: Namespace) -> dict[str, Any]:
    cache_dtype = flags.cache_dtype(args)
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
