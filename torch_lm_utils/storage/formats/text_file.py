"""A tokenizer's or generation config's file, held in memory so that a model outlives its folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch_lm_utils.errors import FormatError
from torch_lm_utils.storage.formats.json_file import MAX_JSON_BYTES, check_not_lfs_content, parse_json


@dataclass
class TextFile:
    content: bytes
    origin: str
    """Names the file in messages."""

    @classmethod
    def read(cls, path: Path) -> Self:
        if (size := path.stat().st_size) > MAX_JSON_BYTES:
            raise FormatError(f"{path} has {size:,} bytes, and the limit is {MAX_JSON_BYTES:,}.")
        return cls(path.read_bytes(), str(path))

    def text(self) -> str:
        check_not_lfs_content(self.content, self.origin)
        try:
            return self.content.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise FormatError(f"{self.origin} is not UTF-8 text ({error}); save it as UTF-8") from None

    def json(self) -> dict[str, Any]:
        check_not_lfs_content(self.content, self.origin)
        return parse_json(self.content, self.origin)
