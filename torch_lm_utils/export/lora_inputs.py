"""An adapter as a program's inputs: for each module, `scale * a.T` `[in, rank]` and `b.T` `[rank, out]`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.arguments import count_of
from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.export.constants import adapter_constants, constant_name
from torch_lm_utils.export.signature import Spec
from torch_lm_utils.lora.litert_names import Side, input_name
from torch_lm_utils.lora.update import MAX_RANK
from torch_lm_utils.models.weights import TABLES, Weights, layer_prefix


class LoraInput(NamedTuple):
    """The `spec` that takes one factor of the module at `path`."""

    spec: Spec
    path: str
    side: Side


def lora_inputs(
    weights: Weights, paths: Sequence[str], rank: int | None, *, attention_only: bool = False
) -> list[LoraInput]:
    """The LoRA inputs for the linear layers and embeddings in `paths`. Attention's have LiteRT's names."""
    if rank is None:
        return []
    rank, inputs = count_of("lora_rank", rank, 1, MAX_RANK), []
    attention = {
        layer_prefix(layer) + block.prefix + name: (layer, name)
        for layer, block in weights.config.attention_layers.items()
        for name in ("q_proj", "k_proj", "v_proj", block.output_name)
    }
    for path in paths:
        if path in (attention if attention_only else weights.linears):
            rows, columns = weights.linears[path].weight.shape
            if path in TABLES:
                rows, columns = columns, rows
            shapes: dict[Side, tuple[int, int]] = {"a": (columns, rank), "b": (rank, rows)}
            for side, shape in shapes.items():
                plain = constant_name("lora", path.removeprefix("model."), side)
                name = input_name(*attention[path], side) if path in attention else plain
                inputs.append(LoraInput(Spec(name, shape), path, side))
    return inputs


def lora_values(
    weights: Weights, paths: Sequence[str], inputs: Sequence[LoraInput], advice: str
) -> list[Tensor]:
    """The bound adapter's factors as values for `inputs`. Missing ones are zero; smaller ranks are padded.

    Raises `AdapterError` if its rank is too large, or if it changes anything else in `paths`. `advice` is the
    message for the second case.
    """
    if not inputs:
        return []
    factors = adapter_constants(weights, paths)
    if others := sorted(factors.keys() - {constant_name(path, side) for _, path, side in inputs}):
        raise AdapterError(advice.format(listing(others)))
    values = []
    for spec, path, side in inputs:
        factor = factors.get(constant_name(path, side))
        if factor is None:
            values.append(torch.zeros(spec.shape, dtype=spec.dtype, device=weights.device))
            continue
        rank, most = (factor.shape[0], spec.shape[1]) if side == "a" else (factor.shape[1], spec.shape[0])
        if rank > most:
            raise AdapterError(
                f"The adapter has rank {rank} in {spec.name}, but the program takes at most {most}. "
                "Export it with a larger lora_rank."
            )
        padding = (0, spec.shape[1] - factor.shape[0], 0, spec.shape[0] - factor.shape[1])
        values.append(F.pad(factor.T.to(spec.dtype), padding).contiguous())
    return values
