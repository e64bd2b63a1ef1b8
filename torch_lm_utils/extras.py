"""The packages that only some features need."""

from importlib import import_module
from typing import Any

from torch_lm_utils.errors import UnsupportedError

_EXTRA_OF = {"flatbuffers": "tflite", "matplotlib": "plot", "peft": "check", "transformers": "check"}


class MissingExtraError(UnsupportedError, ImportError):
    """An optional package is not installed."""


def import_extra(name: str) -> Any:
    """The package `name`, or an error that gives the command to install it."""
    try:
        return import_module(name)
    except ImportError as error:
        command = f'pip install "torch_lm_utils[{_EXTRA_OF.get(name, name)}]"'
        raise MissingExtraError(f"This needs the {name} package: {command}") from error
