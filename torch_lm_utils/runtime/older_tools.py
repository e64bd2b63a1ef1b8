"""Configs in the spelling of transformers 4 too, which mlx-lm and other tools share.

They ignore a field that they do not know, so without this they would run with their default rope.
"""

from typing import Any

from torch_lm_utils.models.config.rope_scaling import PARTIAL, TRAINED_LENGTH
from torch_lm_utils.models.families.family import FULL, SLIDING

_THETA = "rope_theta"
# The other families that have a rope for each kind of layer are newer than transformers 4.
_WITH_TWO_ROPES = ("gemma3_text", "olmo3")


def older_config_fields(config: dict[str, Any]) -> dict[str, Any]:
    """The fields to add to a `config.json`. transformers 5 reads the same model with them as without."""
    fields = {"torch_dtype": config["dtype"]} if config.get("dtype") else {}
    if config["model_type"] == "qwen3_moe" and config.get("num_local_experts"):
        fields["num_experts"] = config["num_local_experts"]
    parameters, scaling = config.get("rope_parameters") or {}, config.get("rope_scaling") or {}
    if not parameters:
        return fields
    if not parameters.keys() & {FULL, SLIDING}:
        return fields | _older_rope(scaling or parameters, config["model_type"])
    if config["model_type"] not in _WITH_TWO_ROPES:
        return fields
    sliding = parameters.get(SLIDING) or {}
    if _THETA in sliding and config["model_type"] == "gemma3_text":
        fields["rope_local_base_freq"] = sliding[_THETA]
    return fields | _older_rope((parameters.get(FULL) or {}) | scaling, config["model_type"])


def _older_rope(rope: dict[str, Any], model_type: str) -> dict[str, Any]:
    fields = {name: rope[name] for name in (_THETA, PARTIAL) if name in rope}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return fields
    scaling = {name: rope[name] for name in rope if name not in fields} | {"rope_type": kind, "type": kind}
    if model_type == "phi3":  # It refuses other names here, and has the trained length at the top level.
        scaling = {name: scaling[name] for name in scaling if name not in ("rope_type", TRAINED_LENGTH)}
    return fields | {"rope_scaling": scaling}


def older_tokenizer_config(config: dict[str, Any]) -> dict[str, Any]:
    """A `tokenizer_config.json` that transformers 4 and 5 read alike."""
    config = dict(config)
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        tokens = config.pop("extra_special_tokens")
        config["additional_special_tokens"] = tokens or config.get("additional_special_tokens", [])
    return config
