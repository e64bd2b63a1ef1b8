"""The facts about an adapter's base model that some formats need and do not store."""

import os
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch_lm_utils.errors import AdapterError, Error
from torch_lm_utils.models.families import FAMILIES, WRAPPERS
from torch_lm_utils.models.readers.config_file import decoder_fields
from torch_lm_utils.models.readers.gguf import read_gguf_config
from torch_lm_utils.storage.formats.json_file import read_json
from torch_lm_utils.storage.sources.model_source import ModelSource

_MAX_SIZE = 2**20
_USUAL_FIELDS = ("model_type", "num_attention_heads", "num_experts", "tie_word_embeddings")
_EXPERT_COUNTS = ("num_experts", "num_local_experts")


@dataclass(frozen=True)
class BaseFacts:
    """What the `config=` argument says about the base model. Any of it may be unknown."""

    fields: Mapping[str, Any] = field(default_factory=dict)
    """The text decoder's config, with its family's defaults if `load_model` knows the family."""
    name: str | None = None
    """Its hub id or folder, as it was given."""
    architecture: str | None = None
    """Its class in transformers."""
    decoder_path: str | None = None
    """The module that holds its `layers` in transformers, if `load_model` knows the family."""
    gguf_names: frozenset[str] = frozenset()
    """If it is a GGUF file, its tensors' names without `.weight`."""

    @classmethod
    def read(cls, config: object) -> "BaseFacts":
        """From a mapping, a path, a hub id, a config object or None."""
        if config is None:
            return cls()
        whole, name, gguf_names = _contents(config)
        text = whole.get("text_config")
        fields = {**whole, **text} if isinstance(text, Mapping) else dict(whole)
        experts = next(filter(None, map(fields.get, _EXPERT_COUNTS)), None)
        decoder_path = None
        # An adapter can be converted for a model that cannot be run here. Its config is then taken as it is.
        with suppress(Error):
            fields |= decoder_fields(whole, "config=")
            fields["fused"] = "qkv_proj.weight" in FAMILIES[fields["model_type"]].fused
            wrapper = WRAPPERS.get(whole["model_type"])
            decoder_path = f"model.{wrapper.decoder_name}" if wrapper else "model"
        fields["num_experts"] = experts
        if all(fields.get(name) is None for name in _USUAL_FIELDS):
            raise AdapterError("config= is not a model's config: it has no model_type.")
        classes = whole.get("architectures")
        architecture = str(classes[0]) if classes and isinstance(classes, list) else None
        return cls(fields, name, architecture, decoder_path, gguf_names)

    @property
    def given(self) -> bool:
        return bool(self.fields)

    def get(self, name: str) -> Any:
        """A field of the text decoder, or None."""
        return self.fields.get(name)

    def need(self, name: str, purpose: str) -> Any:
        """A field without which `purpose`, such as "Writing GGUF", cannot be done."""
        if self.get(name) is not None:
            return self.get(name)
        advice = "which config= lacks" if self.given else "so pass its folder, hub id or config as config="
        raise AdapterError(f"{purpose} needs the base model's {name}, {advice}.")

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


def _contents(config: object) -> tuple[Mapping[str, Any], str | None, frozenset[str]]:
    """The fields of `config`, the name under which transformers would find the model, and `gguf_names`."""
    if isinstance(config, str | os.PathLike):
        source = ModelSource(config)
        path = source.file if source.file and source.file.suffix == ".json" else source.find("config.json")
        file = source.gguf() if path is None or source.file or source.choice else None
        if file:
            names = frozenset(name.removesuffix(".weight") for name in file.tensors)
            return read_gguf_config(file).fields, None, names
        if path is None:
            raise FileNotFoundError(f"config={source} has no config.json")
        return read_json(path), os.fspath(Path(config).parent if source.file else config), frozenset()
    name = getattr(config, "name_or_path", None) or None
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    elif hasattr(config, "num_attention_heads"):
        config = {**getattr(config, "fields", {}), **vars(config)}
    if not isinstance(config, Mapping):
        raise TypeError(
            f"config= takes a mapping, a path, a hub id or a config, not {type(config).__name__}."
        )
    return config, name, frozenset()
