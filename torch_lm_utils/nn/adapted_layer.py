"""A layer with adapters attached.

Its class is swapped for a subclass whose `weight` and `bias` are properties, as `torch.nn.utils.parametrize`
does. `torch.compile` notices a new class, where it would miss a new hook. The parameters stay where they are,
and nothing is computed ahead, so nothing can go stale.
"""

import threading
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from torch_lm_utils.decoder.linear import adapt, updated_bias, widened, with_update
from torch_lm_utils.lora.fusion import EXPERT_WEIGHTS
from torch_lm_utils.lora.matching import Term, evaluate
from torch_lm_utils.lora.update import UNADDABLE, Update, refuse_parts, total
from torch_lm_utils.nn.adapted_tensor import Adapted, holds_codes, stored
from torch_lm_utils.nn.layers import is_router, is_transposed

_ADAPTED_NAMES = ("weight", "bias", *EXPERT_WEIGHTS)


@dataclass(eq=False)
class Entry:
    """What one attachment does to one layer."""

    terms: dict[str, list[Term]] = field(default_factory=dict)
    """By the name of the parameter."""
    hides_earlier: bool = False
    fingerprint: str | None = None
    """Set on equal adapters that an `attach(module, None)` kept apart. Only the latest of them applies."""


class AdaptedLayer(nn.Module):
    """Comes before a layer's own class among the bases of its swapped one."""

    _entries: list[Entry]
    _hooks: list[RemovableHandle]
    _callers: list[int]
    """If hooks add LoRA to the layer's output: the threads that are inside a call of it."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank_layer, (_base_class(self),), self.__getstate__()  # type: ignore[no-untyped-call]


def add_entry(layer: nn.Module, entry: Entry) -> None:
    if not isinstance(layer, AdaptedLayer):
        hooks = []
        if _needs_hooks(layer):
            before = layer.register_forward_pre_hook(_enter, prepend=True)
            after = layer.register_forward_hook(_leave, prepend=True, with_kwargs=True, always_call=True)
            hooks = [before, after]
        vars(layer).update(_entries=[], _hooks=hooks, _callers=[], _parameters=_Parameters(layer._parameters))
        layer.__class__ = _adapted_class(cast(Any, type(layer)))
    cast(AdaptedLayer, layer)._entries.append(entry)


def remove_entry(layer: Any, entry: Entry) -> None:
    """The last one leaves the layer as it was before the first."""
    layer._entries.remove(entry)
    if not layer._entries:
        layer.__class__ = _base_class(layer)
        for hook in layer._hooks:
            hook.remove()
        del layer._entries, layer._hooks, layer._callers
        layer._parameters = dict(layer._parameters)


def active_terms(layer: nn.Module, name: str, most: int | None = None) -> list[Term]:
    """What the adapters on the layer, or the `most` latest, add to its parameter of this name."""
    latest: dict[str | int, list[Term]] = {}
    for entry in reversed(layer._entries) if isinstance(layer, AdaptedLayer) else ():
        if entry.hides_earlier or len(latest) == most:
            break
        if name in entry.terms:
            latest.setdefault(entry.fingerprint or len(latest), entry.terms[name])
    return [term for terms in list(latest.values())[::-1] for term in terms]


def limit_nested_tensors(module: nn.Module) -> None:
    """Packed and adapted weights take none, and a `TransformerEncoder` only checks its first layer's."""
    for encoder in module.modules():
        if isinstance(encoder, nn.TransformerEncoder):
            is_adapted = any(isinstance(layer, AdaptedLayer) for layer in encoder.modules())
            is_packed = torch.overrides.has_torch_function(tuple(encoder.parameters()))
            original = vars(encoder).setdefault("_used_nested_tensor", encoder.use_nested_tensor)
            encoder.use_nested_tensor = original and not (is_adapted or is_packed)


class _Parameters(dict[str, nn.Parameter | None]):
    """Code that moves or ties a parameter reads it and assigns it. That must not store the adapter too."""

    def __setitem__(self, name: str, value: nn.Parameter | None) -> None:
        parameter = stored(value)
        if parameter is not value and not isinstance(parameter, nn.Parameter):
            parameter = nn.Parameter(parameter, parameter.requires_grad)
        super().__setitem__(name, parameter)


def _needs_hooks(layer: nn.Module) -> bool:
    """A `Linear`'s own forward may use codes or a packed copy, or scale its result. PEFT adds to that.

    It takes hooks, because accelerate gives an offloaded layer a `forward` that passes by its class's.
    """
    if not isinstance(layer, nn.Linear) or is_router(layer):
        return False
    return type(layer).forward is not nn.Linear.forward or holds_codes(layer.weight)


@cache
def _adapted_class(base: Any) -> type[nn.Module]:
    members: dict[str, object] = {name: _adapted_property(base, name) for name in _ADAPTED_NAMES}
    # The stock forwards would work too. These are quicker, and stay low-rank under `torch.compile`.
    if base.forward is nn.Linear.forward:
        members["forward"] = _linear_forward
    elif base.forward is nn.Embedding.forward:
        members["forward"] = _embedding_forward
    elif base.__name__ == "Conv1D":
        members["forward"] = _conv1d_forward
    return type(base.__name__, (AdaptedLayer, base), members)


def _base_class(layer: AdaptedLayer) -> type[nn.Module]:
    return type(layer).__bases__[1]


def _blank_layer(base: Any) -> nn.Module:
    return object.__new__(_adapted_class(base))


def _adapted_property(base: type[nn.Module], name: str) -> property:
    def get(layer: AdaptedLayer) -> Any:
        parameter = _unadapted(layer, name)
        is_coded = parameter is not None and holds_codes(parameter)
        if not active_terms(layer, name, most=1) or (is_coded and (layer._callers or name == "bias")):
            return parameter
        if name == "bias":
            return _bias(layer, parameter)
        adapted = Adapted(parameter, _update(layer, name, parameter.device), is_transposed(layer))
        return adapted.tensor() if adapted.is_changed else parameter

    def assign(layer: AdaptedLayer, value: object) -> None:
        vars(layer)[name] = stored(value)

    inherited = getattr(base, name, None)
    if isinstance(inherited, property):
        return inherited.getter(get)
    return property(get, assign, lambda layer: vars(layer).pop(name))


def _unadapted(layer: AdaptedLayer, name: str) -> Any:
    """The attribute as the layer's own class gives it."""
    if name in layer._parameters:
        return layer._parameters[name]
    if name in layer.__dict__:  # Pruning and `DataParallel` make a parameter a plain attribute.
        return layer.__dict__[name]
    if hasattr(_base_class(layer), name):  # A parametrized layer has a property.
        return getattr(super(AdaptedLayer, layer), name)
    return layer.__getattr__(name)


def _update(layer: AdaptedLayer, name: str, device: torch.device) -> Update:
    """The sum of the updates to a parameter, but no LoRA inside a call whose output `_leave` will adapt."""
    updates = evaluate(active_terms(layer, name))
    if not updates:
        return Update()
    if len(updates) > 1:  # `attach` cannot check those that an `attach(module, None)` has kept apart.
        for update in updates:
            refuse_parts({type(layer).__name__: update}, "be added to another", *UNADDABLE)
    update = total(updates).to(device)
    if layer._callers and _thread() in layer._callers:
        return replace(update, a=None, b=None, b_bias=None, magnitude=None)
    return update


def _weight(layer: AdaptedLayer) -> Adapted:
    parameter = _unadapted(layer, "weight")
    return Adapted(parameter, _update(layer, "weight", parameter.device), is_transposed(layer))


def _bias(layer: AdaptedLayer, parameter: Tensor | None) -> Tensor | None:
    like = _unadapted(layer, "weight") if parameter is None else parameter
    bias = updated_bias(parameter, _update(layer, "bias", like.device))
    if bias is None or bias is parameter:
        return bias
    return bias.to(like.dtype) if parameter is None else Adapted(parameter, Update(weight=bias)).tensor()


def _linear_forward(layer: Any, input: Tensor) -> Tensor:
    return _weight(layer).times(input, layer.bias)


def _conv1d_forward(layer: Any, x: Tensor) -> Tensor:
    return _weight(layer).transpose().times(x, layer.bias)


def _embedding_forward(layer: Any, input: Tensor) -> Tensor:
    options = layer.padding_idx, layer.max_norm, layer.norm_type, layer.scale_grad_by_freq, layer.sparse
    return _weight(layer).rows(input, *options)


def _thread() -> int:
    return 0 if torch.compiler.is_compiling() else threading.get_ident()


def _enter(layer: Any, args: object) -> None:
    layer._callers.append(_thread())


def _leave(
    layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], y: Tensor | None
) -> Tensor | None:
    """Add LoRA to the output of a call that saw the weight without it. `y` is None if the call raised."""
    bias = layer.bias
    layer._callers.remove(_thread())
    if y is None or not active_terms(layer, "weight", most=1):
        return y
    x = args[0] if args else next(iter(kwargs.values()))
    update = replace(_update(layer, "weight", y.device), bias=None, token_rows=None)
    weight = _unadapted(layer, "weight") if update.replacement is None else update.replacement
    wide = widened(y)
    if update.magnitude is not None and bias is not None:  # DoRA scales all but the bias.
        return adapt(with_update(weight, bias, update, transposed=False), x.to(wide), wide - bias).to(y.dtype)
    return adapt(with_update(weight, None, update, transposed=False), x.to(wide), wide).to(y.dtype)
