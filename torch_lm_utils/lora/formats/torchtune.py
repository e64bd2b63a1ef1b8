"""torchtune's `adapter_model.pt`: its own module names, and often interleaved q and k rows.

torchtune writes a copy in PEFT's layout beside it, and the scale only in that copy's config. The copy has the
q and k rows of B reordered whether or not the model's were, and DoRA's magnitudes never. So the original
is what is read.
"""

import re
from collections.abc import Mapping

from torch import Tensor

from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.lora.base_facts import BaseFacts
from torch_lm_utils.lora.formats.conversions import HEAD_COUNTS, rotary_rows, with_rows
from torch_lm_utils.lora.formats.peft_config import PeftConfig
from torch_lm_utils.lora.raw_adapter import RawAdapter
from torch_lm_utils.lora.update import Update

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
_INTERLEAVED = ("llama", "mistral", "gemma", "gemma2")
_HALVED = ("qwen2", "qwen3", "phi3")


def is_name(name: str) -> bool:
    return name.endswith((".lora_a.weight", ".lora_b.weight"))


def refuse_wrong_rows_of_copy(copy: RawAdapter, base: BaseFacts) -> None:
    """For a folder that has torchtune's PEFT copy and has lost the original."""
    if base.get("model_type") in _HALVED:
        for path in [path for path in copy.modules if path.endswith(tuple(HEAD_COUNTS))]:
            copy.stray(path, "torchtune's PEFT copy has its rows out of order; load its adapter_model.pt")


def read(tensors: Mapping[str, Tensor], origin: str, config: PeftConfig, base: BaseFacts) -> RawAdapter:
    """`config` is that of the PEFT copy, or empty."""

    def reordered(path: str, update: Update) -> Update:
        field = HEAD_COUNTS.get(path.rpartition(".")[2])
        purpose = f"Ordering the q and k rows of {origin}"
        if field is None or base.need("model_type", purpose) in _HALVED:
            return update
        if base.get("model_type") not in _INTERLEAVED:
            raise UnsupportedError(
                f"torchtune's order of q and k rows is not known for model_type {base.get('model_type')!r}. "
                "Leave them out with exclude='[qk]_proj'."
            )
        return with_rows(update, rotary_rows(path, update, base.size(field, purpose)))

    raw = RawAdapter(
        "torchtune", origin, scale_is_default=True, reordered=reordered, peft_fields=config.carried
    )
    raw.scale = config.scale if config.has_scale else None
    for name, tensor in tensors.items():
        match = _NAME.fullmatch(name)
        if not match or (match[2] and match[2] not in _MODULES):
            raw.stray(name)
        else:
            path = f"model.layers.{match[1]}.{_MODULES[match[2]]}" if match[2] else "lm_head"
            raw.put(path, _PARTS[match[3]], tensor)
    return raw
