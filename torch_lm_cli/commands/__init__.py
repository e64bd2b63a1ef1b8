"""One function for each subcommand: it hands its flags to the library, and prints what comes back."""

# ruff: noqa: F401
from torch_lm_cli.commands.files import convert, export, extract, merge, quantize, weights
from torch_lm_cli.commands.reports import bench, check, info, inspect
from torch_lm_cli.commands.text import chat, generate, serve
from torch_lm_cli.commands.training import finetune
