"""Folding an adapter into the weights of any `nn.Module`."""

import math
from typing import TypeVar

import torch
from torch import Tensor, nn

from torch_lm_utils.decoder.linear import MAX_ROUNDING, folded, updated_bias, widened, with_update
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.adapter import Adapter
from torch_lm_utils.lora.matching import match, same_values
from torch_lm_utils.nn import layers
from torch_lm_utils.nn.adapted_layer import AdaptedLayer
from torch_lm_utils.nn.adapted_tensor import holds_codes
from torch_lm_utils.nn.packed_tensor import PackedTensor

AnyModule = TypeVar("AnyModule", bound=nn.Module)


@torch.no_grad()
def merge(module: AnyModule, adapter: Adapter) -> AnyModule:
    """Fold an adapter into the weights of any PyTorch module, permanently.

    The changed layers get new parameters, in their old dtypes, and `quantize_module`'s become floats.
    The old tensors are never written to. A transformers config's `vocab_size` and `tie_word_embeddings`
    follow the adapter.

    Args:
        module: Any module with the kinds of layer that `attach` takes.
        adapter: From `load_adapter`.

    Returns:
        `module` itself.

    Raises:
        AdapterError: The adapter does not fit, another is attached, a layer that it changes is offloaded or
            quantised by another library, or the weights' dtype would round most of the update away.
            Nothing is changed.
        TypeError: `module` is no `nn.Module`. For a `Model`, use `model.merged(adapter)`.
    """
    root = layers.checked_module(module, adapter)
    if any(isinstance(layer, AdaptedLayer) for layer in root.modules()):
        raise AdapterError("The module has an adapter attached. Call its handle's remove() before merging.")
    parameters = _merged_parameters(root, adapter)
    vocabulary = layers.vocabulary_layers(root)
    matrices = len({id(layer.weight) for layer in vocabulary})
    for (layer, name), parameter in parameters.items():
        setattr(layer, name, parameter)
    layers.record_vocabulary_size(root)
    if len({id(layer.weight) for layer in vocabulary}) > matrices:
        layers.set_config(root, "tie_word_embeddings", False)
    return module


def _merged_parameters(module: nn.Module, adapter: Adapter) -> dict[tuple[nn.Module, str], nn.Parameter]:
    """The new parameters, by layer and name."""
    parameters = {}
    successors: dict[int, nn.Parameter] = {}
    errors, sizes = [], []
    for path, update in match(adapter, layers.targets_of(module)).items():
        layer, name, old = layers.locate(module, path)
        _check_mergeable(path, old)
        update = update.to(old.device)
        base = old if update.replacement is None else update.replacement
        if update.rank or update.token_rows is not None or not same_values(old, base):
            transposed = layers.is_transposed(layer)
            exact = folded(with_update(base, None, update, transposed=transposed), transposed=transposed)
            weight = _parameter(exact, old)
            if update.rank and old.dtype != exact.dtype:
                errors.append(float(torch.dist(widened(weight), exact)))
                sizes.append(float(torch.dist(exact, widened(base))))
            # Layers that shared a weight still do if they get the same values.
            first = successors.setdefault(id(old), weight)
            parameters[layer, name] = first if first is weight or same_values(first, weight) else weight
        old_bias = layers.parameter_of(layer, "bias")
        bias = updated_bias(old_bias, update)
        if bias is not None and bias is not old_bias:
            parameters[layer, "bias"] = _parameter(bias, old if old_bias is None else old_bias)
    error, size = math.hypot(*errors), math.hypot(*sizes)
    if size and error > MAX_ROUNDING * size:
        raise AdapterError(
            "The update is too small for the weights' dtype, which would round most of it away (an error of "
            f"{error / size:.0%}). Merge into module.float() and keep that dtype, or use attach."
        )
    return parameters


def _check_mergeable(path: str, weight: Tensor) -> None:
    if weight.is_meta:
        raise AdapterError(
            f"{path} is offloaded (its weight is on the meta device), so nothing can be merged into it. "
            'Use attach, or load the model with device_map="cpu" and merge that.'
        )
    if not isinstance(weight, nn.Parameter):
        raise AdapterError(
            f"{path}.weight is no parameter, as after pruning or weight_norm. Undo that, or use attach."
        )
    is_foreign = hasattr(weight, "__tensor_flatten__") and not isinstance(weight, PackedTensor)
    if holds_codes(weight) or is_foreign:
        raise AdapterError(
            f"{path} is quantised, and its codes cannot hold the update. "
            "Use attach, or merge into the float model and quantise that."
        )


def _parameter(values: Tensor, like: Tensor) -> nn.Parameter:
    """A copy, because training the module later must not change the adapter."""
    if isinstance(like, PackedTensor) and like.shape == values.shape:
        copy = like.detach().clone().copy_(values)  # It remembers its codes, for `quantize_module` to check.
    else:
        copy = values.to(like.device, like.dtype, copy=True, memory_format=torch.contiguous_format)
    return nn.Parameter(copy, requires_grad=like.requires_grad)
