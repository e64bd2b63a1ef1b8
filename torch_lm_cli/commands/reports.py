"""The commands that report: `inspect`, `info`, `bench` and `check`."""

import sys
from argparse import Namespace

from torch_lm_cli.commands import flags
from torch_lm_utils import diagnostics
from torch_lm_utils.runtime.info import info as library_info

_TERMINAL_ROWS = 16


def inspect(args: Namespace) -> None:
    folded = sys.stdout.isatty() and not args.all
    for summary in diagnostics.describe(
        args.source, **flags.given(args, *flags.LOADING, *flags.FILTERS, "config")
    ):
        print(summary.text(_TERMINAL_ROWS if folded else None))


def info(args: Namespace) -> None:
    flags.set_threads(args)
    print(library_info())


def bench(args: Namespace) -> None:
    model, adapter = flags.load(args, quantize=args.quantize, calibration=flags.calibration(args))
    counts = flags.given(args, "prompt_tokens", "new_tokens", "repeats")
    print(diagnostics.bench(model, adapter, **counts).text())


def check(args: Namespace) -> int:
    flags.set_threads(args)
    adapter, *others = args.adapter or [None]
    if others:
        raise ValueError("check compares one adapter with PEFT. Check each --adapter on its own.")
    result = diagnostics.check(
        args.model,
        adapter=adapter,
        adapter_options=flags.adapter_options(args),
        text=args.text and flags.text_or_stdin(args.text),
        calibration=flags.calibration(args),
        cache_dtype=flags.cache_dtype(args),
        **flags.given(args, *flags.LOADING, "quantize", "max_kl", "original"),
    )
    print(result)
    return 0 if result.agrees else 1
