"""The whole decoder as one stage, from tokens and positions to logits, as a runtime's own runner wants it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_lm_utils.decoder.modules import Modules
from torch_lm_utils.decoder.rotary import query_scale
from torch_lm_utils.export.signature import FolderSignature, Spec, additive_mask
from torch_lm_utils.export.stages import (
    Named,
    Stage,
    embedding_stage,
    head_stage,
    layers_stage,
    per_layer_stage,
)
from torch_lm_utils.models.weights import Weights


@dataclass(frozen=True, kw_only=True)
class _WholeCaches(FolderSignature):
    def _cache_outputs(self) -> list[Spec]:
        return self._caches("next_", self.capacity)


def whole_decoder(weights: Weights, tokens: int, capacity: int) -> Stage:
    """Takes `token_ids` `[1, tokens]`, `positions` `[tokens]`, and then each cache and recurrent state.

    Gives `logits`, and the next value of each cache and state. A cache has position `p` at index `p`, and
    needs room for the padding. That is on the right, and has any position but the next.
    """
    config = weights.config
    layers = range(config.num_hidden_layers)
    signature = _WholeCaches(config, layers, tokens, capacity, capacity=capacity, in_place=False)
    tables = {names[0]: signature.tables[rope] for rope, names in signature.rotaries.items()}
    stages = [
        embedding_stage(weights, tokens),
        *([per_layer_stage(weights, tokens)] if config.per_layer_inputs else []),
        layers_stage("layers", weights, signature),
        head_stage(weights, tokens),
    ]
    carried = [spec._replace(name=spec.name.removeprefix("next_")) for spec in signature.outputs()[1:]]
    inputs = [*stages[0].inputs, Spec("positions", (tokens,), torch.int64), *carried]
    outputs = [*stages[-1].outputs, *signature.outputs()[1:]]

    def from_positions(given: Tensor) -> dict[str, Tensor]:
        """The inputs of the layers that depend only on where the tokens are."""
        positions, keys = given[:1] + torch.arange(tokens), torch.arange(capacity)
        values = {"token_mask": (given == positions).float()[:, None]}
        values |= {
            name: additive_mask(positions, keys, window)[None] for window, name in signature.masks.items()
        }
        values |= {name: table.rows(positions) for name, table in tables.items()}
        if signature.query_growth:
            values["query_scale"] = query_scale(signature.query_growth, positions)
        return {"position": given[:1]} | {name: value[None] for name, value in values.items()}

    def compute(modules: Modules, given: Named) -> list[Tensor]:
        values = {**given, **from_positions(given["positions"])}
        for stage in stages:
            for spec, value in zip(stage.outputs, stage.compute(modules, values), strict=True):
                values[spec.name.removeprefix("next_")] = value.reshape(spec.shape)
        return [values[spec.name.removeprefix("next_")] for spec in outputs]

    return Stage("decoder", [path for stage in stages for path in stage.paths], inputs, outputs, compute)
