"""PEFT's `adapter_config.json`: the scales and token ids in it, and the variants that only look like LoRA."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from torch_lm_utils.errors import AdapterError
from torch_lm_utils.models.config.fields import Fields

CONFIG_FILE = "adapter_config.json"

_REFUSED = {
    "alora_invocation_tokens": "It acts only after certain tokens.",
    "arrow_config": "It routes each token among several adapters.",
    "kasa_config": "It truncates the base weights.",
    "layer_replication": "It adds layers to the base model.",
    "use_bdlora": "Its factors are block-diagonal.",
    "use_qalora": "It pools each module's input.",
}
# All other initialisations subtract from the base weights, or may.
_PLAIN_INITS = (None, True, False, "eva", "gaussian", "mica", "nora", "orthogonal")
# Read here, or else implied by the tensors or of no effect on inference.
_KNOWN = frozenset(
    """alpha_pattern astra_config auto_mapping base_model_name_or_path bias corda_config ensure_weight_tying
    eva_config exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern
    layers_to_transform loftq_config lora_alpha lora_bias lora_dropout lora_ga_config megatron_config
    merge_weights modules_to_save modules_to_tie monteclora_config peft_type peft_version qalora_group_size r
    rank_pattern revision runtime_config target_modules target_modules_to_tie target_parameters task_type
    trainable_token_indices use_dora use_rslora velora_config""".split()  # noqa: SIM905
)
# What the adapter is for, which the tensors do not tell and a new config has to repeat.
_CARRIED = ("base_model_name_or_path", "revision", "task_type", "auto_mapping", "fan_in_fan_out")
# The weights of experts and routers, in transformers 5 and 4.
_PARAMETER = re.compile(
    r"(.*\.)?(gate_up_proj|down_proj|(gate|router|router\.layer|input_linear|output_linear)\.weight)"
)
# A pattern that only spells a name, as those of blends and EVA do for each module.
_PLAIN_NAME = re.compile(r"\^?\w+(\\?\.\w+)*\$?")
_MAX_REPEATS, _MAX_CHOICES = 4, 8
_LARGEST = 1e20

_Default = TypeVar("_Default")
_Patterns = Mapping[tuple[str, ...], list[tuple[int, re.Pattern[str], float]]]
"""Each entry's position, regex and value, by the words that a path has to end in to match it."""


def is_number(value: object) -> bool:
    """Whether a JSON value can serve as an alpha or a scale."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < _LARGEST


class PeftConfig:
    """The `fields` of the file `origin`. A variant that cannot be reproduced is refused on construction."""

    def __init__(self, fields: Mapping[str, Any], origin: str) -> None:
        self._fields, self.origin = Fields(fields, origin), origin
        self.given, self.has_scale = bool(fields), "lora_alpha" in fields
        self.carried = {name: fields[name] for name in _CARRIED if fields.get(name)}
        if fields.get("peft_type", "LORA") != "LORA":
            raise self._fields.unsupported("peft_type", "Only LORA is.")
        for name, reason in _REFUSED.items():
            if fields.get(name):
                raise self._fields.unsupported(name, reason)
        # PEFT switches a feature on with true, a list or an object. A number or a string only tunes one, and
        # is written at its default while the feature is off.
        for name, value in fields.items():
            if name not in _KNOWN and value and isinstance(value, bool | list | dict):
                raise self._fields.unsupported(name, "Delete it if it affects only training.")
        if fields.get("init_lora_weights") not in _PLAIN_INITS:
            raise self._fields.unsupported(
                "init_lora_weights",
                "The adapter was trained on top of rewritten base weights. Where PEFT can, save it as plain "
                "LoRA with save_pretrained(path_initial_model_for_weight_conversion=...).",
            )
        parameters = fields.get("target_parameters") or []
        if not isinstance(parameters, list) or not all(isinstance(name, str) for name in parameters):
            raise self._fields.invalid("target_parameters", "a list of names")
        if not all(map(_PARAMETER.fullmatch, parameters)):
            raise self._fields.unsupported("target_parameters", "Only experts and routers are.")
        self.parameters = {tuple(name.split(".")) for name in parameters}
        self._patterns = {name: self._read_patterns(name) for name in ("rank_pattern", "alpha_pattern")}
        self._rslora = self.flag("use_rslora")
        for name in ("r", "lora_alpha"):
            if name in fields and not is_number(fields[name]):
                raise self._fields.invalid(name, "a number")

    @property
    def version(self) -> tuple[int, ...]:
        """The version of PEFT that wrote the file. It is empty before 0.18, which did not record it."""
        numbers = re.findall("[0-9]{1,9}", str(self._fields.values.get("peft_version")))
        return tuple(map(int, numbers[:3]))

    def targets(self, parameter: str) -> bool:
        """Whether `target_parameters` has the parameter with this full name."""
        return not self.parameters.isdisjoint(_endings(parameter.split(".")))

    def rank(self, path: str) -> float | None:
        """The rank that the config states for a module or parameter, if any."""
        return self._first_match("rank_pattern", path, self._fields.values.get("r"))

    def scale(self, path: str, rank: int) -> float:
        """The scale of a module or parameter whose tensors have `rank`."""
        stated = self.rank(path)
        if stated not in (rank, None):
            raise AdapterError(
                f"{self.origin} gives {path} rank {stated} in r or rank_pattern, but its tensors have rank "
                f"{rank}. Is the config from another adapter?"
            )
        alpha = self._first_match("alpha_pattern", path, self._fields.values["lora_alpha"])
        return alpha / (math.sqrt(rank) if self._rslora else rank)

    def flag(self, name: str) -> bool:
        if self._fields.values.get(name) not in (None, True, False):
            raise self._fields.invalid(name, "true or false")
        return bool(self._fields.values.get(name))

    def token_ids(self, path: str) -> tuple[int, ...] | None:
        """The trainable tokens of a module, or None if the config names none."""
        ids = self._fields.values.get("trainable_token_indices")
        if isinstance(ids, dict):
            named = [value for name, value in ids.items() if f".{path}".endswith(f".{name}")]
            # A head that is tied to the embedding has no entry of its own.
            ids = next(iter(named or ids.values()), None)
        if ids is None:
            return None
        valid = isinstance(ids, list) and all(type(token) is int and token >= 0 for token in ids)
        if not valid or len(set(ids)) < len(ids):
            raise self._fields.invalid("trainable_token_indices", "distinct token ids")
        return tuple(ids)

    def _first_match(self, name: str, path: str, default: _Default) -> float | _Default:
        patterns = self._patterns[name]
        candidates = [pattern for ending in _endings(_words(path)) for pattern in patterns.get(ending, ())]
        for _, regex, value in sorted(candidates):
            if regex.match(path):
                return value
        return default

    def _read_patterns(self, name: str) -> _Patterns:
        entries = self._fields.values.get(name) or {}
        if not isinstance(entries, dict) or not all(map(is_number, entries.values())):
            raise self._fields.invalid(name, "an object of numbers")
        if not all(map(_is_quick, entries)):
            limits = f"{_MAX_REPEATS} repeats in a row and {_MAX_CHOICES} groups"
            raise self._fields.invalid(name, f"keys with at most {limits}, and no repeated group or comment")
        patterns = defaultdict(list)
        for position, (key, value) in enumerate(entries.items()):
            try:
                regex = re.compile(rf"(.*\.)?({key})$")
            except (re.error, OverflowError) as error:
                raise self._fields.invalid(name, f"regular expressions as keys ({error})") from None
            ending = _words(key) if _PLAIN_NAME.fullmatch(key) else ()
            patterns[ending].append((position, regex, value))
        return patterns


def _words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", name))


def _endings(words: Sequence[str]) -> list[tuple[str, ...]]:
    """All of them, down to the empty one."""
    return [tuple(words[start:]) for start in range(len(words) + 1)]


def _is_quick(regex: str) -> bool:
    """Whether `regex` is too simple for `re` to backtrack for long."""
    syntax = re.sub(r"\\.|\[\^?\]?(\\.|[^]\\])*\]?", "_", regex)  # Without escapes and character classes.
    # A match takes one alternative from each stretch between parentheses.
    stretches = [stretch.split("|") for stretch in re.split("[()]", syntax)]
    repeats = sum(max(len(re.findall("[*+{]", option)) for option in options) for options in stretches)
    choices = len(re.findall(r"\(\??|\?", syntax))
    return repeats <= _MAX_REPEATS and choices <= _MAX_CHOICES and not re.search(r"#|\)\s*[*+{]", syntax)
