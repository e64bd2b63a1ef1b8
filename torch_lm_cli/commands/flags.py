"""From the flags that several commands share to the library's arguments, models and adapters."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from io import TextIOWrapper
from typing import Any, cast

import torch

from torch_lm_utils.lora import Adapter, load_adapter
from torch_lm_utils.runtime.calibration import Calibration
from torch_lm_utils.runtime.loading import load_model
from torch_lm_utils.runtime.model import Model
from torch_lm_utils.storage.formats.text_file import TextFile
from torch_lm_utils.storage.system.paths import local_path

SOURCE = ("revision", "subfolder")
LOADING = (*SOURCE, "weight_dir", "device", "backend")
FILTERS = ("include", "exclude", "layers", "lora_scaling")


def given(args: Namespace, *names: str) -> dict[str, Any]:
    """Those of these flags that were given, so that the defaults stay the library's."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def set_threads(args: Namespace) -> None:
    if args.threads:
        torch.set_num_threads(args.threads)


def adapter_options(args: Namespace) -> dict[str, Any]:
    options = given(args, *FILTERS, "adapter_revision", "adapter_subfolder")
    if options and args.adapter is None:
        raise ValueError(f"--{next(iter(options)).replace('_', '-')} needs an --adapter.")
    return {name.removeprefix("adapter_"): value for name, value in options.items()}


def cache_dtype(args: Namespace) -> torch.dtype | None:
    return getattr(torch, args.cache_dtype) if args.cache_dtype else None


def calibration(args: Namespace) -> Calibration:
    if args.calibration is None:
        return None
    if args.calibration == ["auto"]:
        return "auto"
    if "auto" in args.calibration:
        raise ValueError("--calibration takes either auto or files, not both.")
    return [TextFile.read(local_path(file)).text().replace("\r\n", "\n") for file in args.calibration]


def load(args: Namespace, **quantizing: Any) -> tuple[Model, Adapter | None]:
    set_threads(args)
    options = adapter_options(args)
    model = load_model(args.model, **quantizing, **given(args, *LOADING))
    if args.adapter is None:
        return model, None
    adapters = [load_adapter(source, config=model.config.fields, **options) for source in args.adapter]
    return model, sum(adapters[1:], adapters[0])


def text_or_stdin(argument: str) -> str:
    return "".join(stdin_lines()) if argument == "-" else argument


def stdin_lines() -> Iterator[str]:
    """The lines of standard input, as UTF-8 with or without a byte order mark, and with any line ends."""
    cast(TextIOWrapper, sys.stdin).reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        yield from iter(sys.stdin.readline, "")
    except UnicodeDecodeError as error:
        raise ValueError(f"stdin is not UTF-8 text ({error}). Save it as UTF-8.") from None
