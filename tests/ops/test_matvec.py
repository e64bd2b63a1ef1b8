"""The CUDA matrix-vector kernel against plain torch, on the host and on a card."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from support.matrices import random_quantized
from torch_lm_utils import native
from torch_lm_utils.ops.matvec import matvec, matvec_applies
from torch_lm_utils.quant.encodings import ENCODINGS, mlx_encoding
from torch_lm_utils.quant.layout import INT3, INT4, INT5, INT6, INT8
from torch_lm_utils.quant.matrix import to_float32

FORMATS = [
    torch.bfloat16,
    torch.float16,
    torch.float32,
    INT8,
    INT6,
    INT5,
    INT4,
    INT3,
    ENCODINGS["Q5_1"].layout,
]
LAYOUTS = [
    encoding.layout
    for encoding in (*ENCODINGS.values(), mlx_encoding(4, 64, "bfloat16"), mlx_encoding(8, 128, "float32"))
]
# (tokens, rows, columns): every token count, ragged edges, and rows long enough for several passes.
SIZES = [
    *((tokens, 20, 96) for tokens in range(1, 9)),
    *(
        (1, 1, 1),
        (2, 3, 7),
        (8, 17, 33),
        (3, 37, 40),
        (1, 9, 4131),
        (1, 16, 2048),
        (2, 9, 8224),
        (5, 8, 4128),
    ),
    *((0, 4, 32), (1, 0, 32), (2, 4, 0)),
]


def name_of(kind):
    return getattr(kind, "name", str(kind))


def random_matrix(kind, rows, columns, generator):
    """A matrix, and its values."""
    if isinstance(kind, torch.dtype):
        matrix = torch.randn(rows, columns, generator=generator).to(kind)
    else:
        matrix = random_quantized(kind, rows, columns, generator)
    return matrix, to_float32(matrix).double() if rows * columns else torch.zeros(rows, columns).double()


def parts_of(matrix, convert):
    """The weight, scales and multipliers, each converted, and then the layout's numbers."""
    if torch.is_tensor(matrix):
        return [convert(0, matrix), None, None, []]
    parts = enumerate((matrix.codes, matrix.scales, matrix.multipliers))
    return [*(None if part is None else convert(index, part) for index, part in parts), matrix.layout.numbers]


def call(x, parts, rows):
    return matvec(x, *parts[:2], rows, *parts[2:])


def fenced(tensor, shift, device):
    """A copy `shift` elements off alignment, between bytes that read as NaN."""
    margin = 64 + shift * tensor.itemsize
    memory = torch.full((tensor.nbytes + 2 * margin,), 255, dtype=torch.uint8, device=device)
    return memory[margin:-margin].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.fixture(params=["emulated", pytest.param("card", marks=pytest.mark.cuda)])
def multiply(request):
    backend = request.getfixturevalue(request.param)

    def run(x, matrix, shifts=(0, 0, 0, 0)):
        device, rows = "cuda" if request.param == "card" else "cpu", matrix.shape[0]
        x = fenced(x, shifts[-1], device)
        parts = parts_of(matrix, lambda index, part: fenced(part, shifts[index], device))
        if request.param == "card":
            return call(x, parts, rows).cpu()
        out = torch.full((len(x) + 8, rows), torch.nan)
        backend.matvec(out[: len(x)], x, *parts)
        assert out[len(x) :].isnan().all()
        return out[: len(x)]

    return run


def assert_product(result, x, values):
    """No float32 sum here is over 64 additions deep, and each rounds by 2^-24 of the terms' total size."""
    assert (result.shape, result.dtype) == ((len(x), len(values)), torch.float32)
    error = (result - x.double() @ values.T).abs()
    assert (error <= 64 * 2**-24 * (x.double().abs() @ values.abs().T)).all()


@pytest.mark.parametrize("kind", FORMATS, ids=name_of)
def test_equals_matmul(multiply, kind):
    generator = torch.Generator().manual_seed(0)
    for tokens, rows, columns in SIZES:
        matrix, values = random_matrix(kind, rows, columns, generator)
        x = torch.randn(tokens, columns, generator=generator)
        assert_product(multiply(x, matrix), x, values)


@pytest.mark.parametrize("kind", LAYOUTS, ids=name_of)
def test_every_layout_equals_matmul(multiply, kind):
    generator = torch.Generator().manual_seed(0)
    for tokens, rows, columns in [(1, 20, 256), (3, 7, 1280), (8, 33, 512)]:
        matrix, values = random_matrix(kind, rows, columns, generator)
        x = torch.randn(tokens, columns, generator=generator)
        assert_product(multiply(x, matrix), x, values)


@pytest.mark.parametrize("kind", [*FORMATS, ENCODINGS["Q5_K"].layout], ids=name_of)
def test_misaligned_tensors(multiply, kind):
    generator = torch.Generator().manual_seed(1)
    matrix, values = random_matrix(kind, 18, 256, generator)
    x = torch.randn(2, 256, generator=generator)
    for shifts in torch.eye(4, dtype=torch.int).tolist():
        assert_product(multiply(x, matrix, shifts), x, values)


@pytest.mark.parametrize("kind", [INT8, INT4], ids=name_of)
def test_each_quantised_weight_is_exact_at_any_scale(multiply, kind):
    generator = torch.Generator().manual_seed(2)
    scales = torch.randint(0x7C00, (2, 1, 16), generator=generator, dtype=torch.int16)
    scales[0, 0, :3] = torch.tensor([0, 1, 0x7BFF])
    matrix = replace(random_quantized(kind, 32, 32, generator), scales=scales.view(torch.float16))
    columns = [multiply(x, matrix) for x in torch.eye(32).split(8)]
    assert torch.equal(torch.cat(columns).T, matrix.dequantize())


@pytest.mark.parametrize("kind", FORMATS, ids=name_of)
def test_fake_tensors_go_through(kind):
    matrix, _ = random_matrix(kind, 20, 40, torch.Generator())
    built = native.module is not None and native.module.cuda_version is not None
    with FakeTensorMode():
        parts = parts_of(matrix, lambda _, part: torch.empty(part.shape, dtype=part.dtype, device="cuda"))
        x = torch.empty(3, 40, device="cuda")
        assert matvec_applies(x, parts[0]) == built
        out = call(x, parts, 20)
        assert (out.shape, out.dtype, out.device) == ((3, 20), torch.float32, x.device)
        for bad in (torch.empty(3, 40), torch.empty(9, 40, device="cuda"), x.new_empty(40), x.half()):
            assert not matvec_applies(bad, parts[0])
            with pytest.raises(ValueError, match=r"one CUDA device|x must be"):
                call(bad, parts, 20)
        with pytest.raises(ValueError, match="not a matrix of 33 x 40"):
            call(x, parts, 33)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", [*FORMATS, ENCODINGS["Q4_K"].layout], ids=name_of)
@pytest.mark.captures
def test_a_replayed_graph_gives_the_same_bits(card, kind):
    generator = torch.Generator().manual_seed(3)
    matrix, values = random_matrix(kind, 512, 2048, generator)
    parts = parts_of(matrix, lambda _, part: part.to(card))
    x = torch.zeros(1, 2048, device=card)
    torch.library.opcheck(torch.ops.torch_lm_utils.matvec.default, (x, *parts[:2], 512, *parts[2:]))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call(x, parts, 512)
    x.copy_(torch.randn(1, 2048, generator=generator))
    graph.replay()
    assert torch.equal(out, call(x, parts, 512))
    assert_product(out.cpu(), x.cpu(), values)
