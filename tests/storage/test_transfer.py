import pytest
import torch
from safetensors.torch import load_file

import torch_lm_utils as tlu
from support.stored import assert_same, awkward_tensors, bits
from torch_lm_utils.storage import transfer

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(transfer, "BLOCK_BYTES", 20)


def test_blocks_are_bounded_and_join_to_the_whole():
    for name, tensor in awkward_tensors().items():
        blocks = [bytes(block) for block in transfer.byte_blocks(tensor)]
        assert all(len(block) <= 20 for block in blocks)
        assert b"".join(blocks) == bits(tensor)[2], name


def test_a_copy_in_blocks_equals_its_source():
    copies = {name: torch.empty(each.shape, dtype=each.dtype) for name, each in awkward_tensors().items()}
    for name, tensor in awkward_tensors().items():
        transfer.copy_blocks(tensor, copies[name])
    assert_same(copies, awkward_tensors())


def test_a_tensor_is_copied_only_to_another_device():
    tensor = torch.ones(7, 3)
    assert transfer.to_device(tensor, "cpu") is tensor
    moved = transfer.to_device(tensor, "meta")
    assert moved.is_meta and moved.shape == tensor.shape


@pytest.mark.cuda
@needs_cuda
def test_tensors_go_to_a_gpu_and_are_saved_from_it(tmp_path):
    moved = {name: transfer.to_device(tensor, "cuda") for name, tensor in awkward_tensors().items()}
    assert all(tensor.is_cuda and transfer.to_device(tensor, "cuda") is tensor for tensor in moved.values())
    tlu.save_tensors(moved, tmp_path / "model.safetensors")
    assert_same(load_file(tmp_path / "model.safetensors"), awkward_tensors())

    tlu.external.save(moved, tmp_path / "model.json")
    assert_same(tlu.external.load(tmp_path / "model.json", device="cuda"), awkward_tensors())
    (tmp_path / "raw").write_bytes(bytes(range(99)))
    out = torch.zeros(99, dtype=torch.uint8, device="cuda")
    tlu.external.read({"dtype": "U8", "shape": [99], "location": "raw"}, base=tmp_path, out=out)
    assert out.tolist() == list(range(99))
