"""The packages that only some formats need."""

from importlib import import_module
from typing import Any

from torch_lm_utils.errors import UnsupportedError


class MissingExtraError(UnsupportedError, ImportError):
    """A format's package is not installed."""


def import_extra(name: str) -> Any:
    """The package `name`, which is also the name of the extra that installs it."""
    try:
        return import_module(name)
    except ImportError as error:
        raise MissingExtraError(
            f'A .{name} file needs the {name} package: pip install "torch_lm_utils[{name}]"'
        ) from error
