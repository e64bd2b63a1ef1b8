"""What a checkpoint says about text: its tokenizer, its end-of-text ids and its generation_config.json."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch_lm_utils.errors import FormatError
from torch_lm_utils.storage.text_file import TextFile
from torch_lm_utils.text.tokenizer import Tokenizer

_GENERATION = "generation_config.json"


class TextAssets:
    """Each file is parsed when first needed, so that work on token ids never pays for a tokenizer."""

    def __init__(self, fields: Mapping[str, Any], files: Mapping[str, TextFile]) -> None:
        """`fields` are those of config.json, of which `model_type` and `eos_token_id` are read."""
        self._fields, self.files = fields, files
        self.has_tokenizer = "tokenizer.json" in files
        self.generation_config = files.get(_GENERATION, TextFile(b"{}", _GENERATION))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(
            self.files, eos_token_ids=self._configured_eos, model_type=self._fields["model_type"]
        )

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        return frozenset(self.tokenizer.eos_token_ids if self.has_tokenizer else self._configured_eos)

    def overlaid(self, contents: Mapping[str, bytes]) -> "TextAssets":
        """These assets with the tokenizer files that an adapter brings."""
        if not contents:
            return self
        # Under the adapter's own tokenizer_config.json, the model's template and special tokens would win.
        inherited = ("tokenizer.json", _GENERATION) if "tokenizer_config.json" in contents else self.files
        files = {name: file for name, file in self.files.items() if name in inherited}
        files |= {name: TextFile(data, f"the adapter's {name}") for name, data in contents.items()}
        return TextAssets(self._fields, files)

    @cached_property
    def _configured_eos(self) -> list[int]:
        ids = []
        configs = {
            "config.json": self._fields,
            self.generation_config.origin: self.generation_config.json(),
        }
        for origin, fields in configs.items():
            value = fields.get("eos_token_id")
            listed = value if isinstance(value, list) else [] if value is None else [value]
            if any(type(item) is not int for item in listed):
                raise FormatError(
                    f"{origin}: eos_token_id must be an integer or a list of them, not {value!r}."
                )
            ids += listed
        return ids
