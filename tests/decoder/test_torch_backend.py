"""What the torch backend does for a GPU's sake, as far as the CPU can show it."""

from dataclasses import replace

import pytest
import torch

import torch_lm_utils as tlu
from support.devices import Calls
from support.matrices import random_quantized
from support.parity import EXACT, assert_close, random_ids
from support.tiny import reference_logits, save_tiny, tiny_model
from torch_lm_utils.quant.encodings import ENCODINGS
from torch_lm_utils.quant.layout import PLAIN_LAYOUTS
from torch_lm_utils.quant.product import multiply

IDS = random_ids(120)


def load(oracle, folder):
    return tlu.load_model(save_tiny(oracle, folder), backend="torch")


def on_meta(matrix):
    return replace(matrix, **{name: tensor.to("meta") for name, tensor in matrix.tensors.items()})


def largest_float32_with_heads(calls):
    """The most entries in any float32 result with the shape of keys or values, `[..., 2, entries, 20]`."""
    results = [
        result for *_, result in calls.log if torch.is_tensor(result) and result.dtype == torch.float32
    ]
    return max(result.shape[-2] for result in results if result.shape[-3::2] == (2, 20))


@pytest.mark.parametrize(("dtype", "atol"), [(torch.float16, 0.01), (torch.bfloat16, 0.1)])
def test_attention_is_one_operator_on_the_cache_as_it_is_stored(dtype, atol, tmp_path, monkeypatch):
    monkeypatch.setattr("torch_lm_utils.decoder.backends.eager._attends_in", lambda dtype, device: True)
    oracle = tiny_model(num_hidden_layers=2)
    session, expected = load(oracle, tmp_path).session(cache_dtype=dtype), reference_logits(oracle, IDS)
    session.feed(IDS[:116])
    for step in (IDS[116:119], IDS[119:]):
        with Calls() as calls:
            logits = session.feed(step)
        assert_close(logits, expected[session.position - 1], atol)
        fused = [args for operator, args, *_ in calls.log if "scaled_dot_product" in str(operator)]
        assert [(keys.dtype, keys.shape[2]) for _, keys, *_ in fused] == [(dtype, session.position)] * 2
        assert largest_float32_with_heads(calls) < 10


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma2", {}),
        ("llama", {"max_length": 100, "slide": True}),
        ("llama", {"cache_dtype": torch.int8}),
        ("llama", {"cache_dtype": torch.float16}),
    ],
)
def test_what_that_operator_cannot_do_well_converts_a_block_at_a_time(family, options, tmp_path, monkeypatch):
    model = load(tiny_model(family, num_hidden_layers=2), tmp_path)
    session = model.session(**options)
    session.feed(IDS[:119])
    fork, expected = session.fork(), session.feed(IDS[119:])
    monkeypatch.setattr("torch_lm_utils.decoder.backends.eager._BLOCK_ENTRIES", 16)
    with Calls() as calls:
        assert_close(fork.feed(IDS[119:]), expected, 0.02)
    assert largest_float32_with_heads(calls) == 16


def test_blocks_that_some_tokens_do_not_see_join_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr("torch_lm_utils.decoder.backends.eager._BLOCK_ENTRIES", 7)
    oracle = tiny_model("gemma2", num_hidden_layers=2)
    logits = load(oracle, tmp_path).session(**EXACT).feed(IDS[:40], all_logits=True)
    assert_close(logits, reference_logits(oracle, IDS[:40]))


@pytest.mark.parametrize(("kind", "dtype"), [(None, torch.bfloat16), ("int4", torch.float16)])
def test_a_gpu_multiplies_long_steps_in_16_bits(kind, dtype):
    weight = torch.ones(32, 64, dtype=torch.bfloat16, device="meta")
    if kind:
        weight = on_meta(random_quantized(PLAIN_LAYOUTS[kind], 32, 64))
    for tokens, expected in ((9, dtype), (8, torch.float32)):
        with Calls() as calls:
            assert (
                multiply(torch.ones(tokens, 64, device="meta"), weight, native=False).dtype == torch.float32
            )
        assert [
            args[0].dtype for operator, args, *_ in calls.log if operator is torch.ops.aten.mm.default
        ] == [expected]


def test_16_bit_products_take_rows_of_any_size(monkeypatch):
    monkeypatch.setattr("torch_lm_utils.quant.product._product_dtype", lambda x, matrix: torch.float16)
    matrix, sizes = random_quantized(PLAIN_LAYOUTS["int4"], 32, 64), torch.tensor([[1e-12], [1], [1e12]])
    x = (torch.randn(3, 64) * sizes).requires_grad_()
    y, weight = multiply(x, matrix, native=False), matrix.dequantize()
    y.backward(sizes.expand(3, 32))
    assert_close(y.detach() / sizes, x.detach() @ weight.T / sizes, 0.2)
    assert_close(x.grad / sizes, weight.sum(0).expand(3, 64), 0.1)
    assert not multiply(torch.zeros(1, 64), matrix, native=False).any()


@pytest.mark.parametrize("name", ["IQ4_NL", "MXFP4"])
def test_a_table_type_takes_nothing_from_the_host(name):
    matrix, x = on_meta(random_quantized(ENCODINGS[name].layout, 32, 64)), torch.ones(1, 64, device="meta")
    with Calls() as calls:
        multiply(x, matrix, native=False), matrix.take(torch.arange(2, device="meta"))
    assert not calls.crossings()
