"""Weights as the flat, named constants of a program, and back."""

from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from torch_lm_utils.models.weights import Linear, Weights, layer_prefix

_PARTS = ("weight", "bias", "a", "b", "gain", "token_ids", "token_rows")


def layer_paths(weights: Weights, layers: range) -> list[str]:
    """The paths of the linear modules and other parameters in these layers."""
    prefixes = tuple(map(layer_prefix, layers))
    return [path for path in (*weights.linears, *weights.parameters) if path.startswith(prefixes)]


def flatten(weights: Weights, paths: Iterable[str]) -> dict[str, Tensor]:
    """The float tensors of these modules, with names like `model_layers_3_mlp_up_proj_weight`."""
    named: dict[str, Tensor] = {}
    for path in paths:
        if path in weights.parameters:
            named[constant_name(path)] = weights.parameters[path]
            continue
        linear = weights.linears[path]
        scaled = None if linear.a is None else linear.a.float() * linear.scale
        parts = (linear.weight, linear.bias, scaled, linear.b, linear.gain, *(linear.token_rows or ()))
        named |= {
            constant_name(path, name): part
            for name, part in zip(_PARTS, parts, strict=False)
            if isinstance(part, Tensor)
        }
    return named


def unflatten(like: Weights, paths: Iterable[str], named: Mapping[str, Tensor]) -> Weights:
    """The inverse of `flatten`. Quantised matrices, which it leaves out, are taken from `like`."""
    linears, parameters = {}, {}
    for path in paths:
        if path in like.parameters:
            parameters[path] = named[constant_name(path)]
            continue
        weight = named.get(constant_name(path, "weight"), like.linears[path].weight)
        bias, a, b, gain, ids, rows = (named.get(constant_name(path, name)) for name in _PARTS[1:])
        token_rows = None if ids is None or rows is None else (ids, rows)
        linears[path] = Linear(weight, bias, a, b, 1.0, gain, token_rows)
    return Weights(like.config, linears, parameters)


def adapter_constants(weights: Weights, paths: Sequence[str]) -> dict[str, Tensor]:
    """The constants of these modules that the bound adapter adds or replaces."""
    base = flatten(weights.unadapted or weights, paths)
    return {name: tensor for name, tensor in flatten(weights, paths).items() if tensor is not base.get(name)}


def is_layer_constant(name: str) -> bool:
    """Whether `flatten` could have given this name. A program from elsewhere has its own."""
    return name.startswith("model_layers_")


def constant_name(*parts: str) -> str:
    return ".".join(parts).replace(".", "_")
