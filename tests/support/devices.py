"""Stand-ins for a GPU, which catch what they can of the mistakes that only one would show."""

import gc
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


class Calls(TorchDispatchMode):
    """Logs `(operator, args, kwargs, result)` of each call."""

    def __init__(self):
        super().__init__()
        self.log = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator is not torch.ops.prim.device.default:  # How a fake tensor answers `.device`.
            self.log.append((operator, args, kwargs or {}, result))
        return result

    def crossings(self):
        """The tensors that were copied to or from the host, or made from Python's values."""
        found = []
        for operator, args, _, result in self.log:
            given = _tensors(args)
            if operator is aten.lift_fresh.default or len({t.is_cpu for t in given + _tensors(result)}) > 1:
                found.append(given[-1])
        return found


@contextmanager
def fake_devices():
    """Tensors on "cuda" and "mps" have no values: reading one raises, and so does mixing devices."""
    with FakeTensorMode(allow_non_fake_inputs=True), _WithoutDeviceGuards():
        yield


class _WithoutDeviceGuards(TorchFunctionMode):
    """A few of `Tensor`'s methods select the device first, which a build for the CPU cannot do."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "copy_":
            return aten.copy_.default(*args, **kwargs)
        if name == "to":
            options = {key: value for key, value in kwargs.items() if key != "copy"}
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **options)
            if device is not None and device.type != args[0].device.type:
                return aten._to_copy.default(args[0], device=device, dtype=dtype)
        if name not in ("__getitem__", "__setitem__", "contiguous"):
            return function(*args, **kwargs)
        fakes = [tensor for tensor in _tensors(args) if isinstance(tensor, FakeTensor) and not tensor.is_cpu]
        devices = [fake.device for fake in fakes]
        for fake in fakes:
            fake.fake_device = torch.device("meta")
        result = function(*args, **kwargs)
        for fake, device in [
            *zip(fakes, devices, strict=True),
            *zip(_tensors(result), devices, strict=False),
        ]:
            fake.fake_device = device
        return result


class _Graph:
    """As a CUDA graph does, it repeats the same calls, with the same numbers, on the same memory."""

    def replay(self):
        with torch.inference_mode():
            for operator, args, kwargs, result in self.log:
                if not operator.is_view or operator is aten.to.dtype or operator is aten.reshape.default:
                    again = operator(*args, **kwargs)
                    for old, new in zip(_tensors(result), _tensors(again), strict=True):
                        old.copy_(new)


@contextmanager
def _capture(graph, **_):
    assert not torch.is_inference_mode_enabled(), "a capture would make torch's own state inference tensors"
    assert not gc.isenabled(), "a collection could free another graph during the capture"
    with Calls() as calls:
        yield
    assert not calls.crossings(), "a capture cannot copy to or from the host"
    assert not any(call[0] in (aten.item.default, aten._local_scalar_dense.default) for call in calls.log)
    graph.log = calls.log


def record_graphs(monkeypatch):
    """Make `torch.cuda`'s graphs and streams work on any tensors."""
    stream = SimpleNamespace(wait_stream=lambda other: None)
    monkeypatch.setattr("torch_lm_utils.decoder.backends.cuda_graphs._capture_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", _Graph)
    monkeypatch.setattr(torch.cuda, "graph", _capture)


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
