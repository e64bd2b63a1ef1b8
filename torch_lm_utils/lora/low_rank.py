"""The nearest update of a given rank: to another update, or to the difference of two weights."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from torch_lm_utils.lora.update import Update
from torch_lm_utils.precision import no_autocast

_BLOCK_VALUES = 2**21
"""How many values of a difference exist at once. They stay in the processor's cache between two products."""
_SPARE_DIRECTIONS, _KRYLOV_STEPS = 8, 8


def truncated(update: Update, rank: int) -> Update:
    """`update` with only the `rank` largest singular values of `b @ a`, a product that is never formed."""
    if update.rank <= rank:
        return update
    a, b = (factor.detach().cpu().double() for factor in update.factors)
    (left, left_core), (right, right_core) = torch.linalg.qr(b), torch.linalg.qr(a.mT)
    u, values, vh = torch.linalg.svd(left_core @ right_core.mT, full_matrices=False)
    u, largest, vh = u[..., :rank], values[..., :rank], vh[..., :rank, :]
    a, b = _balanced(vh @ right.mT, left @ u * largest.unsqueeze(-2), largest)
    kept = _share(float(largest.square().sum()), float(values.square().sum()))
    kept *= 1 if update.kept is None else update.kept
    return replace(update, a=a.to(update.factors[0]), b=b.to(update.factors[1]), kept=kept)


@no_autocast()
def nearest_update(tuned: Tensor, base: Tensor, rank: int) -> Update:
    """The update of `rank` whose `b @ a` is nearest to `tuned - base`, both `[(experts,) out, in]`."""
    if tuned.shape[-2] < tuned.shape[-1]:  # The search is cheaper along the shorter side.
        update = nearest_update(tuned.mT, base.mT, rank)
        a, b = update.factors
        return replace(update, a=b.mT.contiguous(), b=a.mT.contiguous())
    pairs = zip(tuned, base, strict=True) if tuned.ndim == 3 else [(tuned, base)]
    results = [_nearest_factors(after, before, rank) for after, before in pairs]
    downs, ups, kept, whole = zip(*results, strict=True)
    a, b = (torch.stack(factors) if tuned.ndim == 3 else factors[0] for factors in (downs, ups))
    return Update(a, b, kept=_share(sum(kept), sum(whole)))


def _nearest_factors(tuned: Tensor, base: Tensor, rank: int) -> tuple[Tensor, Tensor, float, float]:
    """`a` and `b` for one tall matrix, with the squared norms of their product and of the difference."""
    basis = _leading_directions(tuned, base, rank)
    projection = basis.new_empty(len(tuned), basis.shape[1])
    # A Gram matrix squares the singular values, so float32 would lose the small ones.
    gram = basis.new_zeros(basis.shape[1], basis.shape[1], dtype=torch.float64)
    whole = 0.0
    for rows, block in _differences(tuned, base):
        projection[rows] = block @ basis
        exact = projection[rows].double()
        gram.addmm_(exact.T, exact)
        whole += float(block.square_().sum())
    squares, vectors = torch.linalg.eigh(gram)
    squares, vectors = squares.flip(0)[:rank].clamp_min(0), vectors.flip(1)[:, :rank].float()
    a, b = _balanced((basis @ vectors).T, projection @ vectors, squares.sqrt().float())
    return a, b, float(squares.sum()), whole


def _leading_directions(tuned: Tensor, base: Tensor, rank: int) -> Tensor:
    """Orthonormal columns that span the difference's first `rank` right singular vectors, and some more.

    This is block Krylov iteration (Musco and Musco, 2015). A full fine-tune has many singular values of
    nearly one size, and on those it needs far fewer passes than the power iteration of `torch.svd_lowrank`.
    """
    columns, width = tuned.shape[1], rank + _SPARE_DIRECTIONS
    if columns <= 2 * width * _KRYLOV_STEPS:
        return torch.eye(columns, dtype=torch.float32, device=tuned.device)
    generator = torch.Generator(tuned.device).manual_seed(0)
    latest = torch.randn(columns, width, generator=generator, dtype=torch.float32, device=tuned.device)
    basis = latest[:, :0]
    for _ in range(_KRYLOV_STEPS):
        image = torch.zeros_like(latest)
        for _, block in _differences(tuned, base):
            image.addmm_(block.T, block @ latest)
        basis = torch.linalg.qr(torch.cat([basis, image], dim=1)).Q
        latest = basis[:, -width:]
    return basis


def _differences(tuned: Tensor, base: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """`tuned - base` in float32, some rows at a time. Each block overwrites the last."""
    height = max(1, _BLOCK_VALUES // tuned.shape[1])
    after, before = (torch.empty_like(weight[:height], dtype=torch.float32) for weight in (tuned, base))
    for start in range(0, len(tuned), height):
        rows, count = slice(start, start + height), min(height, len(tuned) - start)
        after[:count], before[:count] = tuned[rows], base[rows]
        yield rows, after[:count].sub_(before[:count])


def _balanced(a: Tensor, b: Tensor, singular_values: Tensor) -> tuple[Tensor, Tensor]:
    """Orthonormal rows `a` and their `b` at the same size, so that both can train on, or be rounded."""
    roots = singular_values.sqrt().where(singular_values > 0, 1)
    return (a * roots.unsqueeze(-1)).contiguous(), (b / roots.unsqueeze(-2)).contiguous()


def _share(part: float, whole: float) -> float:
    return min(part / whole, 1.0) if whole else 1.0
