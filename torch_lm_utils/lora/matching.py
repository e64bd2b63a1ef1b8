"""Deciding where each of an adapter's updates goes in a model, and whether it fits there."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.adapter import Adapter
from torch_lm_utils.lora.fusion import as_member, fuse, member_paths, split
from torch_lm_utils.lora.module_paths import bare
from torch_lm_utils.lora.update import Update, check_addable, total

Kind = Literal["linear", "conv1d", "embedding", "parameter", "other"]
"""A `"parameter"` is a router's or stacked experts' weight in transformers: a linear map with no bias."""

Term = Update | partial[Update]
"""An update, or what makes one from the adapter's current tensors where they have to be fused or split."""

_ENCODERS = "vision|visual|audio|projector|connector"


class Target(NamedTuple):
    """A module of a model, as far as an adapter can tell."""

    kind: Kind
    shape: tuple[int, ...]
    """The weight as stored: `[in, out]` in a `"conv1d"` or an `"embedding"`, else `[(experts,) out, in]`."""
    bias: tuple[int, ...] | None = None
    tie: int | None = None
    """The same number in all modules that share their weight."""
    vocabulary: bool = False
    """The weight has a row for each token, and an adapter may bring more or fewer."""


def match(adapter: Adapter, targets: Mapping[str, Target]) -> dict[str, Update]:
    """The adapter's updates by the model's own paths: the sums of `match_terms`."""
    return {path: total(evaluate(terms)) for path, terms in match_terms(adapter, targets, once=True).items()}


def evaluate(terms: Iterable[Term]) -> list[Update]:
    return [term if isinstance(term, Update) else term() for term in terms]


def match_terms(
    adapter: Adapter, targets: Mapping[str, Target], *, once: bool = False
) -> dict[str, list[Term]]:
    """What the adapter adds to each of the model's modules, or one `AdapterError` with all that is wrong.

    An update to a fused weight is split where the model has the projections apart, and the reverse.
    A module that changes because it is tied to another gets its own entry, and modules that stay tied have
    the same `replacement` object. Terms that are evaluated only `once` can be split more cheaply.
    """
    if not isinstance(adapter, Adapter):
        raise TypeError(f"Expected an Adapter, not {type(adapter).__name__}. Call load_adapter first.")
    places = {**_fused_targets(targets), **targets}
    updates, fusions, problems = _located(adapter, places)
    updates = _follow_ties(updates, places)
    terms: dict[str, list[Term]] = defaultdict(list, {path: [update] for path, update in updates.items()})
    for path, fusion in fusions.items():
        terms[path].append(fusion)
    for path in terms:
        try:
            for update in evaluate(terms[path]):
                problems += [f"{path}: {why}" for why in _misfits(update, places[path])]
        except AdapterError as error:
            problems.append(f"{path}: {error}")
    rows = {path: _shape(updates.get(path), t)[0] for path, t in targets.items() if t.vocabulary}
    if len(set(rows.values())) > len({targets[path].shape[0] for path in rows}):
        problems.append(f"the vocabulary is resized in only some of its matrices, whose rows would be {rows}")
    if problems:
        lines = listing(problems, "\n  ", limit=12)
        raise AdapterError(
            f"The adapter does not fit this model. Is it for another base model?\n  {lines}\n"
            "To do without modules that the model lacks, filter the adapter with exclude=. For image and "
            f"audio encoders, that is exclude={_ENCODERS!r}."
        )
    shapes = {path: target.shape for path, target in targets.items()}
    for fused in [path for path in terms if path not in targets]:
        for path, piece in split(fused, total(evaluate(terms.pop(fused))), shapes, once=once).items():
            terms[path].append(piece)
    for path in terms:
        if len(terms[path]) > 1:
            check_addable(path, evaluate(terms[path]))
    return dict(terms)


def same_values(first: Tensor, second: Tensor) -> bool:
    """Whether both hold the same numbers, in whatever dtypes."""
    return first.shape == second.shape and torch.equal(first, second.to(first.device))


def _fused_targets(targets: Mapping[str, Target]) -> dict[str, Target]:
    """The fused weights that the model's separate projections would make up."""
    experts: dict[str, int | None] = {}
    for member in filter(None, map(as_member, targets)):
        known = experts.get(member.fused) or 0
        experts[member.fused] = None if member.expert is None else max(known, member.expert + 1)
    wholes = {}
    for fused, count in experts.items():
        groups = member_paths(fused, count)
        if all(path in targets and targets[path].kind == "linear" for group in groups for path in group):
            first, rows = targets[groups[0][0]], sum(targets[path].shape[0] for path in groups[0])
            shape = (rows, first.shape[1]) if count is None else (count, rows, first.shape[1])
            wholes[fused] = Target("linear", shape, first.bias and shape[:-1])
    return wholes


def _located(
    adapter: Adapter, places: Mapping[str, Target]
) -> tuple[dict[str, Update], dict[str, Term], list[str]]:
    """By the paths in `places`, the updates and those that have to be fused; and why the rest fit nowhere."""
    by_bare = defaultdict(list)
    for path in places:
        by_bare[bare(path)].append(path)

    def candidates(path: str) -> list[str]:
        return [path] if path in places else by_bare[bare(path)]

    updates: dict[str, Update] = {}
    members: dict[str, dict[str, Update]] = defaultdict(dict)
    problems = []
    for path, update in adapter.items():
        member = None if candidates(path) else as_member(path)
        paths = candidates(member.fused if member else path)
        if not paths:
            problems.append(f"{path}: the model has no such module")
        elif len(paths) > 1:
            problems.append(f"{path}: could mean any of {listing(paths)}")
        elif member:
            members[paths[0]][path] = update
        elif paths[0] in updates:
            problems.append(f"{path}: the adapter names {paths[0]} twice")
        else:
            updates[paths[0]] = update
    return updates, {path: partial(fuse, members[path], places[path].shape) for path in members}, problems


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
        weight, tie = update.replacement, targets[path].tie
        if weight is not None and tie is not None:
            first = first_weights.setdefault(tie, weight)
            if first is not weight and same_values(first, weight):
                replaced = None if update.weight is None else first
                spread[path] = replace(update, weight=replaced, base_weight=first)
    return spread


def _shape(update: Update | None, target: Target) -> tuple[int, ...]:
    """The shape that the module's weight has to have under the adapter."""
    if target.vocabulary and update and update.replacement is not None and update.replacement.ndim == 2:
        return update.replacement.shape[0], target.shape[1]
    return target.shape


def _misfits(update: Update, target: Target) -> Iterator[str]:
    shape = _shape(update, target)
    bias = shape[:1] if target.vocabulary and target.bias else target.bias
    if update.replacement is not None and update.replacement.shape != shape:
        yield _difference("the weight is", list(update.replacement.shape), list(target.shape))
    if update.bias is not None and update.bias.shape != bias:
        yield _difference("the bias is", list(update.bias.shape), list(bias) if bias else "absent")
    if update.bias is None and bias != target.bias:
        yield "the adapter resizes the weight but not the bias"

    if update.rank:
        wanted = shape[::-1] if target.kind in ("conv1d", "embedding") else shape
        if target.kind == "other":
            yield "is not a Linear, Embedding or Conv1D whose output LoRA can be added to"
        elif update.embedding != (target.kind == "embedding"):
            yield f"is an embedding only in the {'adapter' if update.embedding else 'model'}"
        elif update.shape != wanted:
            yield _difference("maps", f"{_features(update.shape)} features", _features(wanted))
        elif update.b_bias is not None and target.kind == "parameter":
            yield "has a LoRA bias, for which the model has no place"

    if update.token_rows is not None:
        if update.a is not None:
            yield "has both LoRA and trainable tokens, which PEFT gives no meaning"
        elif not target.vocabulary and target.kind != "embedding":
            yield "has trainable tokens, but is neither an embedding nor the head"
        elif update.token_rows.shape[1] != shape[1] or max(update.token_ids) >= shape[0]:
            sizes = f"{update.token_rows.shape[1]} wide, with ids up to {max(update.token_ids)}"
            yield f"the trainable tokens are {sizes}, and the model's matrix is {list(shape)}"


def _features(shape: tuple[int, ...]) -> str:
    *experts, outputs, inputs = shape
    return "".join(f"{count} experts of " for count in experts) + f"{inputs} -> {outputs}"


def _difference(subject: str, adapters: object, models: object) -> str:
    return f"{subject} {adapters} in the adapter and {models} in the model"
