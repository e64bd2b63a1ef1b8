"""Every backend refuses the same arguments with the same error, and writes nothing."""

import pytest
import torch

from torch_lm_utils import ops

BAD_SHAPES = [
    ([2, 3], "rank differs"),
    ([2, 3, 4, 1], "rank differs"),
    ([3, 4, 4], "more than one axis"),
    ([1, 9, 4], "more than one axis"),
    ([2, 2, 4], "axis 1 would shrink"),
    ([2, -1, 4], "axis 1 would shrink"),
    ([2, 3, 4], "no axis grows"),
]


@pytest.mark.parametrize(("shape", "message"), BAD_SHAPES)
def test_expand_refuses_a_shape(device, shape, message):
    for place in (device, "meta"):
        with pytest.raises(ValueError, match=message):
            ops.expand_buffer(torch.ones(2, 3, 4, device=place), shape)


def test_expand_refuses_an_out(device):
    src, memory = torch.ones(2, 2, device=device), torch.full((6,), 7.0, device=device)
    for out, message in [
        (memory.view(3, 2), r"out must be \[2, 3\]"),
        (memory.view(2, 3).view(torch.int32), "torch.int32"),
        (memory.view(3, 2).T, "contiguous"),
        (memory.view(2, 3).to("meta"), "on meta"),
        (memory.view(2, 3).requires_grad_(), "out requires a gradient"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.expand_buffer(src, [2, 3], out=out)
    with pytest.raises(ValueError, match="src requires a gradient"):
        ops.expand_buffer(src.requires_grad_(), [2, 3], out=memory.view(2, 3))
    assert memory.eq(7).all()


@pytest.mark.parametrize("copy", [ops.copy_buffer, torch.ops.torch_lm_utils.copy_buffer])
def test_copy_refuses_a_range(device, copy):
    src, dst = torch.ones(4, device=device), torch.zeros(3, device=device)
    for arguments, message in [
        ((), "16 bytes from offset 0 overrun dst, which has 12"),
        ((-1, 0, 1), "src_offset -1 is outside"),
        ((17, 0, -1), "src_offset 17 is outside"),
        ((0, -1, 1), "dst_offset -1 is outside"),
        ((0, 13, 0), "dst_offset 13 is outside"),
        ((9, 0, 8), "overrun src"),
        ((0, 5, 8), "overrun dst"),
        ((0, 0, -2), "size must be"),
        ((1, 1, 2**63 - 1), "overrun src"),
        ((2**63 - 1, 0, 2), "outside src"),
    ]:
        with pytest.raises(ValueError, match=message):
            copy(src, dst, *arguments)
    assert not dst.any()


def test_copy_refuses_a_size_past_64_bits():
    with pytest.raises(ValueError, match="overrun src"):
        ops.copy_buffer(torch.ones(4), torch.ones(4), size=2**64)


def test_copy_refuses_a_destination(device):
    src, dst = torch.ones(1, device=device), torch.zeros(2, 2, dtype=torch.complex64, device=device)
    for bad, message in [(dst.T, "contiguous"), (dst.conj(), "conjugated"), (dst.to("meta"), "no bytes")]:
        with pytest.raises(ValueError, match=message):
            torch.ops.torch_lm_utils.copy_buffer(src, bad)
    assert not dst.any()


def test_combine_names_the_item_that_disagrees(device):
    good = torch.ones(2, 3, 4, device=device)
    for bad in (good[:1], good[..., :3], good[0], good[None], good[0, 0], good.half(), good.to("meta")):
        with pytest.raises(ValueError, match="item 2"):
            ops.combine_embeddings([good, good, bad])
    with pytest.raises(ValueError, match="empty"):
        ops.combine_embeddings([])


def test_a_sparse_tensor_is_refused():
    dense, sparse = torch.ones(2, 2), torch.ones(2, 2).to_sparse()
    with pytest.raises(ValueError, match="src must be a dense"):
        ops.expand_buffer(sparse, [2, 3])
    with pytest.raises(ValueError, match="dst must be a dense"):
        ops.copy_buffer(dense, sparse)
    with pytest.raises(ValueError, match="item 1 must be a dense"):
        ops.combine_embeddings([dense, sparse])


def test_only_tensors_are_taken():
    tensor = torch.ones(1, 1)
    for call in (
        lambda: ops.expand_buffer([[1.0]], [1, 2]),
        lambda: ops.expand_buffer(tensor, [1, 2], out=[[0.0, 0.0]]),
        lambda: ops.copy_buffer(tensor, [0.0]),
        lambda: ops.combine_embeddings([tensor, [[1.0]]]),
    ):
        with pytest.raises(TypeError, match="expected a tensor, but got list"):
            call()
