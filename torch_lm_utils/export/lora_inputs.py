"""An adapter as the inputs of a program, under LiteRT's names, or as constants built into one."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.arguments import count_of
from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.export.constants import adapter_constants, constant_name
from torch_lm_utils.export.signature import Slot
from torch_lm_utils.lora.litert_names import input_name, parse_input_name
from torch_lm_utils.lora.update import MAX_RANK
from torch_lm_utils.models.config import DecoderConfig
from torch_lm_utils.models.weights import Weights


def lora_slots(config: DecoderConfig, layers: range, rank: int | None) -> list[Slot]:
    """For each attention projection, `scale * a.T` `[in, rank]` and `b.T` `[rank, out]`."""
    if rank is None:
        return []
    rank = count_of("lora_rank", rank, 1, MAX_RANK)
    return [
        slot
        for layer in layers
        for path, (rows, columns) in config.layers[layer].mixer.block.projections(config.hidden_size).items()
        for slot in (
            Slot(input_name(layer, path, "a"), (columns, rank), torch.float32),
            Slot(input_name(layer, path, "b"), (rank, rows), torch.float32),
        )
    ]


def replaced_constant(slot: Slot) -> str:
    """The name of the constant that a LoRA input stands in for."""
    path, side = parse_input_name(slot.name) or ("", "")
    return constant_name(path, side)


def lora_values(weights: Weights, layers: range, slots: Sequence[Slot]) -> list[Tensor]:
    """The bound adapter in these slots: zero where it has nothing, padded where its rank is smaller."""
    if not slots:
        return []
    factors = adapter_constants(weights, layers)
    if others := sorted(factors.keys() - set(map(replaced_constant, slots))):
        raise AdapterError(
            f"LoRA inputs hold only plain LoRA on attention, and the adapter also has {listing(others)}. "
            "Use adapter.filter('self_attn'), or export without lora_rank to build the adapter in."
        )
    values = []
    for slot in slots:
        factor = factors.get(name := replaced_constant(slot))
        if factor is None:
            values.append(torch.zeros(slot.shape, dtype=slot.dtype, device=weights.device))
            continue
        rank_axis = 1 if name.endswith("_a") else 0
        if factor.T.shape[rank_axis] > slot.shape[rank_axis]:
            raise AdapterError(
                f"The adapter has rank {factor.T.shape[rank_axis]} in {slot.name}, but the program takes "
                f"at most {slot.shape[rank_axis]}. Export it with a larger lora_rank."
            )
        padding = (0, slot.shape[1] - factor.shape[0], 0, slot.shape[0] - factor.shape[1])
        values.append(F.pad(factor.T.to(slot.dtype), padding).contiguous())
    return values
