"""What an adapter does to one module, and the arithmetic of adding and folding such updates."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.precision import no_autocast

MAX_RANK = 4096

PART_NAMES = {
    "magnitude": "DoRA",
    "b_bias": "LoRA bias",
    "weight": "replaced weight",
    "base_weight": "own base weight",
    "bias": "replaced bias",
    "token_rows": "token rows",
}
"""What users call each field of `Update` that goes beyond plain LoRA."""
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

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that are present, by field name."""
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return {name: value for name, value in values if isinstance(value, Tensor)}

    def mapped(self, function: Callable[[str, Tensor], Tensor]) -> "Update":
        """The same update with `function(field name, tensor)` in place of each tensor."""
        changes: dict[str, Any] = {name: function(name, tensor) for name, tensor in self.tensors().items()}
        return replace(self, **changes)

    def gain(self, matrix: Tensor) -> Tensor | None:
        """DoRA's float32 factor `[out]` on top of `matrix` `[out, in]`, or None without DoRA."""
        if self.magnitude is None:
            return None
        lengths: Tensor = self._added_to(matrix).norm(dim=-1)
        magnitude = self.magnitude.to(matrix.device)
        return torch.where(magnitude.isnan(), 1.0, magnitude / lengths)

    def fold(self, matrix: Tensor) -> Tensor:
        """A copy of `matrix` `[out, in]`, in float32 or wider, with LoRA and DoRA merged in."""
        gain, folded = self.gain(matrix), self._added_to(matrix)
        return folded if gain is None else folded.mul_(gain[..., None])

    def folded_bias(self, bias: Tensor | None) -> Tensor | None:
        """The module's `bias`, or its replacement, with `b_bias` merged in."""
        bias = bias if self.bias is None else self.bias
        if self.b_bias is None:
            return bias
        return self.scale * self.b_bias if bias is None else bias + self.scale * self.b_bias.to(bias.device)

    @no_autocast()
    def _added_to(self, matrix: Tensor) -> Tensor:
        a, b = self.factors
        wide = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
        add_product = torch.addmm if self.experts is None else torch.baddbmm
        return add_product(wide, b.to(wide), a.to(wide), alpha=self.scale)

    def __repr__(self) -> str:
        shapes = (f"{name}={list(tensor.shape)}" for name, tensor in self.tensors().items())
        return f"Update({', '.join(shapes)}, scale={self.scale:g})"


def refuse_parts(updates: Mapping[str, Update], purpose: str, *parts: str) -> None:
    """Raise "The adapter cannot `purpose`" if any module has one of these `Update` fields."""
    for part in parts:
        if paths := [path for path, update in updates.items() if getattr(update, part) is not None]:
            raise AdapterError(
                f"The adapter cannot {purpose}, because it has {PART_NAMES[part]} in {listing(paths)}. "
                "Leave those modules out with filter(exclude=...), or merge it into the model."
            )


@torch.inference_mode(False)  # Inference tensors have no version counter to show edits.
def add_update(updates: dict[str, Update], path: str, update: Update) -> None:
    """Put `update` at `path`, or the sum of both if `updates` has one there. A sum's rank is that of both."""
    if path not in updates:
        updates[path] = update
        return
    terms = updates[path], update
    for term in terms:
        refuse_parts({path: term}, "be added to another", *UNADDABLE)
    bases = [term.base_weight for term in terms if term.base_weight is not None]
    if len(bases) == 2 and not torch.equal(*bases):
        raise AdapterError(f"The adapters cannot be added: they were trained on different weights of {path}.")
    total = (
        _low_rank_sum(path, *terms)
        if all(term.rank for term in terms)
        else max(terms, key=lambda term: term.rank)
    )
    updates[path] = replace(total, base_weight=bases[0] if bases else None)


def _low_rank_sum(path: str, first: Update, second: Update) -> Update:
    if first.shape != second.shape or first.embedding != second.embedding:
        raise AdapterError(
            f"The adapters cannot be added: {path} is {list(first.shape)} in one and {list(second.shape)} in "
            "the other, so they are for different base models."
        )
    if first.rank + second.rank > MAX_RANK:
        raise AdapterError(f"The sum's rank in {path} would be past the limit of {MAX_RANK:,}.")
    (first_a, first_b), (second_a, second_b) = first.factors, second.factors
    biases = [term.scale * term.b_bias for term in (first, second) if term.b_bias is not None]
    return Update(
        a=torch.cat([first_a, second_a], dim=-2),
        b=torch.cat([first.scale * first_b, second.scale * second_b], dim=-1),
        embedding=first.embedding,
        b_bias=torch.stack(biases).sum(0) if biases else None,
    )
