"""llama.cpp applies LoRA by tensor name, so an adapter has to fuse whatever its base model's file does."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.base_facts import BaseFacts
from torch_lm_utils.lora.update import Update, add_update
from torch_lm_utils.models.readers.config_file import parse_config
from torch_lm_utils.models.readers.gguf.architectures import Architecture
from torch_lm_utils.models.readers.gguf.names import FUSIONS, stored_name
from torch_lm_utils.models.weights import blocks_of

_EXPERT = re.compile(r"(?<=experts\.)[0-9]+")


def fused(updates: Mapping[str, Update], architecture: Architecture, base: BaseFacts) -> dict[str, Update]:
    """`updates`, which are by llama.cpp's names, on the tensors that the base model's file has.

    If `base` is not from such a file, it is taken to be as llama.cpp's converter writes it by default.
    """
    layers = range(base.size("num_hidden_layers", "Writing GGUF"))
    stored = base.gguf_names or {f"blk.{index}.{name}" for index in layers for name in architecture.fused}
    wholes = {name: _whole_of(name, stored) for name in updates}
    heights = projection_heights(architecture, base) if any(wholes.values()) else {}
    result: dict[str, Update] = {}
    for name, update in updates.items():
        whole = wholes[name]
        add_update(
            result, whole or name, _padded(name, update, parts_of(whole, heights)) if whole else update
        )
    return result


def projection_heights(architecture: Architecture, base: BaseFacts) -> dict[str, int]:
    """The rows of each of the layers' projections, by llama.cpp's name. Of experts, they are one's."""
    config, heights = parse_config(base.fields, "config="), {}
    for prefix, block in blocks_of(config):
        for name, (rows, _) in block.projections(config.hidden_size).items():
            stored = stored_name(_EXPERT.sub("*", f"{prefix}{name}.weight"), architecture.names)
            heights[stored.removesuffix(".weight")] = rows
    return heights


def parts_of(whole: str, heights: Mapping[str, int]) -> dict[str, int]:
    """The projections in a fused tensor, from top to bottom, and their rows."""
    block, _, name = whole.rpartition(".")
    parts = [f"{block}.{part}" for part in FUSIONS[name]]
    return {part: heights[part] for part in parts if part in heights}


def cut(whole: str, side: str, factor: Tensor, heights: Mapping[str, int]) -> dict[str, Tensor]:
    """Each projection's share of a fused tensor's factor: all of `a`, or its own rows of `b`."""
    parts = parts_of(whole, heights)
    if not parts or (side == "b" and factor.shape[-2] != sum(parts.values())):
        raise AdapterError(f"{whole} does not have the rows that config= gives it.")
    if side == "a":
        return dict.fromkeys(parts, factor)
    return dict(zip(parts, factor.split(list(parts.values()), dim=-2), strict=True))


def _whole_of(name: str, stored: Collection[str]) -> str | None:
    block, _, part = name.rpartition(".")
    wholes = [f"{block}.{whole}" for whole, parts in FUSIONS.items() if part in parts]
    return None if name in stored else next((whole for whole in wholes if whole in stored), None)


def _padded(name: str, update: Update, parts: Mapping[str, int]) -> Update:
    """The update of one of `parts` as that of them all."""
    if parts.get(name) != update.shape[-2]:
        raise AdapterError(f"{name} does not have the rows that config= gives it.")
    position, rows = list(parts).index(name), list(parts.values())
    return replace(
        update, b=F.pad(update.factors[1], (0, 0, sum(rows[:position]), sum(rows[position + 1 :])))
    )
