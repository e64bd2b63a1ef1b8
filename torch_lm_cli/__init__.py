"""The `torch-lm` command. It is a package of its own, so that `--help` does not wait for torch."""

import errno
import io
import os
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence

from torch_lm_cli.arguments import parse
from torch_lm_cli.messages import MISTAKE, complain

__all__ = ["main"]

# What a shell reports for a program that these signals end.
_INTERRUPTED, _CLOSED_PIPE = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default the process's own, and give its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # On Windows, a pipe or a file would get an old code page.
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    args = parse(argv)
    try:
        from torch_lm_cli import commands

        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: complain("warning", message)
            status = getattr(commands, args.command)(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (ValueError, OSError) as error:
        if _is_closed_pipe(error):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit.
            return _CLOSED_PIPE
        message = str(error).replace("overwrite=True", "--force")
        complain("error", f"{message}{_flags_for(message, args)}")
        return MISTAKE
    return status or 0


def _is_closed_pipe(error: Exception) -> bool:
    """Windows calls a write to one an invalid argument."""
    is_invalid_write = isinstance(error, OSError) and error.errno == errno.EINVAL and error.filename is None
    return isinstance(error, BrokenPipeError) or (os.name == "nt" and is_invalid_write)


def _flags_for(message: str, args: Namespace) -> str:
    """The library's advice names Python arguments, such as `lora_scaling=`. This names their flags."""
    named = re.findall(r"(\w+)=", message)
    flags = [f"--{name.replace('_', '-')}" for name in vars(args) if name.removeprefix("adapter_") in named]
    return f" (see {', '.join(flags)})" if flags else ""
