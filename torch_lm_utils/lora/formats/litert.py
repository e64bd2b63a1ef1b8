"""LiteRT's layouts, in whatever container: the attention projections only, with the scale folded in."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.base_facts import BaseFacts
from torch_lm_utils.lora.formats import tflite
from torch_lm_utils.lora.litert_names import input_name, parse_input_name
from torch_lm_utils.lora.module_paths import bare
from torch_lm_utils.lora.raw_adapter import RawAdapter
from torch_lm_utils.lora.update import PART_NAMES, Update, refuse_parts
from torch_lm_utils.storage.overwriting import Target

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
_RANKS = (16, 32)
"""Those that LiteRT-LM takes."""
_PURPOSE = "Filling a LiteRT file's missing projections with zeros"


def is_name(name: str) -> bool:
    return parse_input_name(name) is not None


def read(tensors: Mapping[str, Tensor], origin: str) -> RawAdapter:
    raw = RawAdapter("litert", origin, lambda path, rank: 1.0, scale_is_default=True)
    for name, tensor in tensors.items():
        match = parse_input_name(name)
        if match is None or tensor.ndim not in (2, 3):
            raw.stray(name)
            continue
        path, side = match
        if name.startswith("lora_atten_"):
            raw.scale_is_default = False
            raw.put(path, side, tensor.flatten(1).T)
            continue
        # A MediaPipe model has the rank first in both factors, and may split the other size by head. Its
        # converter transposes by model and backend, so there the smaller size is taken for the rank.
        if name.startswith("params.") and tensor.ndim == 2 and len(tensor) > tensor.shape[1]:
            tensor = tensor.T
        raw.put(path, side, tensor.flatten(1) if side == "a" else tensor.flatten(1).T)
    return raw


def write(adapter: Mapping[str, Update], target: Target, base: BaseFacts) -> None:
    """litert-torch's names and layout. It wants every projection of every layer, all of one rank."""
    refuse_parts(adapter, "be written for LiteRT", *PART_NAMES)
    updates = {bare(module): update for module, update in adapter.items()}
    layers = base.size("num_hidden_layers", _PURPOSE) if base.given else len(updates) // len(_PROJECTIONS)
    modules = {f"layers.{i}.self_attn.{name}": (i, name) for i in range(layers) for name in _PROJECTIONS}
    if unknown := [module for module in adapter if bare(module) not in modules]:
        raise AdapterError(
            f"LiteRT cannot express {listing(unknown)}: it takes only {', '.join(_PROJECTIONS)} of the base "
            "model's layers, and config= is needed unless the adapter has all four in each. "
            "Leave other modules out with filter(...)."
        )
    rank = _file_rank(max(update.rank for update in updates.values()), base)
    tensors = {}
    for module, (layer, projection) in modules.items():
        update = updates.get(module) or _zeros(projection, base)
        shape = _shape(projection, base) if base.given else update.shape
        if update.shape != shape:
            raise AdapterError(f"{module} is not {list(shape)}. Is config= its base model's?")
        (a, b), padding = update.factors, (0, rank - update.rank)
        tensors[input_name(layer, projection, "a")] = pad(update.scale * a.T, padding)
        tensors[input_name(layer, projection, "b")] = pad(b, padding).T
    tflite.write(tensors, target, rank)


def _file_rank(rank: int, base: BaseFacts) -> int:
    """The rank to pad to. It has to be that of the model's LoRA inputs, which a config may state."""
    allowed = (base.size("lora_rank", _PURPOSE),) if base.get("lora_rank") else _RANKS
    if rank > max(allowed):
        raise AdapterError(
            f"The adapter has rank {rank}, and the LiteRT model takes at most {max(allowed)}. "
            "For a model with larger LoRA inputs, give their rank as lora_rank in config=."
        )
    return min(size for size in allowed if size >= rank)


def _shape(projection: str, base: BaseFacts) -> tuple[int, int]:
    heads = "num_key_value_heads" if projection in ("k_proj", "v_proj") else "num_attention_heads"
    hidden = base.size("hidden_size", _PURPOSE)
    inner = base.size(heads, _PURPOSE) * base.size("head_dim", _PURPOSE)
    return (hidden, inner) if projection == "o_proj" else (inner, hidden)


def _zeros(projection: str, base: BaseFacts) -> Update:
    outputs, inputs = _shape(projection, base)
    return Update(torch.zeros(1, inputs), torch.zeros(outputs, 1))
