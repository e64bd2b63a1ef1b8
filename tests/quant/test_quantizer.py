"""The native and torch quantisers, against each other and against the layout as it is documented."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import torch_lm_utils as tlu
from support.instruction_sets import SUPPORTED, forced
from support.matrices import native_rows, random_quantized
from torch_lm_utils import native
from torch_lm_utils.quant import quantizer as ours
from torch_lm_utils.quant.layout import PLAIN_LAYOUTS

SHAPES = [(1, 1), (16, 32), (15, 31), (17, 33), (50, 200)]
LAYOUTS = {layout.bits: layout for layout in PLAIN_LAYOUTS.values()}
PLANES = {8: [8], 6: [4, 2], 5: [4, 1], 4: [4], 3: [2, 1]}
pytestmark = pytest.mark.parametrize("bits", LAYOUTS)


@pytest.fixture(params=["torch", *SUPPORTED])
def quantizer(request):
    with without_kernels() if request.param == "torch" else forced(request.param):
        yield


def quantize(matrix, bits, name):
    return ours.quantize({name: (matrix, LAYOUTS[bits])})[name]


def without_kernels():
    return mock.patch.object(native, "module", None)


def random_matrix(shape, dtype=torch.float32):
    """Rows of different sizes, with outliers."""
    generator = torch.Generator().manual_seed(shape[1])
    values = torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator)
    return (values * torch.logspace(-1, 1, shape[0])[:, None]).to(dtype)


def read(matrix):
    """The padded weights and their scales, one at a time, by the words of quant/layout.py."""
    blocks, groups, bits = matrix.codes.shape[:3]
    codes, scales = matrix.codes.tolist(), matrix.scales.tolist()
    pairs = []
    for block, row, group, column in itertools.product(range(blocks), range(16), range(groups), range(32)):
        code, low_bits, step = 0, 0, column // 4
        for width in PLANES[bits]:
            byte = codes[block][group][low_bits + step % width][row][column % 4]
            code += (byte >> step // width * width) % 2**width << low_bits
            low_bits += width
        scale = scales[block][group][row]
        pairs.append((scale * (code - 2 ** (bits - 1)), scale))
    return torch.tensor(pairs).view(16 * blocks, 32 * groups, 2).unbind(-1)


def padded(matrix):
    return F.pad(matrix.float(), (0, -matrix.shape[1] % 32, 0, -matrix.shape[0] % 16))


def group_errors(weights, matrix):
    return (weights - padded(matrix)).square().unflatten(1, (-1, 32)).sum(-1)


@pytest.mark.usefixtures("quantizer")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_each_weight_gets_its_nearest_code_and_padding_gets_zero(bits, dtype):
    for shape in SHAPES:
        matrix = random_matrix(shape, dtype)
        weights, scales = read(quantize(matrix, bits, "w"))
        reach = (padded(matrix) / scales).nan_to_num().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        assert ((weights - reach * scales).abs() <= 0.5001 * scales.abs()).all()
        assert not weights[shape[0] :].any()
        assert not weights[:, shape[1] :].any()


@pytest.mark.usefixtures("quantizer")
def test_the_search_beats_scaling_by_the_largest_weight(bits):
    matrix = random_matrix((64, 256))
    groups = matrix.unflatten(1, (-1, 32))
    scales = groups.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
    plain = group_errors(((groups / scales).round() * scales).flatten(1), matrix)
    assert (group_errors(read(quantize(matrix, bits, "w"))[0], matrix) / plain).mean() < 0.9


@pytest.mark.parametrize("name", SUPPORTED)
def test_the_native_and_torch_quantizers_agree(bits, name):
    matrix = random_matrix((530, 520))  # More than torch takes in one step.
    with without_kernels():
        expected = quantize(matrix, bits, "w")
    with forced(name):
        found = quantize(matrix, bits, "w")
    # The order of a sum can tip a near tie between two scales.
    same = found.scales == expected.scales
    assert same.float().mean() > 0.995
    assert torch.equal(found.codes.transpose(2, 3)[same], expected.codes.transpose(2, 3)[same])
    errors = [group_errors(padded(each.dequantize()), matrix).sum() for each in (found, expected)]
    torch.testing.assert_close(*errors, rtol=1e-4, atol=0)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_reader_follows_the_layout(bits, shape):
    torch.manual_seed(0)
    matrix = random_quantized(LAYOUTS[bits], *shape)
    expected, order = read(matrix)[0][: shape[0], : shape[1]], torch.randperm(shape[0])
    assert torch.equal(matrix.dequantize(), expected)
    assert torch.equal(matrix.dequantize(0, 7), expected[:7])
    assert torch.equal(matrix.take(order), expected[order])
    if shape[0] > 16:
        assert torch.equal(matrix.dequantize(16, 40), expected[16:40])
    for name in SUPPORTED:
        with forced(name):
            rows = native_rows(matrix, order.tolist())
        assert torch.equal(rows, expected[order])


@pytest.mark.usefixtures("quantizer")
def test_zeros_and_weights_too_small_for_a_scale_become_zero(bits):
    matrix = torch.tensor([0, -0.0, 1e-12, 1e-30, -1e-38, 1e-45])[:, None].repeat(1, 40)
    matrix[:, ::3] = 0
    assert not read(quantize(matrix, bits, "w"))[0].any()


@pytest.mark.usefixtures("quantizer")
def test_a_strided_matrix_gives_the_same_codes(bits):
    matrix = random_matrix((40, 20)).T
    assert torch.equal(quantize(matrix, bits, "w").codes, quantize(matrix.contiguous(), bits, "w").codes)


@pytest.mark.usefixtures("quantizer")
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e9, 3e38])
def test_a_weight_that_no_scale_reaches_is_refused_by_name(bits, value):
    for place in [(0, 0), (7, 13), (16, 32)]:
        matrix = random_matrix((17, 33))
        matrix[place] = value
        with pytest.raises(tlu.UnsupportedError, match="up_proj cannot be quantised"):
            quantize(matrix, bits, "up_proj")
