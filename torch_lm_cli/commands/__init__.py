"""One function for each subcommand: it hands its flags to the library, and prints what comes back."""

from argparse import Namespace
from collections.abc import Callable

from torch_lm_cli.commands.files import convert, export, extract, merge, quantize, weights
from torch_lm_cli.commands.reports import bench, check, info, inspect
from torch_lm_cli.commands.text import chat, generate, serve
from torch_lm_cli.commands.training import finetune

_ALL = (
    bench,
    chat,
    check,
    convert,
    export,
    extract,
    finetune,
    generate,
    info,
    inspect,
    merge,
    quantize,
    serve,
    weights,
)
COMMANDS: dict[str, Callable[[Namespace], int | None]] = {command.__name__: command for command in _ALL}
