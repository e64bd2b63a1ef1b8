"""Reading PEFT's layout, from `save_pretrained`, `get_peft_model_state_dict` or a plain `state_dict`."""

import re
from collections.abc import Mapping

from torch import Tensor

from torch_lm_utils.display import format_bytes, listing
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.base_facts import BaseFacts
from torch_lm_utils.lora.formats import peft_experts
from torch_lm_utils.lora.formats.peft_config import CONFIG_FILE, PeftConfig
from torch_lm_utils.lora.raw_adapter import RawAdapter
from torch_lm_utils.models.readers.names import strip_wrappers

# A raw state dict has the adapter's name after each of these.
_NAMED = re.compile(
    r"\.(lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|trainable_tokens_delta|modules_to_save)"
    r"\.(?!(?:weight|bias)$)([^.]+)"
)
_ADAPTER_ALONE = "give load_adapter the PEFT model itself, or peft.get_peft_model_state_dict(model)"
# Longer endings first.
_PARTS = {
    ".lora_A.weight": "a",
    ".lora_B.weight": "b",
    ".lora_B.bias": "b_bias",
    ".lora_embedding_A": "a",
    ".lora_embedding_B": "b",
    ".lora_magnitude_vector.weight": "magnitude",
    ".lora_magnitude_vector": "magnitude",
    ".trainable_tokens_delta": "token_rows",
    ".base_layer.weight": "base_weight",
    ".base_layer.bias": "bias",
    ".weight": "weight",
    ".bias": "bias",
}


def read(tensors: Mapping[str, Tensor], origin: str, config: PeftConfig, base: BaseFacts) -> RawAdapter:
    """`config` is empty where there is no config file."""
    raw = RawAdapter("peft", origin, peft_fields=config.carried)
    names = {match[2] for key in tensors if (match := _NAMED.search(key))}
    if len(names) > 1:
        raise AdapterError(f"{origin} holds several adapters, {listing(sorted(names))}; keep one's tensors.")
    frozen = _frozen(tensors) if names else {}
    if frozen:
        # They cannot be dropped, because a resize, PiSSA or plain training may have changed them.
        size = format_bytes(sum(tensor.nbytes for tensor in frozen.values()))
        raw.warnings.append(
            f"{origin} is a whole model's, so the adapter holds a copy of {size}, and these base weights "
            f"will replace the model's: {listing(frozen)}. For the adapter alone, {_ADAPTER_ALONE}."
        )

    for key, tensor in tensors.items():
        # `original_module` is the frozen twin of a module in modules_to_save: PEFT does not use it either.
        if ".original_module." in key:
            continue
        name = _NAMED.sub(r".\1", strip_wrappers(key))
        name = name.replace(".modules_to_save.", ".").replace(".token_adapter.", ".")
        ending = next((ending for ending in _PARTS if name.endswith(ending)), "")
        path = name.removesuffix(ending)
        if name in frozen and not _is_replaceable(name, tensor):
            raw.stray(name, f"an adapter cannot replace this tensor of the base model, so {_ADAPTER_ALONE}")
        elif not ending or not path or ".lora_" in path:
            raw.stray(name)
        elif _PARTS[ending] == "token_rows":
            _put_token_rows(raw, path, tensor, config.token_ids(path))
        else:
            raw.put(path, _PARTS[ending], tensor)
            if "embedding" in ending:
                raw.embeddings.add(path)

    for flag, part in (("use_dora", "magnitude"), ("lora_bias", "b_bias")):
        odd = [p for p, parts in raw.modules.items() if "a" in parts and (part in parts) != config.flag(flag)]
        if config.given and odd:
            state = "lacks" if config.flag(flag) else "has"
            raise AdapterError(
                f"{config.origin} has {flag}={config.flag(flag)}, but {origin} {state} it in {listing(odd)}."
            )

    parameters = peft_experts.unflatten(raw, config, base)

    def scale(path: str, rank: int) -> float:
        """Where PEFT targeted a parameter, the config's patterns are for its name, not its module's."""
        name = f"{path}.weight" if config.targets(f"{path}.weight") else path
        return config.scale(parameters.get(path, name), rank)

    raw.scale = scale if config.has_scale else None
    return raw


def _frozen(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The base model's weights and buffers, if `tensors` are the `state_dict()` of a whole PEFT model."""
    frozen = {
        strip_wrappers(key): tensor
        for key, tensor in tensors.items()
        if not (_NAMED.search(key) or ".lora_" in key or ".original_module." in key or key.endswith(".bias"))
    }
    adapted = {strip_wrappers(key).partition(".lora_")[0] for key in tensors if ".lora_" in key}
    # PEFT's own files have the base weight of an embedding or head, but not that of every adapted module.
    wrapped = {name[: match.start()] for name in frozen for match in re.finditer(r"\.base_layer\b", name)}
    return frozen if adapted <= wrapped else {}


def _is_replaceable(name: str, tensor: Tensor) -> bool:
    """Whether an adapter can replace this tensor of the base model: not a buffer, nor experts under LoRA."""
    return name.endswith(".weight") and not (tensor.ndim == 3 and ".base_layer." in name)


def _put_token_rows(raw: RawAdapter, path: str, rows: Tensor, ids: tuple[int, ...] | None) -> None:
    name = f"{path}.trainable_tokens_delta"
    if ids is None:
        raw.stray(name, f"its token ids belong in trainable_token_indices of {CONFIG_FILE}")
    elif rows.ndim != 2 or len(rows) != len(ids):
        raw.stray(name, f"it is {list(rows.shape)}, and trainable_token_indices has {len(ids)} ids")
    else:
        raw.put(path, "token_rows", rows)
        raw.token_ids[path] = ids
