"""mlx-lm's `adapters.safetensors`: the scale as it is in the config, and both factors transposed.

Experts' factors are not transposed. They are stacked, as `[experts, rank, in]` and `[experts, out, rank]`.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.base_facts import BaseFacts
from torch_lm_utils.lora.formats.peft_config import CONFIG_FILE, is_number
from torch_lm_utils.lora.raw_adapter import RawAdapter
from torch_lm_utils.models.config.fields import MAX_EXPERTS, Fields
from torch_lm_utils.models.readers.mlx import expert_name, is_stacked, transformers_name

_PARTS = {"lora_a": "a", "lora_b": "b", "m": "magnitude"}


def is_name(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b"))


def read(
    tensors: Mapping[str, Tensor], origin: str, fields: Mapping[str, Any] | None, base: BaseFacts
) -> RawAdapter:
    fields = fields or {}
    if fields.get("fine_tune_type", "lora") not in ("lora", "dora"):
        raise AdapterError(
            f"{origin} has fine_tune_type={fields['fine_tune_type']!r}; expected lora or dora."
        )
    raw = RawAdapter("mlx-lm", origin)
    if isinstance(fields.get("model"), str):
        raw.peft_fields = {"base_model_name_or_path": fields["model"]}
    parameters = fields.get("lora_parameters")
    if parameters is not None:
        if not isinstance(parameters, dict) or not is_number(parameters.get("scale")):
            raise Fields(fields, f"{origin}: {CONFIG_FILE}").invalid("lora_parameters", "one with a scale")
        raw.scale = lambda path, rank: float(parameters["scale"])

    for name, tensor in tensors.items():
        path, _, ending = name.rpartition(".")
        dimensions = (3,) if is_stacked(name) else (1, 2)
        if ending not in _PARTS or tensor.ndim not in dimensions:
            raw.stray(name)
        elif is_stacked(name) and not 0 < len(tensor) <= MAX_EXPERTS:
            raw.stray(name, f"it has {len(tensor):,} experts; expected 1 to {MAX_EXPERTS:,}")
        elif is_stacked(name):
            for expert, factor in enumerate(tensor):
                raw.put(expert_name(path, expert), _PARTS[ending], factor)
        elif not path.endswith("embed_tokens"):
            raw.put(transformers_name(path), _PARTS[ending], tensor.t())
        elif ending == "m":
            raw.stray(name, "mlx-lm's DoRA on an embedding normalises other rows than PEFT's")
        elif base.get("tie_word_embeddings") is None:
            raw.stray(name, "mlx-lm also applies it to a tied head, so pass config= with tie_word_embeddings")
        else:
            raw.put(path, _PARTS[ending], tensor.t())
            raw.embeddings.add(path)
            if base.get("tie_word_embeddings"):
                raw.put("lm_head", "b" if ending == "lora_a" else "a", tensor)
    return raw
