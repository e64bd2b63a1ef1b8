"""A GGUF file's matrices are read where they lie, until they have been repacked."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch

import torch_lm_utils as tlu
from support.gguf_files import gguf_model, write_gguf
from support.instruction_sets import SUPPORTED, forced
from support.matrices import native_rows, random_encoded
from support.parity import random_ids
from torch_lm_utils import native
from torch_lm_utils.quant import deferred, repacking
from torch_lm_utils.quant.encodings import ENCODINGS

STEPS = [random_ids(40), *([token] for token in random_ids(10, seed=1))]


@pytest.fixture(autouse=True)
def no_file_is_small(monkeypatch):
    monkeypatch.setattr(deferred, "_SMALL_BYTES", 0)


@pytest.fixture(scope="module", params=["llama", "granitemoe"])
def path(request, tmp_path_factory):
    return write_gguf(gguf_model(request.param), tmp_path_factory.mktemp("gguf") / "model.gguf", "Q8_0")


def logits_of(model, steps=STEPS):
    session = model.session()
    return torch.stack([session.feed(ids) for ids in steps])


@pytest.fixture(scope="module")
def expected(path):
    model = tlu.load_model(path)
    assert not model._engine.weights.backlog  # It is small, so it has been repacked.
    return logits_of(model)


def test_the_first_step_repacks_nothing_and_the_next_eight_all_with_the_same_bits(path, expected):
    with mock.patch.object(repacking, "_move_bits", side_effect=AssertionError):
        model = tlu.load_model(path)
        assert "Q8_0" in repr(model)
        session = model.session()
        logits = [session.feed(STEPS[0])]
    is_waiting = []
    for ids in STEPS[1:]:
        logits.append(session.feed(ids))
        is_waiting.append(bool(model._engine.weights.backlog))
    assert torch.equal(torch.stack(logits), expected)
    assert is_waiting[0] and not is_waiting[7]


@pytest.mark.parametrize("name", SUPPORTED)
def test_every_type_is_read_in_place(name):
    for kind in ENCODINGS:
        encoded, order = random_encoded(kind, 77, 512), torch.randperm(77)
        [matrix] = deferred.Backlog(()).take([replace(encoded, row_order=order)])
        linear = native.module.linear(matrix.handle(), None, None, 1.0, None, None)
        x, before, after = torch.randn(20, 512), torch.empty(20, 77), torch.empty(20, 77)
        with forced(name):
            assert torch.equal(native_rows(matrix, list(range(77))), encoded.dequantize()[order])
            native.kernels().project(2, linear, x, before)
            assert torch.equal(matrix.dequantize(), encoded.dequantize()[order])
            native.kernels().project(2, linear, x, after)
        assert torch.equal(before, after), kind


def test_threads_can_step_and_save_meanwhile(path, expected, tmp_path):
    model = tlu.load_model(path)
    with ThreadPoolExecutor(3) as threads:
        runs = [threads.submit(logits_of, model) for _ in range(3)]
        model.save(tmp_path / "saved")
    assert all(torch.equal(run.result(), expected) for run in runs)
    assert torch.equal(logits_of(tlu.load_model(tmp_path / "saved")), expected)


def test_an_interrupted_part_is_repacked_later(path, expected):
    model = tlu.load_model(path)
    interrupted = mock.patch.object(deferred.Deferred, "settle", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        logits_of(model)
    assert torch.equal(logits_of(model), expected) and not model._engine.weights.backlog


def test_a_model_that_is_dropped_before_it_is_repacked_is_freed_at_once(path):
    model = tlu.load_model(path)
    backlog = weakref.ref(model._engine.weights.backlog)
    gc.disable()
    try:
        del model
        assert backlog() is None
    finally:
        gc.enable()
