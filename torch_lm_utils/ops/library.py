"""Registers ops with torch's dispatcher. `torch.library.custom_op` would do it too, but imports dynamo."""

from collections.abc import Callable
from typing import Any

import torch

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
