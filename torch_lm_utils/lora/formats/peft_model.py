"""Reading the adapter of a live PEFT model, as its `save_pretrained` would write it."""

import warnings
from enum import Enum
from typing import Any

from torch import nn

from torch_lm_utils.errors import AdapterError
from torch_lm_utils.extras import import_extra
from torch_lm_utils.lora.base_facts import BaseFacts
from torch_lm_utils.lora.formats import peft, peft_experts
from torch_lm_utils.lora.formats.peft_config import PeftConfig
from torch_lm_utils.lora.fusion import is_stacked
from torch_lm_utils.lora.raw_adapter import RawAdapter
from torch_lm_utils.models.readers.names import strip_wrappers

_ORIGIN = "The PEFT model"


def read(module: nn.Module, base: BaseFacts) -> tuple[RawAdapter, BaseFacts]:
    """The active adapter, and `base` or else what the model's config says. Its tensors are PEFT's own."""
    # It may lie inside torch.compile's or DDP's wrapper.
    model: Any = next((inner for inner in module.modules() if hasattr(inner, "peft_config")), None)
    if model is None:
        raise TypeError(
            f"This {type(module).__name__} has no PEFT adapter. For a full fine-tune, use extract_adapter."
        )
    layers = {
        strip_wrappers(path): layer for path, layer in model.named_modules() if "lora_A" in layer._modules
    }
    name = _active_name(model, layers)
    fields = model.peft_config[name].to_dict()
    fields = {key: sorted(value) if isinstance(value, set) else value for key, value in fields.items()}
    fields |= {key: value.value for key, value in fields.items() if isinstance(value, Enum)}
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not (fields.get("task_type") or fields.get("auto_mapping")):
        fields["auto_mapping"] = {
            "base_model_class": type(inner).__name__,
            "parent_library": inner.__module__,
        }
    config = PeftConfig(fields, f"{_ORIGIN}'s config")
    if not base.given and getattr(getattr(inner, "config", None), "model_type", None):
        base = BaseFacts.read(inner.config)
    with warnings.catch_warnings(action="ignore"):  # They are about what goes into a saved file.
        tensors = import_extra("peft").get_peft_model_state_dict(model, adapter_name=name)
    raw = peft.read(tensors, _ORIGIN, config, base)

    def scale(path: str, _: int) -> float:
        """The layer's own, because `set_scale` and `rescale_adapter_scale` leave the config as it was."""
        wrapper = peft_experts.wrapper_of(path, raw.modules) if is_stacked(path) else path
        return float(layers[wrapper].scaling[name])

    raw.scale = scale
    return raw, base


def _active_name(model: Any, layers: dict[str, Any]) -> str:
    names = sorted({name for layer in layers.values() for name in layer.active_adapters} or model.peft_config)
    if len(names) != 1:
        raise AdapterError(
            f"{_ORIGIN} has the active adapters {names}. Load each after set_adapter, and add them up."
        )
    return str(names[0])
