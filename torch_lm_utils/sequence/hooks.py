"""Users' functions that read or replace a layer's output during a step."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Self

import torch
from torch import Tensor

from torch_lm_utils.decoder.backends.base import Taps
from torch_lm_utils.read_only import ReadOnly
from torch_lm_utils.sequence.log import Hook, TokenLog
from torch_lm_utils.sequence.sequence import Slice, TokenSequence

in_step: ContextVar[tuple[TokenSequence, ...]] = ContextVar("in_step", default=())
"""Inside a hook, the sequences whose step is half done."""


class HookHandle(ReadOnly):
    """What `Session.hook` gives. As a context manager, it removes the hook at the end of the block."""

    def __init__(self, log: TokenLog, hook: Hook, remove: Callable[[Hook], None]) -> None:
        self._log, self._hook, self._remove = log, hook, remove

    def remove(self) -> None:
        """Take the hook off its session, which goes on as if it had never had it. Forks keep theirs."""
        self._remove(self._hook)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"<{'hook' if self._hook in self._log.hooks else 'removed hook'} on layer {self._hook.layer}>"


def with_hooks(slices: Sequence[Slice], taps: Taps) -> Taps:
    """Taps that run each sequence's hooks on its own rows of a step, and then the given `taps`."""

    def tap(layer: int, hidden: Tensor) -> None:
        copy_context().run(_run_hooks, slices, layer, hidden)
        if layer in taps:
            taps[layer](hidden)

    layers = {hook.layer for part in slices for hook in part.sequence.log.hooks}
    return {**taps, **{layer: partial(tap, layer) for layer in layers}}


def _run_hooks(slices: Sequence[Slice], layer: int, hidden: Tensor) -> None:
    in_step.set((*in_step.get(), *(part.sequence for part in slices)))
    for part, rows in zip(slices, hidden.split([part.segment.tokens for part in slices]), strict=True):
        for hook in part.sequence.log.hooks:
            if hook.layer == layer:
                _run_hook(hook, part.sequence, rows)


def _run_hook(hook: Hook, sequence: TokenSequence, rows: Tensor) -> None:
    """Run a hook on `rows`, in place. It gets a copy, which it may keep: later layers overwrite `rows`."""
    start, given = sequence.cursor.position, rows.clone()
    result = hook.function(given, torch.arange(start, start + len(rows), device=rows.device))
    result = given if result is None else result
    if not isinstance(result, Tensor) or not result.is_floating_point():
        kind = result.dtype if isinstance(result, Tensor) else type(result).__name__
        raise TypeError(f"The hook on layer {hook.layer} must return a float tensor or None, not {kind}.")
    if result.shape != rows.shape:
        raise ValueError(
            f"The hook on layer {hook.layer} was given {list(rows.shape)}, but returned {list(result.shape)}."
        )
    replacement = result.detach().to(rows)
    if not replacement.equal(rows):
        sequence.cursor.mark_hooked()
        rows.copy_(replacement)
