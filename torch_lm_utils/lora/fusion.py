"""Translating updates between a fused weight and the projections that it stacks.

Phi's `qkv_proj` and `gate_up_proj` stack the rows of several projections. transformers 5 also stacks all of a
layer's experts, as `experts.gate_up_proj` and `experts.down_proj`, which are `[experts, out, in]`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.base_facts import BaseFacts
from torch_lm_utils.lora.module_paths import current_name
from torch_lm_utils.lora.update import Update, add_update, refuse_parts

EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")
"""The parameters of an `experts` module, in the order that it has them."""

_PROJECTIONS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "down_proj": ("down_proj",),
}
_REPLACEMENTS = ("weight", "base_weight", "bias", "token_rows")
_FUSED = {projection: fused for fused, projections in _PROJECTIONS.items() for projection in projections}
_MEMBER = re.compile(
    r"(.*\bself_attn)\.([qkv]_proj)"
    r"|(.*\bmlp)\.(gate_proj|up_proj)"
    r"|(.*\bexperts)\.(?P<expert>0|[1-9][0-9]{0,3})\.(gate_proj|up_proj|down_proj)"
)


class Member(NamedTuple):
    """Where a projection lies in a fused weight."""

    fused: str
    """The fused weight's path."""
    expert: int | None
    position: int
    """Among the projections whose rows are stacked: 1 for `k_proj`."""


def is_stacked(path: str) -> bool:
    """Whether `path` is a weight of all the experts of a layer."""
    module, _, name = path.rpartition(".")
    return module.endswith(".experts") and name in EXPERT_WEIGHTS


def as_member(path: str) -> Member | None:
    """Where the module at `path` would lie in a model that fuses it, or None if no model does."""
    match = _MEMBER.fullmatch(current_name(path))
    if not match:
        return None
    parent, *_, projection = filter(None, match.groups())
    fused, expert = _FUSED[projection], match["expert"]
    return Member(f"{parent}.{fused}", int(expert) if expert else None, _PROJECTIONS[fused].index(projection))


def member_paths(fused: str, experts: int | None) -> list[list[str]]:
    """The projections in the weight `fused`, in row order: one list for each expert, or just one."""
    parent, _, name = fused.rpartition(".")
    parents = [parent] if experts is None else [f"{parent}.{expert}" for expert in range(experts)]
    return [[f"{module}.{projection}" for projection in _PROJECTIONS[name]] for module in parents]


def split(
    fused: str, update: Update, shapes: Mapping[str, tuple[int, ...]], *, once: bool = False
) -> dict[str, partial[Update]]:
    """What cuts out the update of each projection in `fused`, whose `shapes` are given by path.

    It cuts views. The projections of one expert share the same `a`, and take their own rows of all else.
    Pieces for one backward pass are cut at `once`, or each would have a gradient as large as all experts'.
    """
    pieces, experts = {}, _unstacked(update) if once and update.experts else None
    for expert, paths in enumerate(member_paths(fused, update.experts)):
        bounds = pairwise(accumulate((shapes[path][0] for path in paths), initial=0))
        for path, (start, stop) in zip(paths, bounds, strict=True):
            pieces[path] = partial(_piece, experts[expert] if experts else update, expert, slice(start, stop))
    return pieces


def fuse(updates: Mapping[str, Update], shape: tuple[int, ...]) -> Update:
    """The update of a fused weight of `shape` that equals `updates` to some of its projections.

    Their A are stacked and their B lie on a block diagonal, so the rank is the sum of the projections' ranks.
    """
    refuse_parts(updates, "go on a fused weight", *_REPLACEMENTS)
    members = dict(zip(updates, filter(None, map(as_member, updates)), strict=True))
    experts, outputs, inputs = (1, *shape)[-3:]
    first = next(iter(members))
    heights = _heights(members[first], len(updates[first].factors[1]), outputs)
    fits = min(heights) > 0 and sum(heights) == outputs
    for path, member in members.items():
        if member.expert is None:
            fits &= len(shape) == 2
        else:
            fits &= len(shape) == 3 and member.expert < experts
        fits &= updates[path].shape == (heights[member.position], inputs)
    if not fits:
        shapes = [f"{path} {list(update.shape)}" for path, update in updates.items()]
        raise AdapterError(f"A fused weight of shape {list(shape)} has no place for {listing(shapes)}.")

    ranks = [0] * len(heights)
    for path, member in members.items():
        ranks[member.position] = max(ranks[member.position], updates[path].rank)
    parts = {
        "a": torch.zeros(experts, sum(ranks), inputs),
        "b": torch.zeros(experts, outputs, sum(ranks)),
        "b_bias": torch.zeros(experts, outputs),
        "magnitude": torch.full((experts, outputs), torch.nan),
    }
    for path, member in members.items():
        update, expert = updates[path], member.expert or 0
        top, left = sum(heights[: member.position]), sum(ranks[: member.position])
        rows, columns = slice(top, top + heights[member.position]), slice(left, left + update.rank)
        a, b = update.factors
        parts["a"][expert, columns] = a
        parts["b"][expert, rows, columns] = update.scale * b
        if update.b_bias is not None:
            parts["b_bias"][expert, rows] = update.scale * update.b_bias
        if update.magnitude is not None:
            parts["magnitude"][expert, rows] = update.magnitude
    used = {part for update in updates.values() for part in update.tensors()}
    filled = {part: parts[part] if len(shape) == 3 else parts[part][0] for part in used}
    return Update(filled["a"], filled["b"], b_bias=filled.get("b_bias"), magnitude=filled.get("magnitude"))


def fused_for(base: BaseFacts, updates: Mapping[str, Update], left_out: Iterable[str]) -> dict[str, Update]:
    """`updates` on the weights that transformers has: experts are stacked, and so are a Phi's projections.

    Where `base` does not count the experts, they are taken to be those in `updates` and the paths `left_out`.
    """
    fused: dict[str, Update] = {}
    groups: dict[str, dict[str, Update]] = defaultdict(dict)
    for path, update in updates.items():
        member = as_member(path)
        if member and (member.expert is not None or base.get("fused")):
            groups[member.fused][path] = update
        else:
            fused[path] = update
    experts = {member.expert for member in map(as_member, [*updates, *left_out]) if member} - {None}
    for path, members in groups.items():
        refuse_parts(members, "go on a fused weight", *_REPLACEMENTS)
        purpose, name = f"Writing {path}", path.rpartition(".")[2]
        height, inputs = next(iter(members.values())).shape[-2:]
        shape: tuple[int, ...] = (height * len(_PROJECTIONS[name]), inputs)
        if name == "qkv_proj":
            heads = base.size("num_attention_heads", purpose) + 2 * base.size("num_key_value_heads", purpose)
            shape = (heads * base.size("head_dim", purpose), inputs)
        elif is_stacked(path):
            counted = base.get("num_experts") is None and experts == set(range(len(experts)))
            shape = (len(experts) if counted else base.size("num_experts", purpose), *shape)
        add_update(fused, path, fuse(members, shape))
    return fused


def _heights(member: Member, height: int, total: int) -> list[int]:
    """The row counts of all projections in a weight of `total` rows, from one `member`'s `height`."""
    name = member.fused.rpartition(".")[2]
    if name != "qkv_proj":
        return [height] * len(_PROJECTIONS[name])
    keys = height if member.position else (total - height) // 2
    return [total - 2 * keys, keys, keys]


def _unstacked(update: Update) -> list[Update]:
    tensors = update.tensors()
    experts = zip(*(tensor.unbind() for tensor in tensors.values()), strict=True)
    return [replace(update, **dict(zip(tensors, parts, strict=True))) for parts in experts]


def _piece(update: Update, expert: int, rows: slice) -> Update:
    if update.experts:
        update = update.mapped(lambda _, tensor: tensor[expert])
    return update.mapped(lambda part, tensor: tensor if part == "a" else tensor[rows])
