"""Paths as users give them, and the first bytes of a file, which tell its format."""

import os
from pathlib import Path
from typing import TypeAlias

StrPath: TypeAlias = str | os.PathLike[str]


def local_path(path: StrPath) -> Path:
    """A path as the user typed it, with `~` expanded."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser raises for a name like "~draft".


def leading_bytes(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)
