"""Registers ops with torch's dispatcher. `torch.library.custom_op` would do it too, but imports dynamo."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("torch_lm_utils", "DEF")


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Defines an op for every device, and returns its overload.

    `fake` checks the arguments and allocates the result. Each `kernel` starts with the same checks, so
    eager, compiled and exported calls raise the same errors.
    """
    name = schema.partition("(")[0]
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_LIBRARY.ns}::{name}", fake, lib=_LIBRARY)
    if schema.endswith("-> ()"):
        # Torch resolves lazily conjugated or negated arguments only for an op that returns what it writes.
        for key in ("Conjugate", "Negative"):
            _LIBRARY.impl(name, torch.library.fallthrough_kernel, key)
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.torch_lm_utils, packet), overload or "default")


def require_tensors(*values: object) -> None:
    """Raises TypeError where the dispatcher would raise RuntimeError."""
    for value in values:
        if not isinstance(value, Tensor):
            raise TypeError(f"expected a tensor, but got {type(value).__name__}")


def call(op: Callable[..., Tensor], *arguments: object) -> Tensor:
    """Calls an op that has a gradient. Its autograd layer is Python, and is skipped when it has no work."""
    if torch.compiler.is_compiling() or (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)):
        return op(*arguments)
    with torch._C._AutoDispatchBelowAutograd():
        return op(*arguments)
