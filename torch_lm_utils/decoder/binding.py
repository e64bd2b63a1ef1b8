"""Binding an adapter to a decoder's weights, and folding a bound adapter into them."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from torch_lm_utils.decoder.linear import MAX_ROUNDING, folded, with_update
from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.adapter import Adapter
from torch_lm_utils.lora.matching import Kind, Target, match, same_values
from torch_lm_utils.lora.update import Update
from torch_lm_utils.models.readers.config_file import parse_config
from torch_lm_utils.models.weights import (
    EMBEDDING,
    HEAD,
    PER_LAYER_TABLE,
    TABLES,
    Linear,
    Weights,
    unused_modules,
)
from torch_lm_utils.progress import progress
from torch_lm_utils.quant.matrix import to_float32


def bind(weights: Weights, adapter: Adapter, *, differentiable: bool = False) -> Weights:
    """`weights`, which have no adapter yet, with this one. Neither's tensors are copied on the CPU.

    `differentiable` ones pass gradients back to the adapter, and serve for only one backward pass.
    """
    linears, parameters = dict(weights.linears), dict(weights.parameters)
    placed: dict[object, Tensor] = {}

    def detached(tensor: Tensor) -> Tensor:
        return tensor.detach() if tensor.requires_grad and not differentiable else tensor

    def place(_: str, tensor: Tensor) -> Tensor:
        """Once for each piece of memory, so that what is tied or fused stays shared on another device."""
        key = tensor.data_ptr(), tensor.shape
        if key not in placed:
            placed[key] = detached(tensor).to(weights.device)
        return placed[key]

    adapter = adapter if differentiable else adapter._for_reading()
    for path, update in match(adapter, _targets(weights)).items():
        if path == PER_LAYER_TABLE:
            update = update.mapped(lambda _, tensor: detached(tensor).cpu())
        else:
            update = update.mapped(place)
        if path in linears:
            linears[path] = _bound(linears[path], update)
        for name, tensor in {f"{path}.weight": update.replacement, f"{path}.bias": update.bias}.items():
            if name in parameters and tensor is not None:
                parameters[name] = tensor
    return replace(weights, linears=linears, parameters=parameters, unadapted=weights)


def fold(weights: Weights) -> Weights:
    """Bound weights as plain ones, with a config that says so if they are resized, untied or biased.

    Matrices without LoRA or token rows stay the same objects. The others become float32, or float16 where
    they had 16 bits and that keeps the update. bfloat16 would round away eight times more of it.
    """
    paths = progress(weights.linears, "Merging")
    linears = {path: _folded(weights.linears[path], transposed=path in TABLES) for path in paths}
    table, head = linears[EMBEDDING].weight, linears[HEAD].weight
    if weights.is_tied and table is not head and isinstance(table, Tensor) and isinstance(head, Tensor):
        linears[HEAD] = replace(linears[HEAD], weight=table if same_values(table, head) else head)
    tied = linears[HEAD].weight is table
    config = weights.config
    fields = {**config.fields, "vocab_size": weights.vocab_size, "tie_word_embeddings": tied}
    if _needs_float32(weights, linears):
        fields |= {"dtype": "float32", "torch_dtype": "float32"}
    if config.per_layer_inputs:
        rows = linears[PER_LAYER_TABLE].weight.shape[0]
        fields["vocab_size_per_layer_input"] = rows
        config = replace(config, per_layer_inputs=config.per_layer_inputs._replace(vocab_size=rows))
    config = replace(config, vocab_size=weights.vocab_size, tie_word_embeddings=tied, fields=fields)
    return _with_declared_biases(replace(weights, config=config, linears=linears, unadapted=None))


def check_requantized(bound: Weights, merged: Weights) -> None:
    """Refuse `merged`, a fold of `bound`, if quantising it again has rounded weights back to their old codes.

    Quantising a float weight adds noise, but keeps the update on average.
    """
    kept = size = 0.0
    for path, linear in bound.linears.items():
        result = merged.linears[path].weight
        if linear.a is not None and not isinstance(linear.weight, Tensor) and not isinstance(result, Tensor):
            before = to_float32(linear.weight)
            change = folded(linear, transposed=path in TABLES) - before
            kept += float(((to_float32(result).to(before.device) - before) * change).sum())
            size += float(change.square().sum())
    if kept < size / 2:
        raise AdapterError(
            f"Quantising these weights again would keep only {max(kept / size, 0):.0%} of the update. Merge "
            "into the float checkpoint, leave out quantize=, or use the adapter unmerged."
        )


def _targets(weights: Weights) -> dict[str, Target]:
    targets = {
        path: Target("linear" if len(shape) == 2 else "other", shape)
        for path, shape in unused_modules(weights.config).items()
    }
    for name, tensor in weights.parameters.items():
        if name.endswith(".weight"):
            path = name.removesuffix(".weight")
            bias = weights.parameters.get(f"{path}.bias")
            targets[path] = Target("other", tensor.shape, None if bias is None else bias.shape)
    for path, linear in weights.linears.items():
        shape, bias_shape = linear.weight.shape, None if linear.bias is None else linear.bias.shape
        kind: Kind = "embedding" if path in TABLES else "linear"
        targets[path] = Target(kind, shape, bias_shape, id(linear.weight), path in (*TABLES, HEAD))
    return targets


def _bound(base: Linear, update: Update) -> Linear:
    weight, replacement = base.weight, update.replacement
    # PEFT saves a float32 copy of an embedding that it has not changed; the model's own is faster to read.
    if replacement is not None and not (isinstance(weight, Tensor) and same_values(weight, replacement)):
        weight = replacement
    return with_update(weight, base.bias, update, transposed=update.embedding)


def _folded(linear: Linear, *, transposed: bool) -> Linear:
    if linear.a is None and linear.token_rows is None:
        return linear
    matrix = folded(linear, transposed=transposed)
    if isinstance(linear.weight, Tensor) and linear.weight.element_size() == 2:
        narrow = matrix.half()
        if torch.dist(narrow.float(), matrix) <= MAX_ROUNDING / 2 * torch.dist(matrix, linear.weight.float()):
            matrix = narrow
    return Linear(matrix, linear.bias)


def _needs_float32(bound: Weights, merged: Mapping[str, Linear]) -> bool:
    """Whether transformers would lose most of the update by loading `merged` in the base's own dtype."""
    errors, sizes = [], []
    for path, linear in bound.linears.items():
        base, matrix = linear.weight, merged[path].weight
        if linear.a is not None and isinstance(base, Tensor) and isinstance(matrix, Tensor):
            errors.append(float(torch.dist(matrix.to(base.dtype).float(), matrix.float())))
            sizes.append(float(torch.dist(matrix.float(), base.float())))
    return math.hypot(*errors) > MAX_ROUNDING * math.hypot(*sizes)


def _with_declared_biases(weights: Weights) -> Weights:
    """A LoRA bias may be a module's first. A config declares biases by group, so the rest get zeros."""
    config, linears = weights.config, dict(weights.linears)
    # Without "model.layers.N.", as in `config.biased`.
    names = {path: path.split(".", 3)[-1] for path in linears}
    needed = {names[path] for path, linear in linears.items() if linear.bias is not None}
    for flag in ("attention_bias", "mlp_bias"):
        fields = {**config.fields, flag: True}
        gained = parse_config(fields).biased - config.biased
        if gained & needed:
            config = replace(config, biased=config.biased | gained, fields=fields)
    if homeless := sorted(needed - config.biased):
        raise AdapterError(
            f"The adapter's LoRA bias cannot be merged, because {config.model_type} has no bias in "
            f"{listing(homeless)}. Use it unmerged, with adapter=."
        )
    for path, linear in linears.items():
        if linear.bias is None and names[path] in config.biased:
            linears[path] = replace(linear, bias=torch.zeros(linear.weight.shape[0], device=weights.device))
    return replace(weights, config=config, linears=linears)
