"""Users' functions that read or replace a layer's output during a step."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Self

import torch
from torch import Tensor

from torch_lm_utils.decoder.backends.base import Segment, Taps
from torch_lm_utils.runtime.log import Hook, TokenLog, exclusively


class HookHandle:
    """What `Session.hook` gives. As a context manager, it removes the hook at the end of the block."""

    def __init__(self, log: TokenLog, hook: Hook) -> None:
        self._log, self._hook = log, hook

    def remove(self) -> None:
        """Take the hook off its session, which goes on as if it had never had it. Forks keep theirs."""
        exclusively((self._log,), partial(self._log.remove_hook, self._hook))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"<{'hook' if self._hook in self._log.hooks else 'removed hook'} on layer {self._hook.layer}>"


def hook_taps(segments: Mapping[TokenLog, Segment], readers: Taps) -> Taps:
    """Taps that run each log's hooks on its own rows of a step, and then the `readers`."""
    layers = {hook.layer for log in segments for hook in log.hooks}
    return {**readers} | {layer: partial(_run_hooks, segments, layer, readers.get(layer)) for layer in layers}


def _run_hooks(
    segments: Mapping[TokenLog, Segment], layer: int, reader: Callable[[Tensor], None] | None, hidden: Tensor
) -> None:
    try:
        for log in segments:
            log.is_in_hook = True
        for log, rows in zip(segments, hidden.split([own.tokens for own in segments.values()]), strict=True):
            for hook in log.hooks:
                if hook.layer == layer:
                    _run_hook(hook, log, rows)
    finally:
        for log in segments:
            log.is_in_hook = False
    if reader:
        reader(hidden)


def _run_hook(hook: Hook, log: TokenLog, rows: Tensor) -> None:
    """Run a hook on `rows`, in place. It gets a copy, which it may keep: later layers overwrite `rows`."""
    start, given = log.state.position, rows.clone()
    result = hook.function(given, torch.arange(start, start + len(rows), device=rows.device))
    result = given if result is None else result
    if not isinstance(result, Tensor) or not result.is_floating_point():
        found = result.dtype if isinstance(result, Tensor) else type(result).__name__
        raise TypeError(f"The hook on layer {hook.layer} must return a float tensor or None, not {found}.")
    if result.shape != rows.shape:
        raise ValueError(
            f"The hook on layer {hook.layer} was given {list(rows.shape)}, but returned {list(result.shape)}."
        )
    replacement = result.detach().to(rows)
    if not replacement.equal(rows):
        log.hooked_from = min(log.hooked_from, start)
        rows.copy_(replacement)
