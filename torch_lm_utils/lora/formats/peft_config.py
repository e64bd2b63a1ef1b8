"""PEFT's `adapter_config.json`: the scales and token ids in it, and the variants that only look like LoRA."""

import math
import re
import reprlib
import warnings
from collections.abc import Mapping
from typing import Any

from torch_lm_utils.errors import AdapterError, FormatError, UnsupportedError

CONFIG_FILE = "adapter_config.json"

_REFUSED = {
    "alora_invocation_tokens": "it acts only after certain tokens",
    "arrow_config": "it routes each token among several adapters",
    "kasa_config": "it truncates the base weights",
    "layer_replication": "it adds layers to the base model",
    "target_parameters": "it changes bare parameters, not modules",
    "use_bdlora": "its factors are block-diagonal",
    "use_qalora": "it pools each module's input",
}
# All other initialisations subtract from the base weights, or may.
_PLAIN_INITS = (None, True, False, "eva", "gaussian", "mica", "nora", "orthogonal")
# Read here, or else implied by the tensors or of no effect on inference.
_KNOWN = frozenset(
    """alpha_pattern astra_config auto_mapping base_model_name_or_path bias corda_config ensure_weight_tying
    eva_config exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern
    layers_to_transform loftq_config lora_alpha lora_bias lora_dropout lora_ga_config megatron_config
    megatron_core modules_to_save modules_to_tie monteclora_config peft_type peft_version qalora_group_size r
    rank_pattern revision runtime_config target_modules target_modules_to_tie task_type
    trainable_token_indices use_dora use_rslora velora_config""".split()  # noqa: SIM905
)
# Matching a repeated group can take exponential time, and `re` cannot be interrupted.
_REPEATED_GROUP = re.compile(r"(?<!\\)\)[*+{]")
_LARGEST = 1e20


def is_number(value: object) -> bool:
    """Whether a JSON value can serve as an alpha or a scale."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < _LARGEST


class PeftConfig:
    """The `fields` of the file `origin`. A variant that cannot be reproduced is refused on construction."""

    def __init__(self, fields: Mapping[str, Any], origin: str) -> None:
        self._fields, self._origin = fields, origin
        if fields.get("peft_type", "LORA") != "LORA":
            raise self._refusal("peft_type", "only LORA is")
        for name, reason in _REFUSED.items():
            if fields.get(name):
                raise self._refusal(name, reason)
        if fields.get("init_lora_weights") not in _PLAIN_INITS:
            raise self._refusal(
                "init_lora_weights",
                "the adapter was trained on top of rewritten base weights. Where PEFT can, save it as plain "
                "LoRA with save_pretrained(path_initial_model_for_weight_conversion=...)",
            )
        if unknown := [name for name, value in fields.items() if value and name not in _KNOWN]:
            message = f"{origin} sets {', '.join(map(repr, unknown))}, unknown here and ignored."
            warnings.warn(f"{message} Compare the results with PEFT's.", stacklevel=6)
        self._ranks, self._alphas = self._patterns("rank_pattern"), self._patterns("alpha_pattern")
        self._rslora = self.flag("use_rslora")
        for name in ("r", "lora_alpha"):
            if name in fields and not is_number(fields[name]):
                raise self._invalid(name, "a number")

    @property
    def has_scale(self) -> bool:
        return "lora_alpha" in self._fields

    def scale(self, path: str, rank: int) -> float:
        stated = _first_match(self._ranks, path, self._fields.get("r", rank))
        if stated != rank:
            raise AdapterError(
                f"{self._origin} gives {path} rank {stated} in r or rank_pattern, but its tensors have rank "
                f"{rank}. Is the config from another adapter?"
            )
        alpha = _first_match(self._alphas, path, self._fields["lora_alpha"])
        return alpha / (math.sqrt(rank) if self._rslora else rank)

    def flag(self, name: str) -> bool:
        if self._fields.get(name) not in (None, True, False):
            raise self._invalid(name, "true or false")
        return bool(self._fields.get(name))

    def token_ids(self, path: str) -> tuple[int, ...] | None:
        """The trainable tokens of a module, or None if the config names none."""
        ids = self._fields.get("trainable_token_indices")
        if isinstance(ids, dict):
            named = [value for name, value in ids.items() if f".{path}".endswith(f".{name}")]
            # A head that is tied to the embedding has no entry of its own.
            ids = next(iter(named or ids.values()), None)
        if ids is None:
            return None
        valid = isinstance(ids, list) and all(type(token) is int and token >= 0 for token in ids)
        if not valid or len(set(ids)) < len(ids):
            raise self._invalid("trainable_token_indices", "distinct token ids")
        return tuple(ids)

    def _patterns(self, name: str) -> list[tuple[re.Pattern[str], float]]:
        entries = self._fields.get(name) or {}
        if not isinstance(entries, dict) or not all(map(is_number, entries.values())):
            raise self._invalid(name, "an object of numbers")
        if any(map(_REPEATED_GROUP.search, entries)):
            raise self._invalid(name, "regular expressions that repeat no group")
        try:
            return [(re.compile(rf"(.*\.)?({key})$"), value) for key, value in entries.items()]
        except (re.error, OverflowError, RecursionError) as error:
            raise self._invalid(name, f"regular expressions as keys ({error})") from None

    def _refusal(self, name: str, reason: str) -> Exception:
        value = reprlib.repr(self._fields[name])
        return VariantError(f"{self._origin} has {name}={value}, which is not supported: {reason}.")

    def _invalid(self, name: str, expected: str) -> Exception:
        return FormatError(
            f"{self._origin} has {name}={reprlib.repr(self._fields[name])}; expected {expected}."
        )


class VariantError(UnsupportedError, AdapterError):
    """An adapter only looks like plain LoRA. It can be caught as either."""


def _first_match(patterns: list[tuple[re.Pattern[str], float]], path: str, default: float) -> float:
    return next((value for pattern, value in patterns if pattern.match(path)), default)
