"""Deciding where each of an adapter's updates goes in a model, and whether it fits there."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.adapter import Adapter
from torch_lm_utils.lora.names import bare
from torch_lm_utils.lora.update import Update

Kind = Literal["linear", "conv1d", "embedding", "other"]


class Target(NamedTuple):
    """A module of a model, as far as an adapter can tell."""

    kind: Kind
    shape: tuple[int, ...]
    """The weight as stored: `[out, in]` in a `"linear"`, `[in, out]` in a `"conv1d"` or an `"embedding"`."""
    bias: tuple[int, ...] | None = None
    tie: int | None = None
    """The same number in all modules that share their weight."""
    vocabulary: bool = False
    """The weight has a row for each token, and an adapter may bring more or fewer."""


def match(adapter: Adapter, targets: Mapping[str, Target]) -> dict[str, Update]:
    """The adapter's updates by the model's own paths, or one `AdapterError` that lists all that is wrong.

    What reaches a module through a tie is spelled out, and `weight` has taken the place of `base_weight`.
    Modules that stay tied have the same `weight` object.
    """
    if not isinstance(adapter, Adapter):
        raise TypeError(f"Expected an Adapter, not {type(adapter).__name__}. Call load_adapter first.")
    by_bare = defaultdict(list)
    for path in targets:
        by_bare[bare(path)].append(path)

    updates: dict[str, Update] = {}
    problems = []
    for path, update in adapter.items():
        found = [path] if path in targets else by_bare[bare(path)]
        if not found:
            problems.append(f"{path}: the model has no such module")
        elif len(found) > 1:
            problems.append(f"{path}: could mean any of {listing(found)}")
        elif found[0] in updates:
            problems.append(f"{path}: the adapter names {found[0]} twice")
        else:
            updates[found[0]] = update

    updates = _follow_ties(updates, targets)
    problems += [f"{path}: {why}" for path in updates for why in _misfits(updates[path], targets[path])]
    rows = {path: _shape(updates.get(path), t)[0] for path, t in targets.items() if t.vocabulary}
    if len(set(rows.values())) > len({targets[path].shape[0] for path in rows}):
        problems.append(f"the vocabulary is resized in only some of its matrices, whose rows would be {rows}")
    if problems:
        lines = listing(problems, "\n  ", limit=12)
        raise AdapterError(
            f"The adapter does not fit this model. Is it for another base model?\n  {lines}\n"
            "To do without modules that the model lacks, such as a vision tower's, filter with exclude=."
        )
    return updates


def same_values(first: Tensor, second: Tensor) -> bool:
    """Whether both hold the same numbers, in whatever dtypes."""
    return first.shape == second.shape and torch.equal(first, second.to(first.device))


def _follow_ties(updates: dict[str, Update], targets: Mapping[str, Target]) -> dict[str, Update]:
    """As in PEFT: a base weight and an embedding's token rows reach tied modules, and the rest does not."""
    spread = dict(updates)
    for path, update in updates.items():
        if update.base_weight is None and update.token_rows is None:
            continue
        tie = targets[path].tie
        for other in [path] if tie is None else [name for name, t in targets.items() if t.tie == tie]:
            theirs = spread.get(other, Update())
            if theirs.weight is None and theirs.base_weight is None:
                theirs = replace(theirs, base_weight=update.base_weight)
            if theirs.weight is None and theirs.token_rows is None and targets[path].kind == "embedding":
                theirs = replace(theirs, token_ids=update.token_ids, token_rows=update.token_rows)
            if theirs.tensors():
                spread[other] = theirs

    first_weights: dict[int, Tensor] = {}
    for path, update in spread.items():
        weight = update.base_weight if update.weight is None else update.weight
        if weight is not None:
            tie = targets[path].tie
            first = weight if tie is None else first_weights.setdefault(tie, weight)
            weight = first if first is weight or same_values(first, weight) else weight
            spread[path] = replace(update, weight=weight, base_weight=None)
    return spread


def _shape(update: Update | None, target: Target) -> tuple[int, ...]:
    """The shape that the module's weight has to have under the adapter."""
    if target.vocabulary and update and update.weight is not None and update.weight.ndim == 2:
        return update.weight.shape[0], target.shape[1]
    return target.shape


def _misfits(update: Update, target: Target) -> Iterator[str]:
    shape = _shape(update, target)
    bias = shape[:1] if target.vocabulary and target.bias else target.bias
    if update.weight is not None and update.weight.shape != shape:
        yield _difference("the weight is", list(update.weight.shape), list(target.shape))
    if update.bias is not None and update.bias.shape != bias:
        yield _difference("the bias is", list(update.bias.shape), list(bias) if bias else "absent")
    if update.bias is None and bias != target.bias:
        yield "the adapter resizes the weight but not the bias"

    if update.a is not None and update.b is not None:
        wanted = shape if target.kind == "linear" else shape[::-1]
        if target.kind == "other":
            yield "is not a Linear, Embedding or Conv1D whose output LoRA can be added to"
        elif update.embedding != (target.kind == "embedding"):
            yield f"is an embedding only in the {'adapter' if update.embedding else 'model'}"
        elif (update.b.shape[0], update.a.shape[1]) != wanted:
            found = f"{update.a.shape[1]} -> {update.b.shape[0]} features"
            yield _difference("maps", found, f"{wanted[1]} -> {wanted[0]}")

    if update.token_rows is not None:
        if update.a is not None:
            yield "has both LoRA and trainable tokens, which PEFT gives no meaning"
        elif not target.vocabulary and target.kind != "embedding":
            yield "has trainable tokens, but is neither an embedding nor the head"
        elif update.token_rows.shape[1] != shape[1] or max(update.token_ids) >= shape[0]:
            found = f"{update.token_rows.shape[1]} wide, with ids up to {max(update.token_ids)}"
            yield f"the trainable tokens are {found}, and the model's matrix is {list(shape)}"


def _difference(subject: str, adapters: object, models: object) -> str:
    return f"{subject} {adapters} in the adapter and {models} in the model"
