"""The facts about the base model that some formats need and do not store."""

import os
import reprlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch_lm_utils.errors import AdapterError
from torch_lm_utils.storage.json_file import read_json
from torch_lm_utils.storage.source import Source

_MAX_SIZE = 2**20


class BaseConfig:
    """The `config=` argument: a mapping, a path, a hub id, a config object or None. Read on first use."""

    def __init__(self, config: object) -> None:
        self._config = config

    @property
    def given(self) -> bool:
        return self._config is not None

    def get(self, name: str) -> Any:
        """A field of the text decoder, or None."""
        return self._fields.get(name)

    def need(self, name: str, purpose: str) -> Any:
        """A field without which `purpose`, such as "Writing GGUF", cannot be done."""
        if self.get(name) is None:
            advice = (
                "which config= lacks" if self.given else "so pass its folder, hub id or config as config="
            )
            raise AdapterError(f"{purpose} needs the base model's {name}, {advice}.")
        return self.get(name)

    def size(self, name: str, purpose: str) -> int:
        """A count or a width, with the defaults that all families share."""
        if name == "num_key_value_heads" and self.get(name) is None:
            return self.size("num_attention_heads", purpose)
        if name == "head_dim" and self.get(name) is None:
            return self.size("hidden_size", purpose) // self.size("num_attention_heads", purpose)
        value = self.need(name, purpose)
        if type(value) is not int or not 0 < value <= _MAX_SIZE:
            raise AdapterError(f"config= has {name} {reprlib.repr(value)}; expected 1 to {_MAX_SIZE:,}.")
        return value

    @cached_property
    def _fields(self) -> Mapping[str, Any]:
        config = self._config
        if isinstance(config, str | os.PathLike):
            source = Source(config)
            path = (
                source.file if source.file and source.file.suffix == ".json" else source.find("config.json")
            )
            if path is None:
                raise FileNotFoundError(f"config={source} has no config.json")
            config = read_json(path)
        elif hasattr(config, "to_dict"):
            config = config.to_dict()
        elif hasattr(config, "num_attention_heads"):
            config = vars(config)
        if config is None:
            return {}
        if not isinstance(config, Mapping):
            raise TypeError(
                f"config= takes a mapping, a path, a hub id or a config, not {type(config).__name__}."
            )
        text = config.get("text_config")
        return {**config, **text} if isinstance(text, Mapping) else config
