"""How the command says that something is wrong."""

import sys

MISTAKE = 2
"""The exit status for anything that could not be done. 1 is left for `check` to tell a difference."""


def complain(kind: str, message: object) -> None:
    """One line on stderr. It may quote names from files, so control characters are spelt out."""
    line = " ".join(map(str.strip, str(message).splitlines()))
    printable = "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)
    print(f"torch-lm: {kind}: {printable}", file=sys.stderr)
