"""One function for each subcommand: it hands its flags to the library, and prints what comes back."""

from torch_lm_cli.commands.files import convert, export, quantize, weights
from torch_lm_cli.commands.reports import bench, check, info, inspect
from torch_lm_cli.commands.text import chat, generate, serve

__all__ = [
    "bench",
    "chat",
    "check",
    "convert",
    "export",
    "generate",
    "info",
    "inspect",
    "quantize",
    "serve",
    "weights",
]
