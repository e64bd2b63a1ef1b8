"""Wrong tensors passed straight to the native module raise, and never reach a kernel."""

import ctypes

import pytest
import torch
from torch.utils.dlpack import to_dlpack

from torch_lm_utils import native

pytestmark = pytest.mark.skipif(native.module is None, reason="no native module")
needs_cuda_build = pytest.mark.skipif(
    not getattr(native.module, "cuda_version", None), reason="no CUDA build"
)
REFUSED = (TypeError, ValueError)
NO_SUCH_CARD = 999


def on_card(tensor, index=NO_SUCH_CARD):
    """A DLPack capsule that claims to be on a card that does not exist, so that the checks run anywhere."""
    if not torch.is_tensor(tensor):
        return tensor
    capsule = to_dlpack(tensor)
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    header = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    (ctypes.c_int32 * 2).from_address(header + ctypes.sizeof(ctypes.c_void_p))[:] = [2, index]
    return capsule


@needs_cuda_build
@pytest.mark.parametrize("bits", [None, 8, 4])
def test_cuda_matvec(bits):
    good = [torch.ones(2, 20), torch.ones(2, 40), torch.ones(20, 40).bfloat16(), None]
    if bits:
        good[2:] = torch.ones(2, 2, bits, 16, 4, dtype=torch.uint8), torch.ones(2, 2, 16).half()
    layout = [bits, 32, 0] if bits else []
    calls = [[torch.ones(9, 20), torch.ones(9, 40), *good[2:]], [*good[:3], None if bits else good[0].half()]]
    for index, tensor in enumerate(good[: 4 if bits else 3]):
        strided = tensor.mT.contiguous().mT
        shorter = [tensor.narrow(axis, 0, 1).contiguous() for axis in range(tensor.ndim)]
        elsewhere = [to_dlpack(tensor), on_card(tensor, 0)]
        for bad in (
            tensor.double(),
            tensor.short(),
            tensor[None],
            tensor.flatten()[0],
            strided,
            *shorter,
            *elsewhere,
        ):
            calls.append([*good[:index], bad, *good[index + 1 :]])
    for call in calls:
        with pytest.raises(REFUSED):
            native.module.cuda_matvec(*map(on_card, call), None, layout, 0)
    with pytest.raises(RuntimeError, match="CUDA: "):
        native.module.cuda_matvec(*map(on_card, good), None, layout, 0)


@needs_cuda_build
def test_cuda_load_reports_a_missing_card():
    with pytest.raises(RuntimeError, match="CUDA: "):
        native.module.cuda_load(NO_SUCH_CARD)
