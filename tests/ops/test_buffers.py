"""The three buffer ops against plain torch, on every device."""

import random
from math import prod

import pytest
import torch
import torch.nn.functional as F

from torch_lm_utils import ops

DTYPES = [
    *(torch.uint8, torch.int16, torch.uint32, torch.int64, torch.float8_e4m3fn, torch.float4_e2m1fn_x2),
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.bits16, torch.bool),
]


def sample(rng, shape, dtype, device, layouts=("plain", "shifted", "reversed", "spaced")):
    """A tensor of random bytes in a random layout, and those bytes as `[*shape, itemsize]` on the CPU."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    top = 2 if dtype == torch.bool else 256
    raw = torch.randint(top, (2 * prod(shape) + 1, dtype.itemsize), generator=generator, dtype=torch.uint8)
    layout = rng.choice(layouts)
    axes = range(len(shape))
    strides = [prod(shape[:axis] if layout == "reversed" else shape[axis + 1 :]) for axis in axes]
    strides = [2 * stride for stride in strides] if layout == "spaced" else strides
    start = int(layout == "shifted")
    size = dtype.itemsize
    expected = raw.as_strided([*shape, size], [*(size * stride for stride in strides), 1], start * size)
    return raw.to(device).view(dtype).as_strided(shape, strides, start), expected.contiguous().clone()


def bytes_of(tensor):
    assert tensor.is_contiguous()
    flat = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
    return flat.view(*tensor.shape, tensor.itemsize).cpu()


def random_shape(rng, min_rank):
    return [rng.choice([0, 1, 1, 2, 2, 3, 4, 7, 8]) for _ in range(rng.randint(min_rank, 4))]


def test_worked_examples(device):
    numbers = torch.arange(1, 9, dtype=torch.int32, device=device)
    grown = ops.expand_buffer(numbers.view(2, 2, 2), [2, 4, 2])
    assert grown.flatten().tolist() == [1, 2, 3, 4, 0, 0, 0, 0, 5, 6, 7, 8, 0, 0, 0, 0]
    dst = numbers.new_zeros(4)
    ops.copy_buffer(numbers[:4], dst, 4, 8, 8)
    assert dst.tolist() == [0, 0, 2, 3]
    items = list(numbers.view(2, 2, 1, 2))
    assert ops.combine_embeddings(items).flatten().tolist() == [1, 2, 5, 6, 3, 4, 7, 8]
    assert ops.combine_embeddings(items, packed=True).flatten().tolist() == numbers.tolist()


def test_expand_equals_pad(device):
    rng = random.Random(0)
    for _ in range(200):
        shape, dtype = random_shape(rng, 1), rng.choice(DTYPES)
        src, raw = sample(rng, shape, dtype, device)
        axis, extra = rng.randrange(len(shape)), rng.randint(1, 5)
        expected = F.pad(raw, [0, 0] * (len(shape) - axis) + [0, extra])
        shape[axis] += extra
        result = ops.expand_buffer(src, shape)
        assert result.dtype == dtype
        assert torch.equal(bytes_of(result), expected)
        out, _ = sample(rng, shape, dtype, device, ["plain", "shifted"])
        assert ops.expand_buffer(src, shape, out=out) is out
        assert torch.equal(bytes_of(out), expected)


@pytest.mark.parametrize("packed", [False, True])
def test_combine_equals_cat(device, packed):
    rng = random.Random(1)
    for _ in range(150):
        (*leading, _, hidden), dtype = random_shape(rng, 2), rng.choice(DTYPES)
        layouts = rng.choice([["plain", "shifted"], ["plain", "reversed", "spaced"]])
        shapes = [[*leading, rng.randint(0, 5), hidden] for _ in range(rng.randint(1, 4))]
        items, raws = zip(*(sample(rng, shape, dtype, device, layouts) for shape in shapes), strict=True)
        expected = torch.cat(raws, dim=-3)
        if packed:
            expected = torch.cat([raw.flatten() for raw in raws]).view(expected.shape)
        result = ops.combine_embeddings(items, packed)
        assert result.dtype == dtype
        assert torch.equal(bytes_of(result), expected)


def test_copy_equals_a_slice_assignment(device):
    rng = random.Random(2)
    for _ in range(300):
        src, raw = sample(rng, random_shape(rng, 0), rng.choice(DTYPES), rng.choice([device, "cpu"]))
        dst, expected = sample(
            rng, random_shape(rng, 0), rng.choice(DTYPES), rng.choice([device, "cpu"]), ["shifted"]
        )
        size = rng.randint(0, min(src.nbytes, dst.nbytes))
        start, to = (
            rng.choice([rng.randint(0, src.nbytes - size), src.nbytes - size]),
            rng.randint(0, dst.nbytes - size),
        )
        expected.view(-1)[to : to + size] = raw.flatten()[start : start + size]
        ops.copy_buffer(src, dst, start, to, -1 if start + size == src.nbytes else size)
        assert torch.equal(bytes_of(dst), expected)


@pytest.mark.parametrize("shape", [(1, 700_001, 1), (3, 1000, 301), (50_000, 3, 5), (2, 3000, 4001)])
def test_large_buffers(device, shape):
    src = torch.randint(1, 256, shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8).to(
        device
    )
    expected = F.pad(src, (0, 0, 0, shape[1] // 2))
    assert torch.equal(ops.expand_buffer(src, expected.shape, out=torch.ones_like(expected)), expected)
    assert torch.equal(ops.expand_buffer(src, expected.shape), expected)
    items = [src, expected, src[:, :1].contiguous()]
    assert torch.equal(ops.combine_embeddings(items), torch.cat(items, dim=1))


@pytest.mark.parametrize(("start", "to"), [(0, 1), (1, 0), (5, 5), (0, 100_000), (100_000, 0), (0, 300_000)])
def test_copy_within_one_tensor(device, start, to):
    data = torch.arange(75_000, device=device).mul(0x9E3779B97F4A7C1).view(torch.uint8)
    expected = data.clone()
    expected[to : to + 300_000] = data[start : start + 300_000]
    ops.copy_buffer(data, data, start, to, 300_000)
    assert torch.equal(data, expected)


def test_expand_in_place(device):
    memory = torch.arange(24.0, device=device)
    src = memory[:12].view(2, 3, 2)
    expected = F.pad(src, (0, 0, 0, 3))
    assert torch.equal(ops.expand_buffer(src, [2, 6, 2], out=memory.view(2, 6, 2)), expected)


def test_lazy_views_give_their_values(device):
    values = torch.complex(torch.arange(6.0), torch.arange(6.0) + 1).view(2, 3).to(device)
    for view in (values.conj(), values.conj().imag, values[:1].expand(2, 3)):
        expected = torch.cat([view, torch.zeros_like(view)])
        assert torch.equal(ops.expand_buffer(view, [4, 3]), expected)
        assert torch.equal(ops.expand_buffer(view, [4, 3], out=torch.ones_like(expected)), expected)
        assert torch.equal(ops.combine_embeddings([view, view]), torch.cat([view, view]))
        dst = torch.zeros_like(expected)
        ops.copy_buffer(view, dst)
        assert torch.equal(dst, expected)


@pytest.mark.parametrize("made_in_inference", [False, True])
@pytest.mark.parametrize("grown_in_inference", [False, True])
def test_inference_mode(device, made_in_inference, grown_in_inference):
    with torch.inference_mode(made_in_inference):
        src, out = torch.ones(2, 2, device=device), torch.ones(2, 3, device=device)
    with torch.inference_mode(grown_in_inference):
        grown = ops.expand_buffer(src, [2, 3])
        ops.expand_buffer(src, [2, 3], out=out)
        grown[:, 2] += 0  # Whoever grows a cache writes to it next.
    assert grown.tolist() == out.tolist() == [[1, 1, 0], [1, 1, 0]]


@pytest.mark.release
def test_more_than_2_to_the_31_bytes(device):
    width = 2**30 + 2**12
    src = torch.zeros(2, width, dtype=torch.uint8, device=device)
    src[:, -1] = torch.tensor([1, 2])
    grown = ops.expand_buffer(src, [2, width + 16])
    assert grown[:, -17:].tolist() == [[1] + [0] * 16, [2] + [0] * 16]
    ops.copy_buffer(src, grown, 0, 32)
    assert grown[1, -1] == 2
    ops.copy_buffer(src, grown, 2 * width - 1, 2 * width + 30, 1)
    assert grown[1, -3:].tolist() == [0, 2, 2]
    del grown
    assert ops.combine_embeddings([src.view(2, -1, 16), src.new_ones(2, 1, 16)])[1, -2:, -1].tolist() == [
        2,
        1,
    ]


@pytest.mark.cuda
def test_ops_follow_the_current_stream(card):
    src = torch.zeros(4, 1024, device=card)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        grown = ops.expand_buffer(src.fill_(1), [4, 2048])
        assert grown.sum().item() == src.numel()


def test_combine_reads_an_iterator_once():
    items = [torch.randn(2, 3), torch.randn(1, 3)]
    assert torch.equal(ops.combine_embeddings(iter(items)), torch.cat(items))
