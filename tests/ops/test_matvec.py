"""The CUDA matrix-vector kernel against plain torch, on the host and on a card."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from torch_lm_utils import native
from torch_lm_utils.ops.matvec import matvec, matvec_applies
from torch_lm_utils.quant.matrix import Quantized

FORMATS = [torch.bfloat16, torch.float16, torch.float32, 8, 4]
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


def random_matrix(kind, rows, columns, generator):
    """A weight, its scales, and its values. A quantised one has noise even in its padding."""
    if isinstance(kind, torch.dtype):
        weight = torch.randn(rows, columns, generator=generator).to(kind)
        return weight, None, weight.double()
    tiles = (-(-rows // 16), -(-columns // 32))
    codes = torch.randint(256, (*tiles, kind, 16, 4), generator=generator, dtype=torch.uint8)
    scales = torch.randn(*tiles, 16, generator=generator).half()
    return codes, scales, Quantized(codes, scales, (rows, columns)).dequantize().double()


def fenced(tensor, shift, device):
    """A copy `shift` elements off alignment, between bytes that read as NaN."""
    margin = 64 + shift * tensor.itemsize
    memory = torch.full((tensor.nbytes + 2 * margin,), 255, dtype=torch.uint8, device=device)
    return memory[margin:-margin].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.fixture(params=["emulated", pytest.param("card", marks=pytest.mark.cuda)])
def multiply(request):
    backend = request.getfixturevalue(request.param)

    def run(x, weight, scales, rows, shifts=(0, 0, 0)):
        device = "cuda" if request.param == "card" else "cpu"
        pairs = zip((x, weight, scales), shifts, strict=True)
        inputs = [None if tensor is None else fenced(tensor, shift, device) for tensor, shift in pairs]
        if request.param == "card":
            return matvec(*inputs, rows).cpu()
        out = torch.full((len(x) + 8, rows), torch.nan)
        backend.matvec(out[: len(x)], *inputs)
        assert out[len(x) :].isnan().all()
        return out[: len(x)]

    return run


def assert_product(result, x, values):
    """No float32 sum here is over 64 additions deep, and each rounds by 2^-24 of the terms' total size."""
    assert (result.shape, result.dtype) == ((len(x), len(values)), torch.float32)
    error = (result - x.double() @ values.T).abs()
    assert (error <= 64 * 2**-24 * (x.double().abs() @ values.abs().T)).all()


@pytest.mark.parametrize("kind", FORMATS, ids=str)
def test_equals_matmul(multiply, kind):
    generator = torch.Generator().manual_seed(0)
    for tokens, rows, columns in SIZES:
        weight, scales, values = random_matrix(kind, rows, columns, generator)
        x = torch.randn(tokens, columns, generator=generator)
        assert_product(multiply(x, weight, scales, rows), x, values)


@pytest.mark.parametrize("kind", FORMATS, ids=str)
def test_misaligned_tensors(multiply, kind):
    generator = torch.Generator().manual_seed(1)
    weight, scales, values = random_matrix(kind, 18, 64, generator)
    x = torch.randn(2, 64, generator=generator)
    for shifts in [(1, 0, 0), (0, 1, 0), (0, 0, 1)]:
        assert_product(multiply(x, weight, scales, 18, shifts), x, values)


@pytest.mark.parametrize("bits", [8, 4])
def test_each_quantised_weight_is_exact_at_any_scale(multiply, bits):
    generator = torch.Generator().manual_seed(2)
    codes, _, _ = random_matrix(bits, 32, 32, generator)
    scales = torch.randint(0x7C00, (2, 1, 16), generator=generator, dtype=torch.int16)
    scales[0, 0, :3] = torch.tensor([0, 1, 0x7BFF])
    matrix = Quantized(codes, scales.view(torch.float16), (32, 32))
    columns = [multiply(x, codes, matrix.scales, 32) for x in torch.eye(32).split(8)]
    assert torch.equal(torch.cat(columns).T, matrix.dequantize())


@pytest.mark.parametrize("kind", FORMATS, ids=str)
def test_fake_tensors_go_through(kind):
    weight, scales, _ = random_matrix(kind, 20, 40, torch.Generator())
    built = native.module is not None and native.module.cuda_version is not None
    with FakeTensorMode():
        weight = torch.empty(weight.shape, dtype=weight.dtype, device="cuda")
        scales = None if scales is None else torch.empty(scales.shape, dtype=scales.dtype, device="cuda")
        x = torch.empty(3, 40, device="cuda")
        assert matvec_applies(x, weight) == built
        out = matvec(x, weight, scales, 20)
        assert (out.shape, out.dtype, out.device) == ((3, 20), torch.float32, x.device)
        for bad in (torch.empty(3, 40), torch.empty(9, 40, device="cuda"), x.new_empty(40), x.half()):
            assert not matvec_applies(bad, weight)
            with pytest.raises(ValueError, match=r"one CUDA device|x must be"):
                matvec(bad, weight, scales, 20)
        with pytest.raises(ValueError, match="not a matrix of 33 x 40"):
            matvec(x, weight, scales, 33)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", FORMATS, ids=str)
@pytest.mark.captures
def test_a_replayed_graph_gives_the_same_bits(card, kind):
    generator = torch.Generator().manual_seed(3)
    weight, scales, values = random_matrix(kind, 512, 2048, generator)
    weight, scales = weight.to(card), None if scales is None else scales.to(card)
    x = torch.zeros(1, 2048, device=card)
    torch.library.opcheck(torch.ops.torch_lm_utils.matvec.default, (x, weight, scales, 512))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = matvec(x, weight, scales, 512)
    x.copy_(torch.randn(1, 2048, generator=generator))
    graph.replay()
    assert torch.equal(out, matvec(x, weight, scales, 512))
    assert_product(out.cpu(), x.cpu(), values)
