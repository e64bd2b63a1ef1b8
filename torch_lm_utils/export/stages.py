"""The parts that a model is exported in, each as a function of named tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from torch_lm_utils.decoder import forward
from torch_lm_utils.decoder.modules import Modules
from torch_lm_utils.export.constants import layer_paths
from torch_lm_utils.export.input_history import FusedAttention, InputHistory
from torch_lm_utils.export.lora_inputs import LoraInput
from torch_lm_utils.export.signature import Signature, Spec
from torch_lm_utils.models.weights import (
    EMBEDDING,
    HEAD,
    PER_LAYER_NORM,
    PER_LAYER_PROJECTION,
    PER_LAYER_TABLE,
    Weights,
)

Named: TypeAlias = Mapping[str, Tensor]


@dataclass(frozen=True)
class Stage:
    """What one program computes, for one token batch."""

    name: str
    paths: list[str]
    """The paths of the modules and parameters that it holds."""
    inputs: list[Spec]
    outputs: list[Spec]
    compute: Callable[[Modules, Named], Sequence[Tensor]]
    signature: Signature | None = None
    """Set only for a chunk of layers."""
    lora: Sequence[LoraInput] = ()

    @property
    def token_batch(self) -> int:
        return self.inputs[0].shape[1]

    @property
    def program_name(self) -> str:
        return f"{self.name}_batch_{self.token_batch}"

    @property
    def all_inputs(self) -> list[Spec]:
        return [*self.inputs, *(factor.spec for factor in self.lora)]


def embedding_stage(weights: Weights, tokens: int) -> Stage:
    config = weights.config
    paths, outputs = [EMBEDDING], [Spec("hidden", (1, tokens, config.hidden_size))]
    if config.per_layer_inputs:
        paths.append(PER_LAYER_TABLE)
        outputs.append(Spec("per_layer_embeddings", (1, tokens, config.input_size - config.hidden_size)))

    def compute(modules: Modules, inputs: Named) -> list[Tensor]:
        look_ups = (forward.embed, forward.per_layer_embeddings)[: len(outputs)]
        return [look_up(modules, inputs["token_ids"].flatten()) for look_up in look_ups]

    return Stage("embedding", paths, [Spec("token_ids", (1, tokens), torch.int64)], outputs, compute)


def per_layer_stage(weights: Weights, tokens: int) -> Stage:
    """Gemma 4's per-layer inputs. It is a separate stage so that media can replace embeddings before it."""
    inputs = embedding_stage(weights, tokens).outputs
    layers = weights.config.num_hidden_layers
    output = Spec("per_layer_inputs", (1, tokens, layers, inputs[1].shape[2] // layers))

    def compute(modules: Modules, inputs: Named) -> list[Tensor]:
        projected = modules.linear(PER_LAYER_PROJECTION, inputs["hidden"].flatten(0, 1))
        return [forward.per_layer_inputs(modules, projected, inputs["per_layer_embeddings"])]

    return Stage("per_layer", [PER_LAYER_PROJECTION, f"{PER_LAYER_NORM}.weight"], inputs, [output], compute)


def layers_stage(
    name: str, weights: Weights, signature: Signature, attention: FusedAttention | None = None
) -> Stage:
    outputs = signature.outputs()

    def compute(modules: Modules, inputs: Named) -> list[Tensor]:
        history = InputHistory(signature, inputs, attention)
        hidden = forward.run_layers(modules, signature.layers, [history], inputs["hidden"].flatten(0, 1))
        return [hidden, *(history.outputs[spec.name] for spec in outputs[1:])]

    paths = layer_paths(weights, signature.layers)
    return Stage(name, paths, signature.inputs(), outputs, compute, signature)


def head_stage(weights: Weights, tokens: int) -> Stage:
    return Stage(
        "head",
        [f"{weights.config.final_norm}.weight", HEAD],
        [Spec("hidden", (1, tokens, weights.config.hidden_size))],
        [Spec("logits", (1, tokens, weights.vocab_size))],
        lambda modules, inputs: [forward.head(modules, inputs["hidden"].flatten(0, 1))],
    )
