"""Causal and sliding-window attention masks."""

import math

import torch
from torch import Tensor

from torch_lm_utils.arguments import count_of, real_rows
from torch_lm_utils.read_only import ReadOnly

_DTYPES = (torch.bool, torch.int16, torch.float16, torch.bfloat16, torch.float32)


def visible(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """Which keys each query may see: bool `[len(queries), len(keys)]`, given their positions.

    A `window` includes the query's own position.
    """
    causal = keys <= queries[:, None]
    return causal if window is None else causal & (keys > queries[:, None] - window)


class MaskBuilder(ReadOnly):
    """Builds causal attention masks for a fixed-shape program whose KV cache is right-aligned.

    A bool mask is true where a key is visible. A mask of any other dtype is added to the attention scores:
    it is 0 where a key is visible, and `masked_value` elsewhere.

    Args:
        cache_length: The number of entries in the cache. The newest is last.
        dtype: bool, int16, float16, bfloat16 or float32.
        window: The most tokens that a token can see, including itself. A `DecoderChunk` uses at most
            `cache_length + 1`, so that a token sees no further back in a batch than it would alone.
        masked_value: A negative number, by default the dtype's minimum. A float mask also takes `-inf`.

    Raises:
        ValueError: The dtype is not one of those, `masked_value` does not fit it, or a count is out of range.
    """

    cache_length: int
    dtype: torch.dtype
    window: int | None
    masked_value: float

    def __init__(
        self,
        cache_length: int,
        *,
        dtype: torch.dtype = torch.float32,
        window: int | None = None,
        masked_value: float | None = None,
    ) -> None:
        if dtype not in _DTYPES:
            raise ValueError(f"dtype must be one of {', '.join(map(str, _DTYPES))}, not {dtype!r}.")
        window = None if window is None else count_of("window", window, 1)
        vars(self).update(cache_length=count_of("cache_length", cache_length), dtype=dtype, window=window)
        vars(self).update(masked_value=_masked_value(dtype, masked_value))

    def build(
        self, token_batch: int, seen: int, *, left_pad: int = 0, right_pad: int = 0, out: Tensor | None = None
    ) -> Tensor:
        """Build the mask for one run.

        Args:
            token_batch: The number of rows in the run, including padding.
            seen: The number of tokens before this run, not counting padding. It may exceed `cache_length`.
            left_pad: How many of the first rows are padding.
            right_pad: How many of the last rows are padding.
            out: A tensor to fill, of the result's shape and dtype, on any device.

        Returns:
            `[token_batch, cache_length + token_batch]`: a row for each query, and a column for each cache
            entry and then each new token. Padding sees nothing, and nothing sees it.

        Raises:
            ValueError: A count is out of range, the padding exceeds `token_batch`, or `out` does not fit.
        """
        token_batch = count_of("token_batch", token_batch, 1)
        cached = min(count_of("seen", seen), self.cache_length)
        real = real_rows(token_batch, left_pad, right_pad)
        shape = (token_batch, self.cache_length + token_batch)
        if out is None:
            out = torch.empty(shape, dtype=self.dtype)
        elif not isinstance(out, Tensor):
            raise TypeError(f"out must be a tensor, not {type(out).__name__}.")
        elif out.shape != shape or out.dtype != self.dtype:
            raise ValueError(f"out must be {self.dtype} {list(shape)}, not {out.dtype} {list(out.shape)}.")

        # Only distances matter, so positions count from the first new token.
        positions = torch.arange(-cached, len(real), device=out.device)
        sees = visible(positions[cached:], positions, self.window)
        rows = out.fill_(self.masked_value)[real.start : real.stop]
        old, new = rows.split([self.cache_length, token_batch], dim=1)
        shown = self.dtype == torch.bool
        old[:, self.cache_length - cached :].masked_fill_(sees[:, :cached], shown)
        new[:, real.start : real.stop].masked_fill_(sees[:, cached:], shown)
        return out

    def __repr__(self) -> str:
        options = f"dtype={self.dtype}, window={self.window}, masked_value={self.masked_value}"
        return f"MaskBuilder({self.cache_length}, {options})"


def _masked_value(dtype: torch.dtype, value: float | None) -> float:
    if dtype == torch.bool:
        if value:
            raise ValueError(f"A bool mask is false where it masks, so masked_value cannot be {value}.")
        return False
    lowest = torch.finfo(dtype).min if dtype.is_floating_point else torch.iinfo(dtype).min
    if value is None:
        return lowest
    if dtype.is_floating_point and value == -math.inf:
        return value
    if not lowest <= value < 0 or not (dtype.is_floating_point or value == int(value)):
        raise ValueError(f"masked_value must be a negative {dtype} value, down to {lowest:g}, not {value}.")
    return value
