"""One function for each subcommand: it hands its flags to the library, and prints what comes back."""

import os
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from io import TextIOWrapper
from pathlib import Path
from typing import Any, Literal, cast

import torch

from torch_lm_cli.messages import MISTAKE, complain
from torch_lm_utils import diagnostics, external
from torch_lm_utils.display import format_bytes
from torch_lm_utils.errors import ContextOverflowError
from torch_lm_utils.external.saving import save_checkpoint
from torch_lm_utils.generation.generation import Generation
from torch_lm_utils.lora import Adapter, load_adapter
from torch_lm_utils.lora.saving import PEFT_FOLDER
from torch_lm_utils.runtime.calibration import Calibration
from torch_lm_utils.runtime.exporting import EXPORT_FOLDER
from torch_lm_utils.runtime.info import info as library_info
from torch_lm_utils.runtime.loading import load_model
from torch_lm_utils.runtime.model import Model
from torch_lm_utils.runtime.pictures import loaded
from torch_lm_utils.runtime.saving import MODEL_FOLDER
from torch_lm_utils.runtime.session import Session
from torch_lm_utils.storage.json_file import read_json
from torch_lm_utils.storage.overwriting import FolderKind, Target
from torch_lm_utils.storage.source import Source, local_path
from torch_lm_utils.storage.text_file import TextFile
from torch_lm_utils.text.messages import text_part

_SOURCE = ("revision", "subfolder")
_LOADING = (*_SOURCE, "weight_dir", "device", "backend")
_FILTERS = ("include", "exclude", "layers", "lora_scaling")
_GENERATION = (
    "max_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "seed",
    "stop",
    "ignore_eos",
    "regex",
)
_FORMATS = {".gguf": "gguf", ".tflite": "litert"}
_TERMINAL_ROWS = 16


def generate(args: Namespace) -> None:
    options = _options(args)  # First, as calibrating the model can take minutes.
    _stream(_session(args).generate(_text(args.prompt), **options))


def chat(args: Namespace) -> int:
    pictures = [loaded({"type": "image", "image": path}) for path in args.images]
    options, session, status = _options(args) | _given(args, "system"), _session(args), 0

    def reply(text: str) -> Generation:
        if pictures and not session.messages:
            return session.chat([{"role": "user", "content": [*pictures, text_part(text)]}], **options)
        return session.chat(text, **options)

    if args.message is not None:
        _stream(reply(_text(args.message)))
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
    names = [args.name or ((path.name or path.resolve().name) if path.exists() else args.model)]
    names += [name for name, _ in args.adapters]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"The name {twice[0]!r} is given twice. The model's own is {names[0]!r}.")
    key = os.environ.get("TORCH_LM_API_KEY") if args.api_key is None else args.api_key
    listener = Listener(api_key=key, **_given(args, "host", "port"))
    with listener.socket:
        draft = _draft(args)
        model, _ = _load(args, quantize=args.quantize, calibration=_calibration(args))
        adapters = [None, *(load_adapter(source, config=model.config.fields) for _, source in args.adapters)]
        settings = _given(args, "slots", "queue", "memory_mb", "cache_mb") | _session_options(args)
        service = Service(model, dict(zip(names, adapters, strict=True)), draft=draft, **settings)
        server = Server(service, listener)
        signal.signal(signal.SIGTERM, server.handle_exit)  # Or uvicorn would end by dying of the signal.
        print(f"Serving {', '.join(names)} at {listener.url}", file=sys.stderr, flush=True)
        server.run()


def inspect(args: Namespace) -> None:
    folded = sys.stdout.isatty() and not args.all
    for summary in diagnostics.describe(args.source, **_given(args, *_LOADING, *_FILTERS, "config")):
        print(summary.text(_TERMINAL_ROWS if folded else None))


def convert(args: Namespace) -> None:
    format = args.format or _FORMATS.get(Path(args.out).suffix.lower(), "peft")
    _check_out(args.out, args.force, PEFT_FOLDER if format == "peft" else None)
    adapter = load_adapter(args.source, **_given(args, *_SOURCE, *_FILTERS, "config"))
    adapter.save(args.out, format, args.config, overwrite=args.force)
    print(f"Wrote {len(adapter):,} modules to {args.out} as {format}.")


def quantize(args: Namespace) -> None:
    _check_out(args.out, args.force, MODEL_FOLDER)
    calibration = _calibration(args)
    model, adapter = _load(args)
    adapter = adapter or model._base.adapter
    kind, was_quantized = args.quantize or "int8", model._base.weights.is_quantized
    if adapter is not None:
        model = model.merged(adapter, quantize=kind, calibration=calibration)
    elif args.quantize or calibration or not was_quantized:
        model, _ = _load(args, quantize=kind, calibration=calibration)
    model.save(args.out, overwrite=args.force)
    formats = " + ".join(model._base.weights.formats()) if was_quantized else kind
    print(f"Wrote {args.out} as {'calibrated ' if calibration else ''}{formats}.")
    if kind == "int4" and not (calibration or was_quantized):
        complain("tip", "--calibration auto takes a few minutes, and cuts int4's error to about a third.")


def export(args: Namespace) -> None:
    _check_out(args.out, args.force, EXPORT_FOLDER)
    options = _given(args, "runtime", "quantize", "cache_length", "chunks", "lora_rank")
    if args.token_batches:
        options["token_batches"] = [size for sizes in args.token_batches for size in sizes]
    calibration = _calibration(args)
    model, adapter = _load(args)
    model.export(args.out, calibration=calibration, adapter=adapter, overwrite=args.force, **options)
    print(f"Wrote {args.out} for {args.runtime}.")


def weights(args: Namespace) -> None:
    options = _given(args, "mode", "weight_dir", "new_weight_dir", "file_ids", "allow_outside")
    match args.action:
        case "save":
            _check_out(args.path, args.force)
            source = Source(args.source, **_given(args, *_SOURCE))
            print(save_checkpoint(source, args.path, overwrite=args.force, **options))
        case "move":
            print(external.move(args.path, args.new_path, overwrite=args.force, **options))
        case "inline":
            _check_out(args.out, args.force)
            external.inline(args.path, args.out, overwrite=args.force, **options)
            print(f"Wrote {args.out}.")
        case "prune":
            print(f"Freed {format_bytes(external.prune(args.weight_dir))}.")
        case "verify":
            print(f"Every weight is there, and {external.verify(args.path, **options):,} hashes match.")


def info(args: Namespace) -> None:
    _set_threads(args)
    print(library_info())


def bench(args: Namespace) -> None:
    model, adapter = _load(args, quantize=args.quantize, calibration=_calibration(args))
    print(diagnostics.bench(model, adapter, **_given(args, "prompt_tokens", "new_tokens", "repeats")))


def check(args: Namespace) -> int:
    _set_threads(args)
    adapter, *others = args.adapter or [None]
    if others:
        raise ValueError("check compares one adapter with PEFT. Check each --adapter on its own.")
    result = diagnostics.check(
        args.model,
        adapter=adapter,
        adapter_options=_adapter_options(args),
        text=args.text and _text(args.text),
        calibration=_calibration(args),
        **_given(args, *_LOADING, "quantize", "max_kl", "original"),
    )
    print(result)
    return 0 if result.agrees else 1


def _given(args: Namespace, *names: str) -> dict[str, Any]:
    """Those of these flags that were given, so that the defaults stay the library's."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def _set_threads(args: Namespace) -> None:
    if args.threads:
        torch.set_num_threads(args.threads)


def _adapter_options(args: Namespace) -> dict[str, Any]:
    given = _given(args, *_FILTERS, "adapter_revision", "adapter_subfolder")
    if given and args.adapter is None:
        raise ValueError(f"--{next(iter(given)).replace('_', '-')} needs an --adapter.")
    return {name.removeprefix("adapter_"): value for name, value in given.items()}


def _calibration(args: Namespace) -> Calibration:
    if args.calibration is None:
        return None
    if args.calibration == ["auto"]:
        return "auto"
    if "auto" in args.calibration:
        raise ValueError("--calibration takes either auto or files, not both.")
    return [TextFile.read(local_path(file)).text().replace("\r\n", "\n") for file in args.calibration]


def _load(args: Namespace, **quantizing: Any) -> tuple[Model, Adapter | None]:
    _set_threads(args)
    options = _adapter_options(args)
    model = load_model(args.model, **quantizing, **_given(args, *_LOADING))
    if args.adapter is None:
        return model, None
    adapters = [load_adapter(source, config=model.config.fields, **options) for source in args.adapter]
    return model, sum(adapters[1:], adapters[0])


def _session(args: Namespace) -> Session:
    model, adapter = _load(args, quantize=args.quantize, calibration=_calibration(args))
    return model.session(adapter=adapter, **_session_options(args), **_given(args, "keep_first"))


def _session_options(args: Namespace) -> dict[str, Any]:
    cache_dtype = args.cache_dtype and getattr(torch, args.cache_dtype)
    return _given(args, "token_batch", "chunks", "max_length", "slide") | {"cache_dtype": cache_dtype}


def _options(args: Namespace) -> dict[str, Any]:
    schema = read_json(args.json_schema) if args.json_schema else None
    return _given(args, *_GENERATION) | {"json_schema": schema, "draft": _draft(args)}


def _draft(args: Namespace) -> Model | Literal["lookup", False]:
    word = "lookup" if args.draft is None else args.draft.lower()
    if word not in ("lookup", "false", "none", "off"):
        return load_model(args.draft, quantize=args.draft_quantize)
    if args.draft_quantize:
        raise ValueError("--draft-quantize needs a model as --draft.")
    return "lookup" if word == "lookup" else False


def _check_out(out: str, force: bool, kind: FolderKind | None = None) -> None:
    """Before any long work. Unlike a save in Python, a command does not replace even our own earlier save."""
    if kind is None:
        Target(out, force).check_file(lambda _: False)
    else:
        Target(out, force).check_folder(kind._replace(ours=lambda _: ()))


def _text(argument: str) -> str:
    return "".join(_stdin()) if argument == "-" else argument


def _stdin() -> Iterator[str]:
    """The lines of standard input, as UTF-8 with or without a byte order mark, and with any line ends."""
    cast(TextIOWrapper, sys.stdin).reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        yield from iter(sys.stdin.readline, "")
    except UnicodeDecodeError as error:
        raise ValueError(f"stdin is not UTF-8 text ({error}). Save it as UTF-8.") from None


def _lines() -> Iterator[str]:
    """The lines of stdin that are not blank, each asked for if a person is typing them."""
    lines, typing = _stdin(), sys.stdin.isatty()
    if typing:
        print("Ctrl-C ends a reply, and Ctrl-D leaves.", file=sys.stderr)
    while True:
        if typing:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := next(lines, "")):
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
