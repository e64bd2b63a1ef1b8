"""What a checkpoint says about text: its tokenizer, its end-of-text ids and its generation defaults."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from torch_lm_utils.decoder.config import DecoderConfig
from torch_lm_utils.errors import Error, FormatError
from torch_lm_utils.runtime.sampling import sampling_defaults
from torch_lm_utils.runtime.tokenizer import Tokenizer
from torch_lm_utils.storage.json_file import MAX_JSON_BYTES, read_json_stream

_GENERATION = "generation_config.json"
_MAX_NEW_TOKENS = 512


class TextFile(NamedTuple):
    """A file as it was at load: like the mapped weights, it outlives its folder."""

    content: bytes
    path: Path | None = None

    @classmethod
    def read(cls, path: Path) -> "TextFile":
        if (size := path.stat().st_size) > MAX_JSON_BYTES:
            raise FormatError(f"{path} has {size:,} bytes, and the limit is {MAX_JSON_BYTES:,}.")
        return cls(path.read_bytes(), path)


class TextAssets:
    """Each file is parsed when first needed, so that work on token ids never pays for a tokenizer."""

    def __init__(self, config: DecoderConfig, files: Mapping[str, TextFile]) -> None:
        self.config, self.files = config, files
        self.has_tokenizer = "tokenizer.json" in files

    @cached_property
    def tokenizer(self) -> Tokenizer:
        with ExitStack() as copies:
            paths = {}
            for name, (content, path) in self.files.items():
                # The original is used while it is unchanged, so that errors name it.
                if not (path and path.is_file() and TextFile.read(path).content == content):
                    path = Path(copies.enter_context(TemporaryDirectory()), name)
                    path.write_bytes(content)
                paths[name] = path
            found = Tokenizer(paths, eos_token_ids=self._configured_eos, model_type=self.config.model_type)
            with suppress(Error):  # Only `chat` needs a template, and it will raise this again.
                _ = found._template
        return found

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        return frozenset(self.tokenizer.eos_token_ids if self.has_tokenizer else self._configured_eos)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """A value for `max_new_tokens` and for each sampling option."""
        origin = self._generation_origin
        limit = self._generation_config.get("max_new_tokens") or _MAX_NEW_TOKENS
        if type(limit) is not int or limit < 0:
            raise FormatError(f"{origin}: max_new_tokens must be a positive integer, not {limit!r}.")
        return sampling_defaults(self._generation_config, origin) | {"max_new_tokens": limit}

    def overlaid(self, contents: Mapping[str, bytes]) -> "TextAssets":
        """These assets with the tokenizer files that an adapter brings."""
        if not contents:
            return self
        # Under the adapter's own tokenizer_config.json, the model's template and special tokens would win.
        inherited = ("tokenizer.json", _GENERATION) if "tokenizer_config.json" in contents else self.files
        files = {name: file for name, file in self.files.items() if name in inherited}
        return TextAssets(self.config, files | {name: TextFile(data) for name, data in contents.items()})

    @property
    def _generation_origin(self) -> str:
        file = self.files.get(_GENERATION)
        return str(file.path if file and file.path else _GENERATION)

    @cached_property
    def _generation_config(self) -> dict[str, Any]:
        content = self.files.get(_GENERATION, TextFile(b"{}")).content
        return read_json_stream(BytesIO(content), len(content), self._generation_origin)

    @cached_property
    def _configured_eos(self) -> list[int]:
        ids = []
        configs = {"config.json": self.config.fields, self._generation_origin: self._generation_config}
        for origin, fields in configs.items():
            value = fields.get("eos_token_id")
            listed = value if isinstance(value, list) else [] if value is None else [value]
            if any(type(item) is not int for item in listed):
                raise FormatError(
                    f"{origin}: eos_token_id must be an integer or a list of them, not {value!r}."
                )
            ids += listed
        return ids
