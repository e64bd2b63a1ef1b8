"""Registers ops with torch's dispatcher. `torch.library.custom_op` would do it too, but imports dynamo."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

_LIBRARY = torch.library.Library("torch_lm_utils", "DEF")
# The dispatch key that comes first inside `grad`, `jvp`, `vmap` and the other transforms of `torch.func`.
_TORCH_FUNC = "FuncTorchDynamicLayerFrontMode"


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Defines an op that has no derivative, for every device, and returns its overload.

    `fake` checks the arguments and allocates the result. Each `kernel` starts with the same checks, so
    eager, compiled and exported calls raise the same errors.
    """
    name = schema.partition("(")[0]

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise ValueError(
            f"{name} works on raw memory, so torch.func cannot transform it; use torch's own ops"
        )

    op = _define(schema, {"CompositeExplicitAutograd": kernel, _TORCH_FUNC: refuse})
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    if schema.endswith("-> ()"):
        # Torch resolves lazily conjugated or negated arguments only for an op that returns what it writes.
        for key in ("Conjugate", "Negative"):
            _LIBRARY.impl(name, torch.library.fallthrough_kernel, key)
    return op


def define_differentiable(
    schema: str, kernel: Callable[..., Tensor], in_torch: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """Defines an op whose first argument is a tensor or a list of them, and returns its overload.

    `in_torch` is the same function in torch's own ops. It runs wherever torch differentiates, batches or
    traces the call, so no rule for any of those is written here.
    """

    def choose(first: Tensor | list[Tensor], *rest: object) -> Tensor:
        tensors = first if isinstance(first, list) else [first]
        function = kernel if all(map(_is_plain, tensors)) else in_torch
        return function(first, *rest)

    op: Callable[..., Tensor] = _define(schema, {"CompositeImplicitAutograd": choose, _TORCH_FUNC: in_torch})
    return op


def define_with_backward(
    schema: str,
    kernel: Callable[..., Tensor],
    fake: Callable[..., Tensor],
    in_torch: Callable[..., Tensor],
    *,
    setup_context: Callable[..., None],
    backward: Callable[..., Any],
) -> Callable[..., Tensor]:
    """Defines an op with a backward pass of its own, and returns its overload.

    `in_torch` is the same function in torch's own ops, for `torch.func` to transform.
    """
    op: Callable[..., Tensor] = _define(schema, {"CompositeExplicitAutograd": kernel, _TORCH_FUNC: in_torch})
    torch.library.register_fake(op, fake, lib=_LIBRARY)  # type: ignore[arg-type]
    torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_LIBRARY)  # type: ignore[arg-type]
    return op


def _define(schema: str, kernels: dict[str, Callable[..., Any]]) -> Any:
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    packet, _, overload = schema.partition("(")[0].partition(".")
    op = getattr(getattr(torch.ops.torch_lm_utils, packet), overload or "default")
    for key, kernel in kernels.items():
        _LIBRARY.impl(op, kernel, key)
    return op


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and not needs_derivative(tensor)


def is_unobserved(tensor: Tensor, other: Tensor | None) -> bool:
    """Whether an op on these CPU tensors would go straight to its kernel: no autograd, autocast or tracer."""
    return (
        _is_plain(tensor)
        and (other is None or _is_plain(other))
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._is_tracing()
    )


def needs_derivative(tensor: Tensor) -> bool:
    """Whether autograd is tracking the tensor, in backward or in forward mode."""
    return (tensor.requires_grad and torch.is_grad_enabled()) or unpack_dual(tensor).tangent is not None


def require_tensors(*values: object) -> None:
    """Raises TypeError where the dispatcher would raise RuntimeError."""
    for value in values:
        if not isinstance(value, Tensor):
            raise TypeError(f"expected a tensor, but got {type(value).__name__}")
