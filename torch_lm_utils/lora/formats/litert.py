"""LiteRT's layouts, in whatever container: factors with the scale folded in.

LiteRT has names only for attention's projections. Our own exports take the others under spare names, which
their `config.json` lists as `lora_inputs`.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.base_facts import BaseFacts
from torch_lm_utils.lora.formats import tflite
from torch_lm_utils.lora.fusion import as_member, split
from torch_lm_utils.lora.litert_names import input_name, parse_input_name
from torch_lm_utils.lora.module_paths import bare
from torch_lm_utils.lora.raw_adapter import RawAdapter
from torch_lm_utils.lora.update import PART_NAMES, Update, add_update, refuse_parts
from torch_lm_utils.storage.overwriting import Target

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
RANKS = (16, 32)
"""Those that LiteRT-LM takes."""
_PURPOSE = "Filling a LiteRT file's missing projections with zeros"


class SidecarInput(NamedTuple):
    """The names under which a model takes a projection's factors, and the size of that projection."""

    a: str
    b: str
    outputs: int
    inputs: int


_Placed = dict[str, tuple[SidecarInput, Update]]


def is_name(name: str) -> bool:
    return parse_input_name(name) is not None


def read(tensors: Mapping[str, Tensor], origin: str, modules: Mapping[str, str]) -> RawAdapter:
    """`modules` has the paths of the tensors whose names do not tell."""
    raw = RawAdapter("litert", origin, lambda path, rank: 1.0, scale_is_default=True)
    for name, tensor in tensors.items():
        match = parse_input_name(name)
        if match is None or tensor.ndim not in (2, 3):
            raw.stray(name)
            continue
        path, side = match
        if name.startswith("lora_atten_"):
            raw.scale_is_default = False
            raw.put(modules.get(name, path), side, tensor.flatten(1).T)
            continue
        # A MediaPipe model has the rank first in both factors, and may split the other size by head. Its
        # converter transposes by model and backend, so there the smaller size is taken for the rank.
        if name.startswith("params.") and tensor.ndim == 2 and len(tensor) > tensor.shape[1]:
            tensor = tensor.T
        raw.put(path, side, tensor.flatten(1) if side == "a" else tensor.flatten(1).T)
    return raw


def write(adapter: Mapping[str, Update], target: Target, base: BaseFacts) -> None:
    """In litert-torch's layout, all of one rank. `base` may be the config of one of our exports."""
    refuse_parts(adapter, "be written for LiteRT", *PART_NAMES)
    is_for_export = base.get("lora_inputs") is not None
    placed = _for_export(adapter, base) if is_for_export else _for_litert_torch(adapter, base)
    rank = _file_rank(max(update.rank for _, update in placed.values()), base)
    tensors: dict[str, Tensor] = {}
    modules: dict[str, str] = {}
    for module, (place, update) in placed.items():
        if update.shape != (place.outputs, place.inputs):
            raise AdapterError(
                f"{module} is not {[place.outputs, place.inputs]}. Is config= its base model's?"
            )
        (a, b), padding = update.factors, (0, rank - update.rank)
        tensors |= {place.a: pad(update.scale * a.T, padding), place.b: pad(b, padding).T}
        modules |= {place.a: module, place.b: module}
    tflite.write(tensors, target, rank, modules if is_for_export else {})


def _for_export(adapter: Mapping[str, Update], base: BaseFacts) -> _Placed:
    """Only the projections that the adapter has. The runner takes the rest for zeros."""
    try:
        places = {path: SidecarInput(*entry) for path, entry in base.get("lora_inputs").items()}
    except (AttributeError, TypeError):
        raise AdapterError("config= has lora_inputs that no export wrote. Export the model again.") from None
    if not places:
        raise AdapterError(
            "config= is an export with no LoRA inputs, which would ignore this file. Export the model with "
            "lora_rank=, or with adapter= to merge this one in."
        )
    paths = {bare(path): path for path in places}
    shapes = {name: (places[path].outputs, places[path].inputs) for name, path in paths.items()}
    fused = {member.fused for member in map(as_member, paths) if member}
    if unknown := [module for module in adapter if bare(module) not in paths.keys() | fused]:
        raise AdapterError(
            f"The export has no LoRA inputs for {listing(unknown)}. Leave those out with "
            "filter(exclude=...), or export the model with adapter= to merge the whole adapter in."
        )
    updates: dict[str, Update] = {}
    for module, update in adapter.items():
        if bare(module) in paths:
            add_update(updates, paths[bare(module)], update)
            continue
        pieces = split(bare(module), update, shapes)
        if update.shape[0] != sum(shapes[name][0] for name in pieces):
            raise AdapterError(f"{module} has {update.shape[0]} rows. Is config= its base model's?")
        for name, piece in pieces.items():
            add_update(updates, paths[name], piece())
    return {path: (places[path], update) for path, update in updates.items()}


def _for_litert_torch(adapter: Mapping[str, Update], base: BaseFacts) -> _Placed:
    """It wants every projection of attention in every layer."""
    updates = {bare(module): update for module, update in adapter.items()}
    layers = base.size("num_hidden_layers", _PURPOSE) if base.given else len(updates) // len(_PROJECTIONS)
    modules = {f"layers.{i}.self_attn.{name}": (i, name) for i in range(layers) for name in _PROJECTIONS}
    if unknown := [module for module in adapter if bare(module) not in modules]:
        raise AdapterError(
            f"LiteRT cannot express {listing(unknown)}: it takes only {', '.join(_PROJECTIONS)} of the base "
            "model's layers, and config= is needed unless the adapter has all four in each. Leave other "
            "modules out with filter(...), or pass the folder of a 'litert-lm' export as config=."
        )
    placed = {}
    for module, (layer, projection) in modules.items():
        update = updates.get(module) or _zeros(projection, base)
        shape = _shape(projection, base) if base.given else update.shape
        names = input_name(layer, projection, "a"), input_name(layer, projection, "b")
        placed[module] = SidecarInput(*names, *shape), update
    return placed


def _file_rank(rank: int, base: BaseFacts) -> int:
    """The rank to pad to. It has to be that of the model's LoRA inputs, which a config may state."""
    allowed = (base.size("lora_rank", _PURPOSE),) if base.get("lora_rank") else RANKS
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
