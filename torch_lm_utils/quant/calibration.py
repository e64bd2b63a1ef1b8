"""Quantising matrices so that their products, rather than their weights, change as little as possible.

That takes the second moments of their input over some text, and has two steps:

1. The matrices are rotated (see `rotation.py`), with scales that make the columns whose input is large finer.
2. Columns are rounded in order, and each one makes up for the errors of the earlier ones as far as its input
   goes together with theirs. This error feedback is GPTQ's, in the form that needs one Cholesky factor.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.quant.layout import BLOCK_ROWS, GROUP_COLUMNS, Layout
from torch_lm_utils.quant.quantized import Quantized
from torch_lm_utils.quant.quantizer import check_scales, pack_codes, search_scales
from torch_lm_utils.quant.rotation import hadamard, rotate_matrix
from torch_lm_utils.storage.system.memory import drop_mapped_pages

_SPAN_COLUMNS = 2048
"""Errors are fed back within this many columns, which keeps time and memory linear in the width."""
_STRIP_COLUMNS = 256
"""Moments are symmetric, so they are summed in strips that end at the diagonal."""
_LONGEST_ROW = 3
"""Input rows are cut to this many times the median norm. A text's first token would drown the rest."""
_TRUST = 0.7
"""Correlations between columns are multiplied by at most this. At 1, the result overfits the text."""
_DAMPING = 0.01
"""The share of their mean that is added to the moments' diagonal, as in GPTQ, so that Cholesky succeeds."""
_ROWS_AT_ONCE = 2**13
"""Small matrices, such as experts, are rounded together up to this many rows, and a head in such pieces."""


class Moments:
    """The sum of `outer(x, x)` over the rows `x` of one input, within each span of its columns."""

    def __init__(self, columns: int) -> None:
        groups, count = -(-columns // GROUP_COLUMNS), -(-columns // _SPAN_COLUMNS)
        cuts = [min(groups * i // count * GROUP_COLUMNS, columns) for i in range(count + 1)]
        self.spans = list(map(slice, cuts, cuts[1:]))
        widths = [span.stop - span.start for span in self.spans]
        self.sums = [torch.zeros(n, n, dtype=torch.float32, device="cpu") for n in widths]
        self.count = 0

    def add(self, x: Tensor) -> None:
        """Count the rows of `x` `[n, columns]`."""
        lengths = x.norm(dim=1, keepdim=True)
        x = x * (_LONGEST_ROW * lengths.median() / lengths).nan_to_num().clamp(max=1)
        for span, total in zip(self.spans, self.sums, strict=True):
            for first in range(0, len(total), _STRIP_COLUMNS):
                strip, stop = slice(first, first + _STRIP_COLUMNS), first + _STRIP_COLUMNS
                total[strip, :stop].addmm_(x[:, span][:, strip].T, x[:, span][:, :stop])
        self.count += len(x)

    def trusted(self) -> list[Tensor]:
        """Each span's moments, scaled so that the diagonal is about 1, and shrunk towards the identity.

        The fewer rows were seen, the more they are shrunk. An expert that saw none gets the identity itself.
        """
        mean = torch.cat([total.diagonal() for total in self.sums]).mean()
        results = []
        for total in self.sums:
            relative = ((total.tril() + total.tril(-1).T) / mean).nan_to_num_(0, 0, 0)
            squares = (self.count * relative.diagonal() + GROUP_COLUMNS) / (self.count + GROUP_COLUMNS)
            relative.mul_(_TRUST * self.count / (self.count + len(total))).diagonal().copy_(squares)
            results.append(relative)
        return results


def quantize_together(
    matrices: Mapping[str, Tensor], outs: Mapping[str, Quantized], moments: Moments
) -> dict[str, Quantized]:
    """Fill the `outs` of named float matrices that have one input. Gives them, with their input scales.

    Raises `UnsupportedError`, with the name, for a matrix whose scales do not fit in float16.
    """
    trusted, names = moments.trusted(), list(matrices)
    input_scales = _input_scales(matrices.values(), torch.cat([part.diagonal() for part in trusted]))
    step, batches = max(1, _ROWS_AT_ONCE // len(matrices[names[0]])), []
    for layout in dict.fromkeys(outs[name].layout for name in names):
        alike = [name for name in names if outs[name].layout == layout]
        batches += [alike[first : first + step] for first in range(0, len(alike), step)]
    for span, span_moments in zip(moments.spans, trusted, strict=True):
        feedback = _feedback(_rotate_moments(span_moments, input_scales[span]))
        groups = _groups_in(span)
        for batch in batches:
            rotated = [rotate_matrix(matrices[name][:, span], input_scales[span]) for name in batch]
            stacked = torch.cat([_padded(matrix) for matrix in rotated])
            blocks = [len(outs[name].codes) for name in batch]
            parts = (part.split(blocks) for part in _round(stacked, feedback, outs[batch[0]].layout))
            for name, codes, scales in zip(batch, *parts, strict=True):
                outs[name].codes[:, groups], outs[name].scales[:, groups] = codes, scales
    for name, matrix in matrices.items():
        check_scales(name, outs[name])
        drop_mapped_pages(matrix.data_ptr())
    return {name: replace(outs[name], input_scales=input_scales) for name in names}


def quantize_unrotated(name: str, matrix: Tensor, out: Quantized, moments: Moments) -> None:
    """Fill `out` with no rotation. This is for the head, whose rows a tied embedding looks up.

    A few columns of its input are far larger than the rest, so each scale is chosen to suit those.
    """
    blocks = _ROWS_AT_ONCE // BLOCK_ROWS
    for span, span_moments in zip(moments.spans, moments.trusted(), strict=True):
        padding, groups = -len(span_moments) % GROUP_COLUMNS, _groups_in(span)
        padded = F.pad(span_moments, (0, padding, 0, padding))
        feedback = _feedback(padded)
        pieces = matrix.split(_ROWS_AT_ONCE), out.codes.split(blocks), out.scales.split(blocks)
        for rows, codes, scales in zip(*pieces, strict=True):
            weights = _padded(rows[:, span].float())
            codes[:, groups], scales[:, groups] = _round(weights, feedback, out.layout, padded.diagonal())
            drop_mapped_pages(matrix.data_ptr())
    check_scales(name, out)


def _groups_in(span: slice) -> slice:
    return slice(span.start // GROUP_COLUMNS, -(-span.stop // GROUP_COLUMNS))


def _padded(matrix: Tensor) -> Tensor:
    """With zeros up to whole blocks and groups."""
    return F.pad(matrix, (0, -matrix.shape[1] % GROUP_COLUMNS, 0, -len(matrix) % BLOCK_ROWS))


def _input_scales(matrices: Iterable[Tensor], input_squares: Tensor) -> Tensor:
    """The scales that leave each column of the matrices as large as its input, given that one's mean square.

    A product's rounding error grows with the norm of the matrix times that of the input, which is then least.
    """
    squares = torch.stack([matrix.float().square().sum(0).nan_to_num(0, 0) for matrix in matrices]).sum(0)
    squares = (squares / squares.mean()).nan_to_num(0) + 1e-3  # A column of zeros needs a scale too.
    scales: Tensor = (squares / input_squares) ** 0.25
    return scales


def _rotate_moments(moments: Tensor, input_scales: Tensor) -> Tensor:
    """From the moments of an input to those of its rotation."""
    return hadamard(hadamard(moments * input_scales * input_scales[:, None]).T)


def _feedback(moments: Tensor) -> Tensor:
    """Row `j` says how much of each earlier column's error column `j` should take on. Damps `moments`."""
    moments.diagonal().add_(_DAMPING * moments.diagonal().mean())
    # The flips give the upper triangular factor U, with moments = U @ U.T.
    factor: Tensor = torch.linalg.cholesky(moments.flip(0, 1)).flip(0, 1)
    return (factor / factor.diagonal()).T.contiguous()


def _round(
    matrix: Tensor, feedback: Tensor, layout: Layout, importance: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The codes and scales of a matrix of whole blocks and groups, rounded with error feedback."""
    # Row j is column j's weights until that is rounded, and from then on what the rounding lost.
    errors, half = matrix.T.contiguous(), 2 ** (layout.bits - 1)
    codes, scales = torch.empty_like(errors), []
    for first in range(0, len(errors), GROUP_COLUMNS):
        group = slice(first, first + GROUP_COLUMNS)
        wanted = torch.addmm(errors[group], feedback[group, :first], errors[:first])
        scales.append(search_scales(wanted.T, layout, None if importance is None else importance[group]))
        scale = scales[-1].flatten().float()
        inverse = torch.where(scale == 0, 0, 1 / scale)
        for column, target in enumerate(wanted, first):
            target.addmv_(errors[first:column].T, feedback[column, first:column])
            code = torch.mul(target, inverse, out=codes[column]).clamp_(-half, half - 1).round_()
            errors[column].addcmul_(code, scale, value=-1)
    return pack_codes(codes.T, layout), torch.cat(scales, dim=1)
