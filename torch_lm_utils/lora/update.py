"""What an adapter does to one module, and the sum of such updates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.precision import no_autocast

MAX_RANK = 4096

PART_NAMES = {
    "b_bias": "LoRA bias",
    "magnitude": "DoRA",
    "weight": "replaced weight",
    "base_weight": "own base weight",
    "bias": "replaced bias",
    "token_rows": "token rows",
}
"""What users call each field of `Update` that goes beyond plain LoRA, in the order of fingerprints."""
UNADDABLE = ("magnitude", "weight", "bias", "token_rows")
"""The fields that have no meaning in a sum or a multiple of updates."""


@dataclass(frozen=True, eq=False, repr=False)
class Update:
    """What an adapter does to one module: `y = gain * (W x + scale * (b @ a @ x + b_bias)) + bias`.

    Plain LoRA has only `a`, `b` and `scale`, and `gain` is 1 except in DoRA. For an embedding, `x` is a
    one-hot token and W the transposed table. A module that is only replaced has None for `a` and `b`. An
    update to all the experts of a layer has a first dimension for the expert in each tensor.

    Attributes:
        a: float32 `[rank, in]`.
        b: float32 `[out, rank]`.
        scale: Multiplies `b @ a`. It is usually alpha / rank.
        embedding: Whether `a` and `b` were trained on an embedding, so that `in` counts tokens.
        b_bias: PEFT's `lora_bias`, float32 `[out]`.
        magnitude: DoRA's length for each row of `W + scale * b @ a`, float32 `[out]`. NaN leaves a row alone.
        weight: A trained replacement for this module's weight. It unties the module from any other.
        base_weight: The frozen weight that the rest was trained on. Modules tied to this one get it too.
        bias: A replacement for the module's bias.
        token_ids: The rows of an embedding or head that `token_rows` replace.
        token_rows: `[len(token_ids), hidden]`.
        kept: After `truncated` or `extract_adapter`, the share of the change's squared norm that is left.
    """

    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 1.0
    embedding: bool = False
    b_bias: Tensor | None = None
    magnitude: Tensor | None = None
    weight: Tensor | None = None
    base_weight: Tensor | None = None
    bias: Tensor | None = None
    token_ids: tuple[int, ...] = ()
    token_rows: Tensor | None = None
    kept: float | None = None

    @property
    def rank(self) -> int:
        """0 for a module that is only replaced."""
        return 0 if self.a is None else self.a.shape[-2]

    @property
    def experts(self) -> int | None:
        """How many experts' factors are stacked, or None for a single matrix."""
        return len(self.a) if self.a is not None and self.a.ndim == 3 else None

    @property
    def factors(self) -> tuple[Tensor, Tensor]:
        """`a` and `b` of an update that has a rank."""
        assert self.a is not None and self.b is not None
        return self.a, self.b

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `b @ a`: `[out, in]` or `[experts, out, in]`."""
        a, b = self.factors
        return *b.shape[:-1], a.shape[-1]

    def delta(self) -> Tensor:
        """`scale * b @ a`, the change to the weight, as float32 `[out, in]` or `[experts, out, in]`.

        An `Embedding` and GPT-2's `Conv1D` store their weights as `[in, out]`, so they change by `delta().T`.

        Raises:
            AdapterError: The change depends on the model's own weight, as with DoRA or a replaced weight.
        """
        parts = [PART_NAMES[part] for part in self.tensors() if part in ("magnitude", "weight", "token_rows")]
        if parts or not self.rank:
            raise AdapterError(
                f"This update has {listing(parts) or 'no factors'}, so scale * b @ a is not its change. "
                "Merge the adapter, and subtract the base model's weight."
            )
        a, b = self.factors
        with no_autocast():
            return self.scale * b @ a

    @property
    def norm(self) -> float:
        """The Frobenius norm of `scale * b @ a`, or NaN without factors."""
        if not self.rank:
            return torch.nan
        a, b = (factor.detach().cpu().double() for factor in self.factors)
        squared = ((b.mT @ b) * (a @ a.mT)).sum()  # trace(BᵀB AAᵀ) needs only rank-sized matrices.
        return abs(self.scale) * float(squared.clamp_min(0).sqrt())

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that are present, by field name."""
        tensors = {name: getattr(self, name) for name in ("a", "b", *PART_NAMES)}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def mapped(self, function: Callable[[str, Tensor], Tensor]) -> "Update":
        """The same update with `function(field name, tensor)` in place of each tensor."""
        changes: dict[str, Any] = {name: function(name, tensor) for name, tensor in self.tensors().items()}
        return replace(self, **changes)

    def to(self, device: torch.device | str) -> "Update":
        """The same update on `device`. Gradients flow back to this one."""
        if all(tensor.device == device for tensor in self.tensors().values()):
            return self
        return self.mapped(lambda _, tensor: tensor.to(device))

    @property
    def replacement(self) -> Tensor | None:
        """The weight to use in place of the module's own, if any."""
        return self.base_weight if self.weight is None else self.weight

    def __repr__(self) -> str:
        shapes = (f"{name}={list(tensor.shape)}" for name, tensor in self.tensors().items())
        kept = "" if self.kept is None else f", kept={self.kept:.4f}"
        return f"Update({', '.join(shapes)}, scale={self.scale:g}{kept})"


def refuse_parts(updates: Mapping[str, Update], purpose: str, *parts: str) -> None:
    """Raise "The adapter cannot `purpose`" if any module has one of these `Update` fields."""
    for part in parts:
        if paths := [path for path, update in updates.items() if getattr(update, part) is not None]:
            raise AdapterError(
                f"The adapter cannot {purpose}, because it has {PART_NAMES[part]} in {listing(paths)}. "
                "Leave those modules out with filter(exclude=...), or merge it into the model."
            )


def add_update(updates: dict[str, Update], path: str, update: Update) -> None:
    """Put `update` at `path`, or the sum of both if `updates` has one there."""
    if path in updates:
        check_addable(path, [updates[path], update])
        update = total([updates[path], update])
    updates[path] = update


def check_addable(path: str, terms: Sequence[Update]) -> None:
    """Raise unless these updates to one module have a sum."""
    for term in terms:
        refuse_parts({path: term}, "be added to another", *UNADDABLE)
    bases = [term.base_weight for term in terms if term.base_weight is not None]
    if not all(torch.equal(bases[0], base) for base in bases[1:]):
        raise AdapterError(f"The adapters cannot be added: they were trained on different weights of {path}.")
    shapes = {(term.shape, term.embedding) for term in terms if term.rank}
    if len(shapes) > 1:
        (first, _), (second, _), *_ = sorted(shapes)
        raise AdapterError(
            f"The adapters cannot be added: {path} is {list(first)} in one and {list(second)} in "
            "the other, so they are for different base models."
        )
    if sum(term.rank for term in terms) > MAX_RANK:
        raise AdapterError(f"The sum's rank in {path} would be past the limit of {MAX_RANK:,}.")


def total(terms: Sequence[Update]) -> Update:
    """The sum of updates that pass `check_addable`. Its rank is the sum of theirs."""
    if len(terms) == 1:
        return terms[0]
    base_weight = next((term.base_weight for term in terms if term.base_weight is not None), None)
    low_rank = [term for term in terms if term.rank]
    if len(low_rank) < 2:
        return replace((low_rank or terms)[0], base_weight=base_weight)
    biases = [term.scale * term.b_bias for term in low_rank if term.b_bias is not None]
    return Update(
        a=torch.cat([term.factors[0] for term in low_rank], dim=-2),
        b=torch.cat([term.scale * term.factors[1] for term in low_rank], dim=-1),
        embedding=low_rank[0].embedding,
        b_bias=torch.stack(biases).sum(0) if biases else None,
        base_weight=base_weight,
    )
