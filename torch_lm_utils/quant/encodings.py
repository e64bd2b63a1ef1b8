"""How GGUF and mlx store quantised rows, told as where each bit of our layout lies in their bytes.

They cut a row into units (GGUF's "blocks") of 32 to 256 columns. All their values fit our layout as they
are, so repacking moves bits, and each encoding is a table of where from.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from torch_lm_utils.quant.layout import INT4, INT8, SCALE_DTYPES, Layout

Bits: TypeAlias = npt.NDArray[np.int64]
"""`[values, width]`: the position in a unit of each bit of each value, the lowest bit first.

`~position` stands for that bit inverted. A value narrower than its tensor's dtype gets zeros on top.
"""


class Unit(NamedTuple):
    """Where one row's share of each tensor is. Scales alternate with offsets, and so do their multipliers."""

    codes: Bits
    scales: Bits
    multipliers: Bits | None = None


@dataclass(frozen=True)
class Encoding:
    """A unit of `size` bytes, which holds `layout.scale_columns` weights."""

    layout: Layout
    size: int
    unit: Callable[[], Unit]
    exponent_bias: int | None = None
    """Set if a scale is stored as a whole number, which stands for `2 ** (number - exponent_bias)`."""


def _packed(start: int, count: int, width: int) -> Bits:
    """`count` values of `width` bits, one after the other from byte `start`."""
    return 8 * start + np.arange(count * width).reshape(count, width)


def _layered(start: int, count: int, width: int, stride: int) -> Bits:
    """The same, if `stride` values lie in the low bits of as many bytes, and the next ones above them."""
    return (
        _packed(start, count, width).reshape(-1, stride, 8 // width, width).swapaxes(1, 2).reshape(-1, width)
    )


def _joined(low: Bits, high: Bits) -> Bits:
    return np.hstack([low, high])


def _top_inverted(bits: Bits) -> Bits:
    """This negates a float, and adds 128 to an int8."""
    return _joined(bits[:, :-1], ~bits[:, -1:])


def _less_32(bits: Bits) -> Bits:
    """Six-bit values less 32, as int8."""
    return _top_inverted(bits)[:, [0, 1, 2, 3, 4, 5, 5, 5]]


def _scale_and_minimum(start: int) -> Bits:
    """Two float16s, of which the second is subtracted."""
    return np.vstack([_packed(start, 1, 16), _top_inverted(_packed(start + 2, 1, 16))])


def _k_multipliers() -> Bits:
    """Eight pairs of six bits in bytes 4 to 15. The last four pairs borrow the first four's spare bits."""
    first, last = _packed(4, 8, 8).reshape(2, 4, 8), _layered(12, 8, 4, 4).reshape(2, 4, 4)
    both = np.concatenate([first[..., :6], np.concatenate([last, first[..., 6:]], axis=2)], axis=1)
    return both.swapaxes(0, 1).reshape(16, 6)


def _k(name: str, bits: int, *, offsets: bool = False) -> Layout:
    return Layout(name, bits, 256, offsets=offsets, multipliers=True)


def _five_bits(start: int) -> Bits:
    return _joined(_layered(start + 4, 32, 4, 16), _packed(start, 32, 1))


_IQ4 = Layout("IQ4_NL", 4, table=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
# FP4's values, doubled to make them whole. The scales are halved in return.
_MXFP4 = Layout(
    "MXFP4", 4, scale_dtype="bfloat16", table=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
)
_ONE_SCALE, _TWO_SCALES = _packed(0, 1, 16), _packed(0, 2, 16)

_GGUF: list[tuple[Layout, int, Callable[[], Unit]]] = [
    (replace(INT8, name="Q8_0"), 34, lambda: Unit(_top_inverted(_packed(2, 32, 8)), _ONE_SCALE)),
    (replace(INT4, name="Q4_0"), 18, lambda: Unit(_layered(2, 32, 4, 16), _ONE_SCALE)),
    (Layout("Q4_1", 4, offsets=True), 20, lambda: Unit(_layered(4, 32, 4, 16), _TWO_SCALES)),
    (Layout("Q5_0", 5), 22, lambda: Unit(_five_bits(2), _ONE_SCALE)),
    (Layout("Q5_1", 5, offsets=True), 24, lambda: Unit(_five_bits(4), _TWO_SCALES)),
    (
        _k("Q2_K", 2, offsets=True),
        84,
        lambda: Unit(_layered(16, 256, 2, 32), _scale_and_minimum(80), _packed(0, 32, 4)),
    ),
    (
        _k("Q3_K", 3),
        110,
        lambda: Unit(
            _joined(_layered(32, 256, 2, 32), _layered(0, 256, 1, 32)),
            _packed(108, 1, 16),
            _less_32(_joined(_layered(96, 16, 4, 8), _layered(104, 16, 2, 4))),
        ),
    ),
    (
        _k("Q4_K", 4, offsets=True),
        144,
        lambda: Unit(_layered(16, 256, 4, 32), _scale_and_minimum(0), _k_multipliers()),
    ),
    (
        _k("Q5_K", 5, offsets=True),
        176,
        lambda: Unit(
            _joined(_layered(48, 256, 4, 32), _layered(16, 256, 1, 32)),
            _scale_and_minimum(0),
            _k_multipliers(),
        ),
    ),
    (
        _k("Q6_K", 6),
        210,
        lambda: Unit(
            _joined(_layered(0, 256, 4, 64), _layered(128, 256, 2, 32)),
            _packed(208, 1, 16),
            _packed(192, 16, 8),
        ),
    ),
    (_IQ4, 18, lambda: Unit(_layered(2, 32, 4, 16), _ONE_SCALE)),
    (
        replace(_k("IQ4_XS", 4), table=_IQ4.table),
        136,
        lambda: Unit(
            _layered(8, 256, 4, 16), _ONE_SCALE, _less_32(_joined(_packed(4, 8, 4), _packed(2, 8, 2)))
        ),
    ),
]
ENCODINGS = {layout.name: Encoding(layout, size, unit) for layout, size, unit in _GGUF}
"""The GGUF types that run packed, by name."""
ENCODINGS["MXFP4"] = Encoding(
    _MXFP4, 17, lambda: Unit(_layered(1, 32, 4, 16), _packed(0, 1, 8)), exponent_bias=128
)

MLX_MXFP4 = Encoding(_MXFP4, 17, lambda: Unit(_packed(0, 32, 4), _packed(16, 1, 8)), exponent_bias=128)
"""mlx's codes for a group, followed by its scale."""


@cache
def mlx_encoding(bits: int, columns: int, dtype: str) -> Encoding:
    """mlx's codes for a group of `columns`, followed by its scale and its bias."""
    size, width = columns * bits // 8, SCALE_DTYPES[dtype].itemsize
    return Encoding(
        Layout(f"mlx-{bits}bit", bits, columns, dtype, offsets=True),
        size + 2 * width,
        lambda: Unit(_packed(0, columns, bits), _packed(size, 2, 8 * width)),
    )
