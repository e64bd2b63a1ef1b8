"""Checks on the counts and tensors that callers pass."""

import operator
from collections.abc import Collection, Iterable
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch import Tensor


def count_of(name: str, value: SupportsIndex, minimum: int = 0, maximum: int | None = None) -> int:
    """`value` as an int within the bounds. numpy's and torch's integers pass; floats do not."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}.") from None
    if count < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {count}.")
    if maximum is not None and count > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, not {count:,}.")
    return count


def real_rows(rows: int, left_pad: int, right_pad: int) -> range:
    """Which of `rows` rows are not padding."""
    left, right = count_of("left_pad", left_pad), count_of("right_pad", right_pad)
    if left + right > rows:
        raise ValueError(f"left_pad ({left}) and right_pad ({right}) add up to more than the {rows} rows.")
    return range(left, rows - right)


def hidden_rows(hidden: Tensor, size: int, device: torch.device) -> Tensor:
    """`[n, size]` or `[1, n, size]` as a new contiguous float32 `[n, size]` on `device`."""
    if not isinstance(hidden, Tensor) or not hidden.is_floating_point():
        kind = hidden.dtype if isinstance(hidden, Tensor) else type(hidden).__name__
        raise TypeError(f"Hidden states must be a floating-point tensor, not {kind}.")
    if hidden.ndim < 2 or hidden.shape[:-2] not in ((), (1,)) or hidden.shape[-1] != size:
        raise ValueError(
            f"Hidden states must be [tokens, {size}] or [1, tokens, {size}], not {list(hidden.shape)}."
        )
    rows = hidden.detach().reshape(hidden.shape[-2:])
    return rows.to(device, torch.float32, copy=True, memory_format=torch.contiguous_format)


def id_list(tokens: Any) -> list[int]:
    """A list, array or tensor of ids, `[n]` or `[1, n]`, as a new list."""
    if isinstance(tokens, str | bytes):
        raise TypeError("Expected token ids, not text. Use model.tokenizer.encode(text).")
    if isinstance(tokens, Tensor | np.ndarray):
        if tokens.shape[:-1] not in ((), (1,)):
            raise ValueError(f"Token ids must be 1-D or [1, n], not {list(tokens.shape)}.")
        if tokens.dtype is torch.bool:
            raise TypeError("Token ids must be integers, not a bool tensor.")
        tokens = tokens.tolist()
    if isinstance(tokens, list) and len(tokens) == 1 and isinstance(tokens[0], list):
        (tokens,) = tokens
    try:
        return list(map(operator.index, tokens))
    except TypeError as error:
        raise TypeError(
            f"Token ids must be a list or a 1-D tensor of integers, even for one token: {error}."
        ) from None


def token_ids(
    tokens: Iterable[SupportsIndex], vocab_size: int, placeholders: Collection[int] = ()
) -> list[int]:
    """`id_list`, in which all but `placeholders` must be in the vocabulary."""
    ids = id_list(tokens)
    for index, token in enumerate(ids):
        if not 0 <= token < vocab_size and token not in placeholders:
            raise ValueError(
                f"Token id {token} at index {index} is out of range: the vocabulary has {vocab_size:,}."
            )
    return ids
