"""Keeping arithmetic in float32, whatever the caller's code is running under."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def no_autocast() -> Iterator[None]:
    """Autocast would round the products, and with them caches and bindings that outlive its block."""
    with ExitStack() as stack:
        # Only where it is on, or `torch.export` would record the switch in its graph.
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield
