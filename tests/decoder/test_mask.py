import itertools
import math

import numpy as np
import pytest
import torch
from transformers.masking_utils import sliding_window_causal_mask_function

import torch_lm_utils as tlu
from torch_lm_utils.decoder.mask import visible

MINIMA = {
    torch.int16: -32768,
    torch.float16: -65504,
    torch.bfloat16: -(2 - 2**-7) * 2.0**127,
    torch.float32: -(2 - 2**-23) * 2.0**127,
}


def expected_mask(cache_length, token_batch, seen, left_pad=0, right_pad=0, window=None):
    """Lays tokens out in slots, with None for an empty one, and asks of each pair whether it attends."""
    cache = ([None] * cache_length + list(range(seen)))[seen:]
    real = token_batch - left_pad - right_pad
    new = [None] * left_pad + list(range(seen, seen + real)) + [None] * right_pad
    reach = window or math.inf
    return torch.tensor([[None not in (q, k) and 0 <= q - k < reach for k in cache + new] for q in new])


def test_a_mask_as_a_picture():
    mask = tlu.MaskBuilder(4, dtype=torch.bool, window=3).build(4, 3, right_pad=1)
    assert ["".join(".#"[cell] for cell in row) for row in mask.tolist()] == [
        "..###...",
        "...###..",
        "....###.",
        "........",
    ]


@pytest.mark.parametrize("window", [None, 1, 2, 5, 100])
def test_every_small_mask(window):
    for cache_length, token_batch, seen in itertools.product((0, 1, 4), (1, 3, 6), (0, 1, 4, 9)):
        builder = tlu.MaskBuilder(cache_length, dtype=torch.bool, window=window)
        for left in range(token_batch + 1):
            for right in range(token_batch + 1 - left):
                mask = builder.build(token_batch, seen, left_pad=left, right_pad=right)
                assert torch.equal(mask, expected_mask(cache_length, token_batch, seen, left, right, window))


@pytest.mark.parametrize("window", [1, 3, 8])
def test_a_window_means_what_it_does_in_transformers(window):
    queries, keys = torch.arange(7, 12), torch.randperm(14, generator=torch.Generator().manual_seed(0))
    expected = sliding_window_causal_mask_function(window)(0, 0, queries[:, None], keys[None])
    assert torch.equal(visible(queries, keys, window), expected)


@pytest.mark.parametrize("dtype", MINIMA)
@pytest.mark.parametrize("masked_value", [None, -100, -100.0])
def test_additive_masks(dtype, masked_value):
    mask = tlu.MaskBuilder(5, dtype=dtype, masked_value=masked_value).build(4, 2, right_pad=1)
    sees = expected_mask(5, 4, 2, right_pad=1)
    assert mask.dtype == dtype
    assert mask[sees].eq(0).all()
    assert set(mask[~sees].tolist()) == {masked_value or MINIMA[dtype]}


def test_a_float_mask_may_be_infinite():
    assert tlu.MaskBuilder(1, masked_value=-math.inf).build(1, 0).tolist() == [[-math.inf, 0]]


def test_attention_over_a_padded_step_equals_attention_over_the_sequence():
    q, k, v = torch.randn(3, 1, 5, 8, generator=torch.Generator().manual_seed(0))
    attend = torch.nn.functional.scaled_dot_product_attention
    padded_q = torch.nn.functional.pad(q[:, 3:], (0, 0, 0, 2), value=9)
    padded_k, padded_v = (torch.nn.functional.pad(x, (0, 0, 3, 2), value=9) for x in (k, v))
    step = attend(padded_q, padded_k, padded_v, tlu.MaskBuilder(6).build(4, 3, right_pad=2))
    torch.testing.assert_close(step[:, :2], attend(q, k, v, is_causal=True)[:, 3:])


def test_out_is_overwritten_in_place_and_may_be_strided():
    builder, buffer = tlu.MaskBuilder(4), torch.full((3, 14), math.nan)
    out = buffer[:, ::2]
    assert builder.build(3, 2, right_pad=1, out=out) is out
    assert torch.equal(out == 0, expected_mask(4, 3, 2, right_pad=1))
    assert not out.isnan().any()
    assert buffer[:, 1::2].isnan().all()


def test_a_later_mask_does_not_overwrite_an_earlier_one():
    builder = tlu.MaskBuilder(np.int64(4), dtype=torch.bool)
    first = builder.build(2, torch.tensor(1))
    builder.build(2, 10**30)
    assert torch.equal(first, expected_mask(4, 2, 1))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"cache_length": -1}, ValueError, "cache_length must be at least 0"),
        ({"cache_length": 4.0}, TypeError, "cache_length must be an integer"),
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"dtype": torch.int8}, ValueError, "dtype must be one of"),
        ({"masked_value": 0}, ValueError, "masked_value"),
        ({"masked_value": math.nan}, ValueError, "masked_value"),
        ({"masked_value": -1e9, "dtype": torch.float16}, ValueError, "down to -65504"),
        ({"masked_value": -math.inf, "dtype": torch.int16}, ValueError, "down to -32768"),
        ({"masked_value": -0.5, "dtype": torch.int16}, ValueError, "masked_value"),
        ({"masked_value": -100, "dtype": torch.bool}, ValueError, "bool mask"),
    ],
)
def test_a_bad_builder_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        tlu.MaskBuilder(**{"cache_length": 4, **arguments})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"token_batch": 0}, ValueError, "token_batch must be at least 1"),
        ({"token_batch": 2}, ValueError, r"out must be torch.float32 \[2, 6\], not torch.float32 \[3, 7\]"),
        ({"seen": -1}, ValueError, "seen must be at least 0"),
        ({"left_pad": -1}, ValueError, "left_pad must be at least 0"),
        ({"left_pad": 2, "right_pad": 2}, ValueError, "more than the 3 rows"),
        ({"out": torch.ones(3, 7, dtype=torch.float16)}, ValueError, "not torch.float16"),
        ({"out": np.ones((3, 7))}, TypeError, "out must be a tensor"),
    ],
)
def test_a_bad_build_is_refused_and_leaves_out_alone(arguments, error, message):
    arguments = {"token_batch": 3, "seen": 0, "out": torch.ones(3, 7), **arguments}
    with pytest.raises(error, match=message):
        tlu.MaskBuilder(4).build(**arguments)
    assert (arguments["out"] == 1).all()
