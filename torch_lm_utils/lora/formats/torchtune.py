"""torchtune's `adapter_model.pt`: its own module names, no scale, and often interleaved q and k rows."""

import re
from collections.abc import Mapping

from torch import Tensor

from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.lora.base_config import BaseConfig
from torch_lm_utils.lora.draft import Draft

_NAME = re.compile(r"(?:layers\.([0-9]+)\.([a-z]+\.\w+)|output)\.(lora_a\.weight|lora_b\.weight|magnitude)")
_PARTS = {"lora_a.weight": "a", "lora_b.weight": "b", "magnitude": "magnitude"}
_MODULES = {
    "attn.q_proj": "self_attn.q_proj",
    "attn.k_proj": "self_attn.k_proj",
    "attn.v_proj": "self_attn.v_proj",
    "attn.output_proj": "self_attn.o_proj",
    "mlp.w1": "mlp.gate_proj",
    "mlp.w2": "mlp.down_proj",
    "mlp.w3": "mlp.up_proj",
}
_HEADS = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}
_INTERLEAVED = ("llama", "mistral", "gemma", "gemma2")
_HALVED = ("qwen2", "qwen3", "phi3")


def is_name(name: str) -> bool:
    return name.endswith((".lora_a.weight", ".lora_b.weight"))


def read(tensors: Mapping[str, Tensor], origin: str, base: BaseConfig) -> Draft:
    def interleaved_heads(path: str) -> int | None:
        field = _HEADS.get(path.rpartition(".")[2])
        purpose = f"Ordering the q and k rows of {origin}"
        if field is None or base.need("model_type", purpose) in _HALVED:
            return None
        if base.get("model_type") not in _INTERLEAVED:
            raise UnsupportedError(
                f"torchtune's order of q and k rows is not known for model_type {base.get('model_type')!r}. "
                "Load the PEFT files that torchtune writes beside this one."
            )
        return base.size(field, purpose)

    draft = Draft("torchtune", origin, interleaved_heads=interleaved_heads)
    for name, tensor in tensors.items():
        found = _NAME.fullmatch(name)
        if not found or (found[2] and found[2] not in _MODULES):
            draft.stray(name)
        else:
            path = f"model.layers.{found[1]}.{_MODULES[found[2]]}" if found[2] else "lm_head"
            draft.put(path, _PARTS[found[3]], tensor)
    return draft
