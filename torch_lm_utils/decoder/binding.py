"""Binding an adapter to a decoder's weights, and folding a bound adapter into them."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.adapter import Adapter
from torch_lm_utils.lora.matching import Kind, Target, match, same_values
from torch_lm_utils.lora.update import Update
from torch_lm_utils.models.config_file import parse_config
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


def bind(weights: Weights, adapter: Adapter) -> Weights:
    """`weights`, which have no adapter yet, with this one. Neither's tensors are copied on the CPU."""
    linears, parameters = dict(weights.linears), dict(weights.parameters)
    # Once for each tensor, so that what is tied or fused stays shared on another device.
    place = cache(lambda tensor: tensor.to(weights.device))
    for path, update in match(adapter, _targets(weights)).items():
        if weights.device.type != "cpu" and path != PER_LAYER_TABLE:
            update = update.mapped(lambda _, tensor: place(tensor))
        if path in linears:
            linears[path] = _bound(linears[path], update)
        for name, tensor in {f"{path}.weight": update.weight, f"{path}.bias": update.bias}.items():
            if name in parameters and tensor is not None:
                parameters[name] = tensor
    return Weights(weights.config, linears, parameters, unadapted=weights)


def fold(weights: Weights) -> Weights:
    """Bound weights as plain ones, with a config that says so if they are resized, untied or biased.

    Matrices without LoRA or token rows stay the same objects. The others become float32, or float16 where
    they had 16 bits: that is no larger than bfloat16, which would round away eight times more of the update.
    """
    paths = progress(weights.linears, "Merging")
    linears = {path: _folded(weights.linears[path], transposed=path in TABLES) for path in paths}
    table, head = linears[EMBEDDING].weight, linears[HEAD].weight
    if weights.is_tied and table is not head and isinstance(table, Tensor) and isinstance(head, Tensor):
        linears[HEAD] = replace(linears[HEAD], weight=table if same_values(table, head) else head)
    tied = linears[HEAD].weight is table
    config = weights.config
    fields = {**config.fields, "vocab_size": weights.vocab_size, "tie_word_embeddings": tied}
    if config.per_layer_inputs:
        fields["vocab_size_per_layer_input"] = rows = linears[PER_LAYER_TABLE].weight.shape[0]
        config = replace(config, per_layer_inputs=config.per_layer_inputs._replace(vocab_size=rows))
    config = replace(config, vocab_size=weights.vocab_size, tie_word_embeddings=tied, fields=fields)
    return _with_declared_biases(Weights(config, linears, weights.parameters))


def _targets(weights: Weights) -> dict[str, Target]:
    targets = {
        path: Target("linear" if len(shape) == 2 else "other", shape)
        for path, shape in unused_modules(weights.config).items()
    }
    for name, tensor in weights.parameters.items():
        if (path := name.removesuffix(".weight")) != name:
            own_bias = weights.parameters.get(f"{path}.bias")
            targets[path] = Target("other", tensor.shape, None if own_bias is None else own_bias.shape)
    for path, linear in weights.linears.items():
        shape, bias = linear.weight.shape, None if linear.bias is None else linear.bias.shape
        kind: Kind = "embedding" if path in TABLES else "linear"
        targets[path] = Target(kind, shape, bias, id(linear.weight), path in (*TABLES, HEAD))
    return targets


def _bound(base: Linear, update: Update) -> Linear:
    weight = base.weight
    # PEFT saves a float32 copy of an embedding that it has not changed; the model's own is faster to read.
    if update.weight is not None and not (isinstance(weight, Tensor) and same_values(weight, update.weight)):
        weight = update.weight
    gain = token_rows = None
    if update.magnitude is not None:
        gain = update.gain(to_float32(weight).T if update.embedding else to_float32(weight))
    if update.token_rows is not None:
        token_rows = torch.tensor(update.token_ids, device=update.token_rows.device), update.token_rows
    return Linear(weight, update.folded_bias(base.bias), update.a, update.b, update.scale, gain, token_rows)


def _folded(linear: Linear, *, transposed: bool) -> Linear:
    if linear.a is None and linear.token_rows is None:
        return linear
    matrix = to_float32(linear.weight)
    if linear.token_rows is not None:
        matrix = matrix.index_copy(0, *linear.token_rows)
    if linear.a is not None:
        matrix = Update(linear.a, linear.b, linear.scale).fold(matrix.T if transposed else matrix)
        matrix = matrix if linear.gain is None else matrix.mul_(linear.gain[:, None])
        matrix = matrix.T.contiguous() if transposed else matrix
    narrow = isinstance(linear.weight, Tensor) and linear.weight.element_size() == 2
    if narrow and matrix.abs().max() < torch.finfo(torch.float16).max:
        matrix = matrix.half()
    return Linear(matrix, linear.bias)


def _with_declared_biases(weights: Weights) -> Weights:
    """A LoRA bias may be a module's first. A config declares biases by group, so the rest get zeros."""
    config, linears = weights.config, dict(weights.linears)
    # Without "model.layers.N.", as in `config.biased`.
    names = {path: path.split(".", 3)[-1] for path in linears}
    needed = {names[path] for path, linear in linears.items() if linear.bias is not None}
    for flag in ("attention_bias", "mlp_bias"):
        fields = {**config.fields, flag: True}
        if (gained := parse_config(fields).biased - config.biased) & needed:
            config = replace(config, biased=config.biased | gained, fields=fields)
    if homeless := sorted(needed - config.biased):
        raise AdapterError(
            f"The adapter's LoRA bias cannot be merged, because {config.model_type} has no bias in "
            f"{listing(homeless)}. Use it unmerged, with adapter=."
        )
    for path, linear in linears.items():
        if linear.bias is None and names[path] in config.biased:
            linears[path] = replace(linear, bias=torch.zeros(linear.weight.shape[0], device=weights.device))
    return Weights(config, linears, weights.parameters)
