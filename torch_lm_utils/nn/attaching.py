"""Putting an adapter on any `nn.Module` for a while."""

import warnings
from collections import defaultdict
from functools import cached_property
from typing import Literal, Self

from torch import nn

from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.adapter import Adapter
from torch_lm_utils.lora.matching import evaluate, match_terms
from torch_lm_utils.lora.update import Update, check_addable, refuse_parts
from torch_lm_utils.nn import layers
from torch_lm_utils.nn.adapted_layer import (
    AdaptedLayer,
    Entry,
    active_terms,
    add_entry,
    limit_nested_tensors,
    remove_entry,
)
from torch_lm_utils.nn.adapted_tensor import holds_codes
from torch_lm_utils.read_only import ReadOnly

_ATTACHMENTS = "_attached_adapters"
"""The module keeps its attachments in this attribute, so that they are copied and freed with it."""
_Undo = Adapter | Literal["remove"]
"""The equal adapter to go back to, if one was attached already."""


def attach(module: nn.Module, adapter: Adapter | None) -> "Attachment":
    """Apply an adapter to any PyTorch module, until you remove it.

    Each call of the module uses the current values of its weights and of the adapter's tensors, and gradients
    reach both. `parameters()` and `state_dict()` stay the base model's. A changed layer's `weight` attribute
    reads with the adapter added, and `weight.data` without. A transformers config's `vocab_size` follows.

    Different adapters on one module add up, as in `a + b`. An equal adapter takes the earlier one's place.

    Args:
        module: Any module, even a compiled, quantised or offloaded one. LoRA applies to its `Linear`,
            `Embedding` and GPT-2 `Conv1D` layers, and to transformers' experts and routers.
        adapter: From `load_adapter`. None turns off the adapters that are attached, until it is removed.

    Returns:
        A handle whose `remove()` restores the module. It is also a context manager, which can be used again.

    Raises:
        AdapterError: The adapter does not fit the module, or cannot be added to one that is attached. The
            module is left as it was.
        TypeError: `module` is no `nn.Module`. For a `Model`, use `model.session(adapter=...)`.
    """
    root = layers.checked_module(module, Adapter({}) if adapter is None else adapter)
    return Attachment(root, adapter)._apply()


class Attachment(ReadOnly):
    """An adapter on a module, until `remove` or the end of a `with` block."""

    module: nn.Module
    adapter: Adapter | None

    def __init__(self, module: nn.Module, adapter: Adapter | None) -> None:
        vars(self).update(module=module, adapter=adapter)
        self._entries: dict[nn.Module, Entry] | None = None
        """By layer. It is None while the adapter is off."""
        self._unentered: _Undo | None = None
        """How to undo the latest `attach`, until a `with` block takes that over."""
        self._blocks: list[tuple[Attachment, _Undo]] = []
        """For each open `with` block, the handle that holds its adapter, and how to undo it."""

    def remove(self) -> None:
        """Take the adapter off. Doing so again does nothing."""
        if self._entries is None:
            return
        for layer, entry in self._entries.items():
            remove_entry(layer, entry)
        self._entries = self._unentered = None
        attachments = vars(self.module)[_ATTACHMENTS]
        attachments.remove(self)
        if not attachments:
            del vars(self.module)[_ATTACHMENTS]
        layers.record_vocabulary_size(self.module)
        limit_nested_tensors(self.module)

    def __enter__(self) -> Self:
        holder: Attachment = self
        if self._entries is None:
            holder = self._apply()
        elif self._unentered is None:  # It may be hidden by an `attach(module, None)`.
            holder = Attachment(self.module, self.adapter)._apply()
        assert holder._unentered is not None
        self._blocks.append((holder, holder._unentered))
        holder._unentered = None
        return self

    def __exit__(self, *_: object) -> None:
        holder, undo = self._blocks.pop()
        if undo == "remove":
            holder.remove()
        else:
            holder._swap(undo)

    def __repr__(self) -> str:
        subject = "no adapter" if self.adapter is None else f"an adapter of {len(self.adapter):,} modules"
        state = "removed from" if self._entries is None else "on"
        return f"Attachment({subject}, {state} {type(self.module).__name__})"

    @cached_property
    def _fingerprint(self) -> str | None:
        """As it was when first compared, so that no adapter is hashed again for each one that is attached."""
        return None if self.adapter is None else self.adapter.fingerprint

    def _apply(self) -> "Attachment":
        """Put the adapter on, and give the handle that holds it: an earlier one, if its adapter is equal."""
        attachments: list[Attachment] = vars(self.module).get(_ATTACHMENTS, [])
        is_hidden, fingerprint = False, None
        for earlier in reversed(attachments):
            is_hidden |= earlier.adapter is None
            if earlier.adapter is None or self.adapter is None:
                continue
            is_same = earlier.adapter is self.adapter
            if is_same or self._fingerprint == earlier._fingerprint == earlier.adapter.fingerprint:
                if not is_hidden:
                    earlier._unentered = earlier.adapter
                    earlier._swap(self.adapter)
                    return earlier
                for entry in (earlier._entries or {}).values():
                    fingerprint = entry.fingerprint = self._fingerprint
        self._entries = _entries_for(self.module, self.adapter, is_added=True)
        for layer, entry in self._entries.items():
            entry.fingerprint = fingerprint
            add_entry(layer, entry)
        attachments.append(self)
        vars(self.module)[_ATTACHMENTS] = attachments
        layers.record_vocabulary_size(self.module)
        limit_nested_tensors(self.module)
        self._unentered = "remove"
        return self

    def _swap(self, adapter: Adapter) -> None:
        """Read the tensors of an equal adapter from now on, since that is the one its caller will edit."""
        if self._entries is not None and adapter is not self.adapter:
            for layer, entry in _entries_for(self.module, adapter, is_added=False).items():
                self._entries[layer].terms = entry.terms
            vars(self).update(adapter=adapter)


def _entries_for(module: nn.Module, adapter: Adapter | None, *, is_added: bool) -> dict[nn.Module, Entry]:
    """What the adapter does to each layer. `is_added`: it has to add up with what is attached there."""
    if adapter is None:
        if any("merged_adapters" in vars(layer) and not layer.disable_adapters for layer in module.modules()):
            raise AdapterError("None cannot turn off PEFT's own layers. Use the model's disable_adapter().")
        return {
            layer: Entry(hides_earlier=True) for layer in module.modules() if isinstance(layer, AdaptedLayer)
        }
    targets = layers.targets_of(module)
    entries: dict[nn.Module, Entry] = defaultdict(Entry)
    ties, devices = set(), set()
    for path, terms in match_terms(adapter, targets).items():
        layer, name, weight = layers.locate(module, path)
        updates = evaluate(terms)
        # Those that are attached add up, so one stands for all. Only base weights differ among them.
        most = 1 if all(update.base_weight is None for update in updates) else None
        earlier = active_terms(layer, name, most)
        if is_added and earlier:
            check_addable(path, [*evaluate(earlier), *updates])
        if holds_codes(weight):
            _check_codes(path, layer, updates)
        entries[layer].terms[name] = terms
        if any(update.bias is not None or update.b_bias is not None for update in updates):
            entries[layer].terms["bias"] = terms
        ties.add(targets[path].tie)
        devices.add(weight.device)
    # These change nothing, but `tie_weights` may assign an adapted weight to them.
    for path, target in targets.items():
        if target.tie is not None and target.tie in ties:
            entries.setdefault(module.get_submodule(path), Entry())
    device = devices.pop() if len(devices) == 1 else None
    if device and device.type != "meta" and adapter._tensors[0].device != device:
        warnings.warn(
            f"Every call will copy the adapter to {device}. Attach adapter.to('{device}') to save that time.",
            stacklevel=4,
        )
    return dict(entries)


def _check_codes(path: str, layer: nn.Module, updates: list[Update]) -> None:
    """Only the layer's `forward` knows what its codes stand for, so LoRA has to be added to its output."""
    if not isinstance(layer, nn.Linear) or layers.is_router(layer):
        raise AdapterError(f"{path} is quantised and is no Linear. Leave it out with filter(exclude=...).")
    need_values = "magnitude", "weight", "base_weight", "token_rows"
    for update in updates:
        refuse_parts({path: update}, "go on a quantised layer", *need_values)
