"""What a checkpoint says about text: its tokenizer, its end-of-text ids and its generation_config.json."""

import json
from collections.abc import Mapping
from functools import cached_property, reduce
from typing import Any

from torch_lm_utils.errors import FormatError
from torch_lm_utils.storage.formats.text_file import TextFile
from torch_lm_utils.text.tokenizer.fast_tokenizer import read_backend, tokenizer_class
from torch_lm_utils.text.tokenizer.overlay import overlay
from torch_lm_utils.text.tokenizer.tokenizer import Tokenizer

_GENERATION, _CONFIG = "generation_config.json", "tokenizer_config.json"


class TextAssets:
    """Each file is parsed when first needed, so that work on token ids never pays for a tokenizer."""

    def __init__(
        self, fields: Mapping[str, Any], files: Mapping[str, TextFile], *adapters: Mapping[str, TextFile]
    ) -> None:
        """`fields` are those of config.json, of which `model_type` and `eos_token_id` are read.

        `files` are the model's tokenizer files, and `adapters` those to lay over them, in order.
        """
        self._fields, self._layers = fields, (files, *adapters)
        self.model_type: str = fields["model_type"]
        """Of a multimodal model, the wrapper's."""
        self.has_tokenizer = any("tokenizer.json" in layer for layer in self._layers)
        configs = [layer[_GENERATION] for layer in self._layers if _GENERATION in layer]
        self.generation_config = configs[-1] if configs else TextFile(b"{}", _GENERATION)

    @cached_property
    def files(self) -> Mapping[str, TextFile]:
        """The tokenizer files by name, as a saved model should hold them."""
        files, model_type = reduce(overlay, self._layers), self.model_type
        if model_type in ("smolvlm", "qwen3_5") and (file := files.get(_CONFIG)):
            # Only its decoder is saved, for whose type the wrong tokenizer_class would no longer be ignored.
            config = file.json()
            config["tokenizer_class"] = tokenizer_class(config, model_type)
            return {**files, _CONFIG: TextFile(json.dumps(config, indent=2).encode(), file.origin)}
        return files

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.files, eos_token_ids=self._configured_eos, model_type=self.model_type)

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        return frozenset(self.tokenizer.eos_token_ids if self.has_tokenizer else self._configured_eos)

    def token_bytes(self, token: int) -> bytes:
        return self.tokenizer._bytes[token]

    def sentencepiece_model(self) -> TextFile | None:
        """The model's `tokenizer.model`, which llama.cpp's converter needs, unless an adapter outdates it."""
        base, name = self._layers[0], "tokenizer.model"
        if name in self.files or not base.keys() >= {name, "tokenizer.json"}:
            return self.files.get(name)
        before, after = (read_backend(files["tokenizer.json"]).get_vocab() for files in (base, self.files))
        return base[name] if before == after else None

    def overlaid(self, contents: Mapping[str, bytes]) -> "TextAssets":
        """These assets with the tokenizer files that an adapter brings."""
        if not contents:
            return self
        files = {name: TextFile(data, f"the adapter's {name}") for name, data in contents.items()}
        return TextAssets(self._fields, *self._layers, files)

    @cached_property
    def _configured_eos(self) -> list[int]:
        generation = self.generation_config
        return listed_eos(self._fields, "config.json") + listed_eos(generation.json(), generation.origin)


def listed_eos(fields: Mapping[str, Any], origin: str) -> list[int]:
    """A config's `eos_token_id`, which may be null, an id or a list."""
    value = fields.get("eos_token_id")
    if value is None:
        return []
    ids = value if isinstance(value, list) else [value]
    if any(type(item) is not int for item in ids):
        raise FormatError(f"{origin}: eos_token_id must be an integer or a list of them, not {value!r}.")
    return ids
