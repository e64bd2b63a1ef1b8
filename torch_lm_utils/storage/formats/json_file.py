"""The one reader of JSON files, and the check that a file is more than a Git LFS pointer."""

import json
import re
import reprlib
from typing import Any

from torch_lm_utils.errors import FormatError
from torch_lm_utils.storage.system.paths import StrPath, leading_bytes, local_path

MAX_JSON_BYTES = 64_000_000
MAX_JSON_DEPTH = 64

_LFS_POINTER = b"version https://git-lfs"


def read_json(path: StrPath) -> dict[str, Any]:
    """The object in a JSON file. Anything else, or a file past the limits, is a `FormatError`."""
    path = local_path(path)
    check_not_lfs_pointer(path)
    return parse_json(leading_bytes(path, min(path.stat().st_size, MAX_JSON_BYTES) + 1), str(path))


def parse_json(content: bytes, where: str) -> dict[str, Any]:
    """`read_json` for a file's contents. Of a larger file, one byte past the limit is enough."""
    if len(content) > MAX_JSON_BYTES:
        raise FormatError(f"{where} is larger than the limit for JSON, {MAX_JSON_BYTES:,} bytes")
    too_deep = f"{where} is nested deeper than the limit of {MAX_JSON_DEPTH} levels"
    try:
        document = json.loads(content)
    except RecursionError:
        raise FormatError(too_deep) from None
    except ValueError as error:
        raise FormatError(f"{where} is not valid JSON, or is incomplete: {error}") from None
    if not isinstance(document, dict):
        raise FormatError(f"{where} holds {reprlib.repr(document)}; expected a JSON object")
    level: list[Any] = [document]
    for _ in range(MAX_JSON_DEPTH):
        values = (value for item in level for value in (item.values() if isinstance(item, dict) else item))
        level = [value for value in values if isinstance(value, (dict, list))]
        if not level:
            return document
    raise FormatError(too_deep)


def check_stored_version(text: str, newest: int, where: str) -> None:
    """`check_version` for safetensors metadata, where every value is a string."""
    check_version(int(text) if re.fullmatch("[0-9]{1,9}", text) else text, newest, where)


def check_version(version: object, newest: int, where: str) -> None:
    """Refuse a file of one of our formats whose version this release cannot read."""
    if type(version) is not int or version < 1:
        raise FormatError(f"{where} has version {reprlib.repr(version)}; expected the integer {newest}")
    if version > newest:
        raise FormatError(
            f"{where} has version {version}, and this release reads up to {newest}; upgrade torch_lm_utils"
        )


def check_not_lfs_pointer(path: StrPath) -> None:
    """Refuse the small text file that a clone without Git LFS leaves in place of a large one."""
    path = local_path(path)
    if path.exists() and not path.is_file():
        raise FormatError(f"{path} is not a regular file")
    check_not_lfs_content(leading_bytes(path, len(_LFS_POINTER)), str(path))


def check_not_lfs_content(content: bytes, where: str) -> None:
    if content.startswith(_LFS_POINTER):
        raise FormatError(f"{where} is a Git LFS pointer, not the file itself; run `git lfs pull` there")
