"""What a checkpoint says about text: its tokenizer, its end-of-text ids and its generation defaults."""

import shutil
import weakref
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from torch_lm_utils.decoder.config import DecoderConfig
from torch_lm_utils.errors import FormatError
from torch_lm_utils.runtime.sampling import sampling_defaults
from torch_lm_utils.runtime.tokenizer import Tokenizer
from torch_lm_utils.storage.json_file import read_json

_GENERATION = "generation_config.json"
_MAX_NEW_TOKENS = 512


class TextAssets:
    """Each file is parsed when first needed, so that work on token ids never pays for a tokenizer."""

    def __init__(self, config: DecoderConfig, files: Mapping[str, Path]) -> None:
        self.config, self.files = config, files
        self.has_tokenizer = "tokenizer.json" in files

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.files, eos_token_ids=self._configured_eos, model_type=self.config.model_type)

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        return frozenset(self.tokenizer.eos_token_ids if self.has_tokenizer else self._configured_eos)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """A value for `max_new_tokens` and for each sampling option."""
        origin = str(self.files.get(_GENERATION))
        limit = self._generation_config.get("max_new_tokens") or _MAX_NEW_TOKENS
        if type(limit) is not int or limit < 0:
            raise FormatError(f"{origin}: max_new_tokens must be a positive integer, not {limit!r}.")
        return sampling_defaults(self._generation_config, origin) | {"max_new_tokens": limit}

    def overlaid(self, contents: Mapping[str, bytes]) -> "TextAssets":
        """These assets with the tokenizer files that an adapter brings."""
        if not contents:
            return self
        folder = mkdtemp(prefix="torch_lm_utils-")
        files = {name: Path(folder, name) for name in contents}
        for name, path in files.items():
            path.write_bytes(contents[name])
        assets = TextAssets(self.config, {**self.files, **files})
        weakref.finalize(assets, shutil.rmtree, folder, ignore_errors=True)
        return assets

    @cached_property
    def _generation_config(self) -> dict[str, Any]:
        return read_json(self.files[_GENERATION]) if _GENERATION in self.files else {}

    @cached_property
    def _configured_eos(self) -> list[int]:
        ids = []
        for origin, fields in (("config.json", self.config.fields), (_GENERATION, self._generation_config)):
            value = fields.get("eos_token_id")
            listed = value if isinstance(value, list) else [] if value is None else [value]
            if any(type(item) is not int for item in listed):
                raise FormatError(
                    f"{origin}: eos_token_id must be an integer or a list of them, not {value!r}."
                )
            ids += listed
        return ids
