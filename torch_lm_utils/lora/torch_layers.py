"""Torch's layers as an adapter's targets, and the new parameters that an adapter gives them."""

from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from torch_lm_utils.lora.fusion import EXPERT_WEIGHTS
from torch_lm_utils.lora.matching import Kind, Target, same_values
from torch_lm_utils.lora.update import Update

Assignment = tuple[object, str, object]
"""The arguments of one `setattr`."""


def kind_of(layer: nn.Module) -> Kind:
    """How a layer uses its `weight`. transformers' classes are matched by name, to avoid importing it."""
    if isinstance(layer, nn.Linear):
        return "linear"
    if isinstance(layer, nn.Embedding) and layer.max_norm is None:
        return "embedding"
    if type(layer).__name__.endswith("Router") and getattr(layer, "weight", torch.empty(0)).ndim == 2:
        return "parameter"
    return "conv1d" if type(layer).__name__ == "Conv1D" else "other"


def targets_of(module: nn.Module, *, hooked: bool) -> dict[str, Target]:
    """The layers of `module` that have a weight. `hooked`: LoRA is to be added by a forward hook."""
    vocabulary = _vocabulary_layers(module)
    targets = {}
    for path, layer in module.named_modules():
        weight, bias = getattr(layer, "weight", None), getattr(layer, "bias", None)
        if isinstance(weight, nn.Parameter):
            kind = kind_of(layer) if not hooked or _takes_hook(layer) else "other"
            bias_shape = bias.shape if isinstance(bias, Tensor) else None
            targets[path] = Target(kind, weight.shape, bias_shape, id(weight), layer in vocabulary)
        for name in EXPERT_WEIGHTS:
            stack = getattr(layer, name, None)
            if (
                isinstance(stack, nn.Parameter)
                and stack.ndim == 3
                and not getattr(layer, "is_transposed", False)
            ):
                targets[f"{path}.{name}"] = Target("parameter", stack.shape)
    return targets


@torch.no_grad()
def new_parameters(
    module: nn.Module, updates: Mapping[str, Update], fold: Container[str]
) -> list[Assignment]:
    """The assignments that apply the `updates`' replacements, and merge in the LoRA of those in `fold`."""
    assignments: list[Assignment] = []
    successors: dict[int, nn.Parameter] = {}
    for path, update in updates.items():
        owner, _, name = (path if update.experts else f"{path}.weight").rpartition(".")
        layer: Any = module.get_submodule(owner)
        old = getattr(layer, name)
        if (values := _new_weight(layer, old, update, path in fold)) is not None:
            weight = _parameter(values, old)
            first = successors.setdefault(id(old), weight)
            assignments.append(
                (layer, name, first if first is weight or same_values(first, weight) else weight)
            )
        bias = update.bias
        if path in fold and update.b_bias is not None:
            bias = update.folded_bias(layer.bias)
        if bias is not None:
            assignments.append((layer, "bias", _parameter(bias, old if layer.bias is None else layer.bias)))
    return assignments + list(_descriptions(module, assignments))


def _takes_hook(layer: nn.Module) -> bool:
    """MultiheadAttention never calls its `out_proj`, and an embedding's subclass may look up other ids."""
    if isinstance(layer, nn.Embedding):
        return type(layer).forward is nn.Embedding.forward or hasattr(layer, "embed_scale")
    return not isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear)


def _new_weight(layer: nn.Module, old: Tensor, update: Update, fold: bool) -> Tensor | None:
    weight = old if update.weight is None or same_values(old, update.weight) else update.weight.to(old.device)
    if update.token_rows is not None:
        ids = torch.tensor(update.token_ids, device=old.device)
        weight = weight.index_copy(0, ids, update.token_rows.to(weight))
    if fold and update.rank:
        transposed = kind_of(layer) in ("conv1d", "embedding")
        weight = update.fold(weight.T).T if transposed else update.fold(weight)
    return None if weight is old else weight


def _parameter(values: Tensor, like: Tensor) -> nn.Parameter:
    """A copy, because training the module later must not change the adapter."""
    copy = values.to(like, copy=True, memory_format=torch.contiguous_format)
    return nn.Parameter(copy, requires_grad=like.requires_grad)


def _descriptions(module: nn.Module, assignments: list[Assignment]) -> Iterator[Assignment]:
    """Updates the layers' sizes and a transformers config, so that a resize or untying survives a save."""
    new: dict[Any, Any] = {layer: value for layer, name, value in assignments if name == "weight"}
    fields: dict[str, object] = {}
    for layer, weight in new.items():
        if weight.shape != layer.weight.shape:
            yield layer, "out_features" if isinstance(layer, nn.Linear) else "num_embeddings", len(weight)
            fields["vocab_size"] = len(weight)
    pair = _vocabulary_layers(module)
    if len({id(new.get(layer, layer.weight)) for layer in pair}) > len({id(layer.weight) for layer in pair}):
        fields["tie_word_embeddings"] = False
    config = getattr(module, "config", None)
    for owner in (config, getattr(config, "text_config", None)):
        yield from ((owner, name, value) for name, value in fields.items() if hasattr(owner, name))


def _vocabulary_layers(module: nn.Module) -> list[Any]:
    layers = []
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        with suppress(AttributeError, NotImplementedError):
            layers.append(getattr(module, getter)())
    return [layer for layer in layers if isinstance(layer, nn.Embedding | nn.Linear)]
