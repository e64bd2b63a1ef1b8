"""GGUF's types in our layout, against the gguf package's own decoders."""

from unittest import mock

import gguf
import pytest
import torch

from support.instruction_sets import SUPPORTED, forced
from support.matrices import native_rows, random_encoded
from torch_lm_utils import native
from torch_lm_utils.quant import repacking
from torch_lm_utils.quant.encodings import ENCODINGS
from torch_lm_utils.quant.matrix import native_matrix
from torch_lm_utils.quant.repacking import Encoded, repack

each_type = pytest.mark.parametrize("name", ENCODINGS)


def decoded(matrix):
    return torch.from_numpy(
        gguf.dequantize(matrix.data.numpy(), gguf.GGMLQuantizationType[matrix.layout.name])
    )


@pytest.fixture(params=["torch", *SUPPORTED])
def repacker(request):
    with mock.patch.object(native, "module", None) if request.param == "torch" else forced(request.param):
        yield


def test_the_promised_types_run_packed():
    expected = "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"
    assert sorted(ENCODINGS) == sorted(expected.split())


@pytest.mark.usefixtures("repacker")
def test_every_weight_keeps_its_value():
    shapes = [(1, 256), (16, 512), (37, 768)]
    matrices = [random_encoded(name, *shape) for name in ENCODINGS for shape in shapes]
    for matrix, repacked in zip(matrices, repack(matrices), strict=True):
        assert torch.equal(repacked.dequantize(), decoded(matrix)), matrix.layout.name


@pytest.mark.usefixtures("repacker")
@pytest.mark.filterwarnings("ignore:overflow")
def test_mxfp4_keeps_every_exponent():
    matrix = random_encoded("MXFP4", 256, 32)
    matrix.data[:, 0] = torch.arange(256)
    assert torch.equal(repack([matrix])[0].dequantize(), decoded(matrix))


@pytest.mark.usefixtures("repacker")
def test_a_large_matrix_goes_in_slices(monkeypatch):
    monkeypatch.setattr(repacking, "_RESIDENT_BYTES", 3 * 16 * 210)
    monkeypatch.setattr(repacking, "_TORCH_STEP_BYTES", 2 * 16 * 210)
    matrix = random_encoded("Q6_K", 120, 256)
    assert torch.equal(repack([matrix])[0].dequantize(), decoded(matrix))


@each_type
def test_the_layout_is_hardly_larger_than_the_file(name):
    matrix = random_encoded(name, 32, 512)
    assert (
        repack([matrix])[0].nbytes <= {"Q2_K": 1.2, "MXFP4": 18 / 17 + 1e-9}.get(name, 1.04) * matrix.nbytes
    )


@each_type
def test_rows_are_looked_up_alike_before_and_after(name):
    matrix, order = random_encoded(name, 37, 512), torch.tensor([36, 0, 17, 17, 5])
    [repacked], expected = repack([matrix]), decoded(matrix)
    for own in (matrix, repacked):
        assert torch.equal(own.take(order), expected[order])
        assert own.take(order[:0]).shape == (0, 512)
        assert torch.equal(own.dequantize(16, 30), expected[16:30])
    for instruction_set in SUPPORTED:
        with forced(instruction_set):
            assert torch.equal(native_rows(repacked, order.tolist()), expected[order])


@each_type
@pytest.mark.parametrize("width", [256, 128, 96, 32, 24])
def test_columns_can_change_places(name, width):
    count = 768 // width
    order = (torch.arange(count).flip(0)[:, None] * width + torch.arange(width)).flatten()
    matrix = random_encoded(name, 20, 768)
    moved = Encoded(matrix.encoding, matrix.data, order)
    [repacked], expected = repack([moved]), decoded(matrix)[:, order]
    assert torch.is_tensor(repacked) == bool(width % 32)
    assert torch.equal(repacked if width % 32 else native_rows(repacked, list(range(20))), expected)
    assert torch.equal(moved.dequantize(), expected)


@pytest.mark.parametrize("resident", [2**24, 16 * 144])
def test_rows_can_change_places(resident, monkeypatch):
    monkeypatch.setattr(repacking, "_RESIDENT_BYTES", resident)
    matrix, order = random_encoded("Q4_K", 40, 256), torch.arange(40).flip(0)
    moved, expected = Encoded(matrix.encoding, matrix.data, row_order=order), decoded(matrix)[order]
    assert torch.equal(repack([moved])[0].dequantize(), expected)
    assert torch.equal(moved[3:30].dequantize(), expected[3:30])


@each_type
@pytest.mark.parametrize("instruction_set", SUPPORTED)
def test_native_products_are_exact_for_activations_that_need_no_rounding(name, instruction_set):
    matrix, generator = random_encoded(name, 150, 512), torch.Generator().manual_seed(0)
    x = torch.randint(-127, 128, (23, 16, 32), generator=generator).float()
    x[..., 7] = 127
    x = (x * 2.0 ** torch.randint(-3, 3, (23, 16, 1), generator=generator)).flatten(1)
    linear = native.module.linear(native_matrix(repack([matrix])[0]), None, None, 1.0, None, None)
    weights, outputs = decoded(matrix).double(), {}
    for tokens in (1, 2, 3, 4, 5, 6, 23):
        with forced(instruction_set):
            native.kernels().project(
                2, linear, x[:tokens], outputs.setdefault(tokens, torch.empty(tokens, 150))
            )
    error = (outputs[23] - x.double() @ weights.T).abs()
    assert (error <= 64 * 2**-24 * (x.double().abs() @ weights.abs().T)).all()
    assert all(torch.equal(out, outputs[23][:tokens]) for tokens, out in outputs.items())
