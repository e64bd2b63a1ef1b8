"""What an adapter does to one module, and the arithmetic of folding that into a matrix."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from torch_lm_utils.precision import no_autocast


@dataclass(frozen=True, eq=False, repr=False)
class Update:
    """The change to one module: `y = gain * (W x + scale * (b @ a @ x + b_bias)) + bias`.

    For an embedding, `x` is a one-hot token and W the transposed table. A module that is only replaced has
    no `a` and `b`. The tensors are shared between adapters, so never write to them.
    """

    a: Tensor | None = None
    """float32 `[rank, in]`."""
    b: Tensor | None = None
    """float32 `[out, rank]`."""
    scale: float = 1.0
    embedding: bool = False
    """`a` and `b` were trained on an embedding, so `in` counts tokens."""
    b_bias: Tensor | None = None
    """float32 `[out]`."""
    magnitude: Tensor | None = None
    """float32 `[out]`: DoRA's length for each row of `W + scale * b @ a`."""
    weight: Tensor | None = None
    """A trained replacement for this module's weight alone, which unties it from any other."""
    base_weight: Tensor | None = None
    """The frozen weight that the rest was trained on top of. Modules tied to this one get it too."""
    bias: Tensor | None = None
    """A replacement for the module's bias."""
    token_ids: tuple[int, ...] = ()
    token_rows: Tensor | None = None
    """`[len(token_ids), hidden]`: replacements for those rows of an embedding or head."""

    @property
    def rank(self) -> int:
        """0 for a module that is only replaced."""
        return 0 if self.a is None else self.a.shape[0]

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
        lengths: Tensor = self._added_to(matrix).norm(dim=1)
        return self.magnitude.to(matrix.device) / lengths

    def fold(self, matrix: Tensor) -> Tensor:
        """A new `[out, in]`, in float32 or wider, that does the work of `matrix`, `a`, `b` and DoRA."""
        gain, folded = self.gain(matrix), self._added_to(matrix)
        return folded if gain is None else folded.mul_(gain[:, None])

    def folded_bias(self, bias: Tensor | None) -> Tensor | None:
        """The one bias that does the work of the module's own `bias`, its replacement and `b_bias`."""
        bias = bias if self.bias is None else self.bias
        if self.b_bias is None:
            return bias
        return self.scale * self.b_bias if bias is None else bias + self.scale * self.b_bias.to(bias.device)

    @no_autocast()
    def _added_to(self, matrix: Tensor) -> Tensor:
        assert self.a is not None and self.b is not None
        wide = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
        return torch.addmm(wide, self.b.to(wide), self.a.to(wide), alpha=self.scale)

    def __repr__(self) -> str:
        shapes = (f"{name}={list(tensor.shape)}" for name, tensor in self.tensors().items())
        return f"Update({', '.join(shapes)}, scale={self.scale:g})"
