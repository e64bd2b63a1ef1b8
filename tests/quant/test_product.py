"""The differentiable product, against float arithmetic on the same weights."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from support.instruction_sets import SUPPORTED, forced
from support.matrices import random_encoded
from torch_lm_utils.quant.encodings import ENCODINGS
from torch_lm_utils.quant.layout import PLAIN_LAYOUTS
from torch_lm_utils.quant.matrix import to_float32
from torch_lm_utils.quant.product import multiply
from torch_lm_utils.quant.quantizer import quantize
from torch_lm_utils.quant.repacking import repack

FLOATS = ("float32", "float16", "bfloat16")
KINDS = (*PLAIN_LAYOUTS, "rotated", *FLOATS, *ENCODINGS)


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def make_matrix(kind, rows=150):
    if kind in ENCODINGS:
        return repack([random_encoded(kind, rows, 256)])[0]
    weight = 0.02 * randn(rows, 77, seed=1)
    if kind in FLOATS:
        return weight.to(getattr(torch, kind))
    if kind == "rotated":
        matrix = quantize({"": (F.pad(weight, (0, 19), value=0.01), PLAIN_LAYOUTS["int4"])})[""]
        return replace(matrix, shape=(rows, 77), input_scales=randn(77, seed=2).abs() + 0.5)
    return quantize({"": (weight, PLAIN_LAYOUTS[kind])})[""]


def error(actual, expected):
    return float((actual.detach().double() - expected.double()).norm() / expected.double().norm())


def check_both_directions(matrix, tokens, tolerance, **options):
    weight = to_float32(matrix)
    x, gradient = randn(tokens, weight.shape[1]).requires_grad_(), 1e-6 * randn(tokens, len(weight), seed=3)
    y = multiply(x, matrix, **options)
    y.backward(gradient)
    assert error(y, x.detach() @ weight.T) < tolerance
    assert error(x.grad, gradient @ weight) < tolerance


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("instruction_set", SUPPORTED)
def test_the_product_and_its_gradient_are_those_of_the_dequantised_weights(kind, instruction_set):
    with forced(instruction_set):
        for rows, tokens in ((150, 3), (1100, 270)):
            check_both_directions(make_matrix(kind, rows), tokens, 1e-5 if kind in FLOATS else 0.02)


@pytest.mark.parametrize("kind", ["int4", "rotated", "bfloat16", "Q4_K", "IQ4_NL"])
def test_without_the_kernels_nothing_is_rounded(kind, monkeypatch):
    monkeypatch.setattr("torch_lm_utils.quant.product._CPU_BLOCK", 4096)
    check_both_directions(make_matrix(kind), 5, 1e-5, native=False)


@pytest.mark.parametrize("kind", ["int8", "float32"])
def test_tensors_may_be_misaligned_as_in_a_mapped_checkpoint(kind):
    def misaligned(tensor):
        memory = bytearray(1 + tensor.nbytes)
        return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape).copy_(tensor)

    matrix, x, bias = make_matrix(kind), randn(3, 77), randn(150)
    shifted = misaligned(matrix) if kind in FLOATS else matrix
    assert torch.equal(multiply(misaligned(x), shifted, misaligned(bias)), multiply(x, matrix, bias))


def test_a_massive_value_does_not_round_its_neighbours_away():
    matrix, x = make_matrix("int8"), randn(40, 77)
    x[[0, 17], 5] = 2000
    errors = multiply(x, matrix) - x @ to_float32(matrix).T
    assert errors[[0, 17]].abs().max() < 3 * errors[1:17].abs().max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 3, 4)])
def test_any_leading_dimensions_and_float_dtype(leading, dtype):
    matrix = make_matrix("rotated")
    x = randn(*leading, 2 * 77).to(dtype)[..., ::2].requires_grad_()
    y = multiply(x, matrix)
    y.sum().backward()
    weight = to_float32(matrix)
    torch.testing.assert_close(y, (x.float() @ weight.T).to(dtype), atol=0.02, rtol=0.02)
    torch.testing.assert_close(x.grad, weight.sum(0).to(dtype).expand_as(x), atol=0.03, rtol=0.02)


@pytest.mark.parametrize("native", [True, False])
def test_the_backward_pass_keeps_no_floats(native):
    saved, x = [], randn(3, 77).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        multiply(x, make_matrix("int8"), native=native)
    assert not saved


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_bias_is_added_and_a_second_term_takes_back_the_inputs_rounding(needs_gradient):
    matrix, x, bias = (
        make_matrix("int4"),
        randn(2, 150, 77).requires_grad_(needs_gradient),
        randn(150, seed=4),
    )
    expected = F.linear(x.detach(), to_float32(matrix), bias)
    assert 1e-4 < error(multiply(x, matrix, bias), expected) < 0.01
    assert error(multiply(x, matrix, bias, terms=2), expected) < 1e-5


@pytest.mark.parametrize("kind", ["int4", "bfloat16"])
def test_opcheck(kind):
    matrix, x = make_matrix(kind), randn(2, 3, 77).requires_grad_()
    parts = (matrix, None, []) if kind in FLOATS else (matrix.codes, matrix.scales, matrix.layout.numbers)
    arguments = (x, *parts[:2], None, None, parts[2], *matrix.shape, 1, False, True)
    assert set(torch.library.opcheck(torch.ops.torch_lm_utils.multiply, arguments).values()) == {"SUCCESS"}


def test_it_compiles_as_one_graph():
    matrix, x = make_matrix("int8"), randn(2, 3, 77).requires_grad_()
    y = torch.compile(lambda x: multiply(x.sin(), matrix), fullgraph=True, backend="aot_eager")(x)
    expected = x.sin() @ to_float32(matrix).T
    assert error(y, expected.detach()) < 0.02
    assert error(*(torch.autograd.grad(out.square().sum(), x)[0] for out in (y, expected))) < 0.02


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_it_follows_torchs_modes_as_a_linear_layer_does(mode):
    matrix, x = make_matrix("int8"), randn(3, 77).requires_grad_()
    with mode():
        y, expected = multiply(x, matrix), F.linear(x, to_float32(matrix))
    assert (y.dtype, y.requires_grad) == (expected.dtype, expected.requires_grad)
    assert error(y, expected.detach()) < 0.02


_COUNT_THREADS = """
import os, torch
from torch_lm_utils.quant.product import multiply
torch.set_num_threads(3)
x, weight = torch.randn(512, 512).sin().requires_grad_(), torch.randn(512, 512)
print(len(os.listdir("/proc/self/task")))
multiply(x, weight).sum().backward()
print(len(os.listdir("/proc/self/task")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_it_starts_no_threads_for_torchs_to_spin_against():
    before, after = subprocess.check_output([sys.executable, "-c", _COUNT_THREADS]).split()
    assert before == after


def test_a_matrix_from_inference_mode_passes_gradients_on():
    with torch.inference_mode():
        matrix = make_matrix("int8")
    check_both_directions(matrix, 3, 0.02)


def test_other_ways_to_differentiate():
    matrix, x = make_matrix("int8"), randn(77)
    weight = to_float32(matrix)
    assert error(torch.func.jacrev(lambda x: multiply(x, matrix))(x), weight) < 1e-6
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(multiply(forward_ad.make_dual(x, x.cos()), matrix)).tangent
    assert error(tangent, weight @ x.cos()) < 0.02
    assert torch.autograd.gradgradcheck(lambda x: multiply(x, matrix).square(), x.double().requires_grad_())


def test_a_float_matrix_that_is_trained_gets_its_gradient():
    weight, x = randn(5, 7).requires_grad_(), randn(3, 7)
    multiply(x, weight).sum().backward()
    torch.testing.assert_close(weight.grad, x.sum(0).expand(5, 7))


@pytest.mark.parametrize("x", [torch.ones(3, 76), torch.ones(3, 77, dtype=torch.int64), torch.ones(())])
def test_an_input_that_does_not_fit_is_refused(x):
    with pytest.raises(ValueError, match=r"must be floats \[\.\.\., 77\]"):
        multiply(x, make_matrix("int8"))
