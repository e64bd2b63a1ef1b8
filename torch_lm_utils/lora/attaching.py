"""Putting an adapter on any `nn.Module`: temporarily with `attach`, or permanently with `merge`."""

import operator
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.adapter import Adapter
from torch_lm_utils.lora.matching import match
from torch_lm_utils.lora.torch_layers import Assignment, kind_of, new_parameters, targets_of
from torch_lm_utils.lora.update import Update

AnyModule = TypeVar("AnyModule", bound=nn.Module)

_STATE = "_attached_adapters"


@dataclass(frozen=True, eq=False, repr=False)
class Attachment:
    """An adapter on a module, until `remove` or the end of a `with` block."""

    module: nn.Module
    adapter: Adapter

    def remove(self) -> None:
        """Take the adapter off. Doing so again does nothing."""
        attached = _attached(self.module)
        if self in attached:
            _set_attached(self.module, [other for other in attached if other is not self])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def attach(module: nn.Module, adapter: Adapter) -> Attachment:
    """Apply an adapter to any PyTorch module with forward hooks, until you remove it.

    This cannot train the adapter. Gradients reach the module's inputs and its own weights, but the adapter's
    factors are constants, and are not among `module.parameters()`. Train with PEFT.

    Different adapters on one module add up, as in `a + b`. Attaching an equal adapter again changes nothing.
    If you edit the adapter's tensors in place, the next call of `module` uses the new values. Under
    `torch.compile` it does not, so call `attach` again there.

    The module's weights are never written to. Where a hook will not do, as for experts, routers and replaced
    weights, the module holds a changed copy until the adapter is removed. A transformers config's
    `vocab_size` and `tie_word_embeddings` follow the adapter.

    Args:
        module: Any module, such as a transformers model. LoRA applies to its `Linear`, `Embedding` and GPT-2
            `Conv1D` layers, and to transformers' experts and routers. A hook misses a weight that the parent
            reads without calling its layer: use `merge` there. `MultiheadAttention.out_proj` is refused.
        adapter: From `load_adapter`.

    Returns:
        A handle whose `remove()` restores the module exactly. It is also a context manager.

    Raises:
        AdapterError: The adapter does not fit the module, or cannot be added to one that is attached. The
            module is left as it was.
        TypeError: `module` is no `nn.Module`. For a `Model`, use `model.session(adapter=...)`.
    """
    _check_types(module, adapter)
    _follow_edits(module)
    attached = _attached(module)
    for attachment in attached:
        if attachment.adapter is adapter or attachment.adapter.fingerprint == adapter.fingerprint:
            return attachment
    attachment = Attachment(module, adapter)
    try:
        _set_attached(module, [*attached, attachment])
    except BaseException:
        _set_attached(module, attached)
        raise
    return attachment


def merge(module: AnyModule, adapter: Adapter) -> AnyModule:
    """Fold an adapter into the weights of any PyTorch module, permanently.

    The changed layers get new parameters, in their old dtypes. The old tensors are never written to. A
    transformers config's `vocab_size` and `tie_word_embeddings` follow the adapter.

    Args:
        module: Any module with the kinds of layer that `attach` takes.
        adapter: From `load_adapter`.

    Returns:
        `module` itself.

    Raises:
        AdapterError: The adapter does not fit the module, or one is attached. The module is left as it was.
        TypeError: `module` is no `nn.Module`. For a `Model`, use `model.merged(adapter)`.
    """
    _check_types(module, adapter)
    if _attached(module):
        raise AdapterError("The module has an adapter attached. Call its handle's remove() before merging.")
    updates = match(adapter, targets_of(module, hooked=False))
    _Edits().assign(new_parameters(module, updates, fold=updates))
    return module


@dataclass
class _Edits:
    """Changes to a module, with what it takes to undo them."""

    attachments: list[Attachment] = field(default_factory=list)
    revisions: list[Hashable] = field(default_factory=list)
    """What `_revisions` gave for the attachments when these changes were made."""
    originals: list[Assignment] = field(default_factory=list)
    hooks: list[RemovableHandle] = field(default_factory=list)

    def assign(self, assignments: list[Assignment]) -> None:
        try:
            for owner, name, value in assignments:
                original = getattr(owner, name)
                setattr(owner, name, value)
                self.originals.append((owner, name, original))
        except BaseException:
            self.undo()
            raise

    def undo(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()
        while self.originals:
            setattr(*self.originals.pop())


class _LowRankHook:
    """Adds the low-rank part to a layer's output, in float32 or wider as PEFT does."""

    def __init__(self, layer: Any, update: Update) -> None:
        weight = layer.weight.detach()
        self.scale, self.embedding = update.scale, update.embedding
        parts = (
            update.a,
            update.b,
            update.b_bias,
            update.gain(weight if kind_of(layer) == "linear" else weight.T),
        )
        self.parts = [None if part is None else part.to(weight.device) for part in parts]

    def __call__(self, layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], y: Tensor) -> Tensor:
        x = args[0] if args else next(iter(kwargs.values()))
        wide = torch.promote_types(y.dtype, torch.float32)
        a, b, b_bias, gain = (None if part is None else part.to(y.device, wide) for part in self.parts)
        assert a is not None and b is not None
        if self.embedding:
            low = functional.embedding(x, a.T) * getattr(layer, "embed_scale", 1.0)
        else:
            low = functional.linear(x.to(wide), a)
        result = y + self.scale * functional.linear(low, b, b_bias)
        if gain is not None:
            bias = getattr(layer, "bias", None)
            result = gain * result if bias is None else gain * (result - bias) + bias
        return result.to(y.dtype)


def _check_types(module: object, adapter: object) -> None:
    if not isinstance(module, nn.Module) or not isinstance(adapter, Adapter):
        raise TypeError(
            f"Expected an nn.Module and an Adapter, not {type(module).__name__} and "
            f"{type(adapter).__name__}. A Model takes its adapter in session(adapter=...) or merged(...)."
        )


def _attached(module: nn.Module) -> list[Attachment]:
    edits: _Edits = vars(module).get(_STATE, _Edits())
    return edits.attachments


def _revisions(attachments: list[Attachment]) -> list[Hashable]:
    """Changes when an adapter is edited. It has their ids, as a copy's version counters start anew."""
    return [(id(attachment.adapter), attachment.adapter._revision) for attachment in attachments]


def _follow_edits(module: nn.Module, *_: object) -> None:
    """Attach again if an adapter was edited in place, as sums, gains and folded weights are then stale."""
    if torch.compiler.is_compiling():
        return
    edits: _Edits = vars(module).get(_STATE, _Edits())
    if edits.revisions != _revisions(edits.attachments):
        _set_attached(module, edits.attachments)


@torch.inference_mode(False)
def _set_attached(module: nn.Module, attachments: list[Attachment]) -> None:
    """The record is kept on the module, so that it is copied and freed along with the hooks."""
    vars(module).pop(_STATE, _Edits()).undo()
    if not attachments:
        return
    adapter = reduce(operator.add, (attachment.adapter for attachment in attachments))
    targets = targets_of(module, hooked=True)
    updates = match(adapter, targets)
    # The output of a router or of experts is not linear in the weight, so no hook can add to it.
    folded = {path for path in updates if targets[path].kind == "parameter"}
    edits = vars(module)[_STATE] = _Edits(attachments, _revisions(attachments))
    edits.assign(new_parameters(module, updates, fold=folded))
    edits.hooks.append(module.register_forward_pre_hook(_follow_edits))
    for path, update in updates.items():
        if update.rank and path not in folded:
            layer = module.get_submodule(path)
            hook = _LowRankHook(layer, update)
            edits.hooks.append(layer.register_forward_hook(hook, prepend=True, with_kwargs=True))
