"""Replayed decode steps: on a card, and on the CPU with a recorder in the place of CUDA's graphs."""

import gc
import random
import weakref

import pytest
import torch

import torch_lm_utils as tlu
from support.chunks import one_shot, random_rows, random_walk, run_all
from support.devices import record_graphs
from support.parity import EXACT, assert_close
from support.tiny import DENSE_FAMILIES, reference_logits
from torch_lm_utils.decoder.backends.cuda_graphs import GraphBackend

IDS = [(7 * i) % 131 for i in range(150)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def load(request, monkeypatch):
    if request.param == "cuda":
        return lambda folder, **options: tlu.load_model(folder, device="cuda", cuda_graphs=True, **options)
    record_graphs(monkeypatch)

    def on_cpu(folder, **options):
        with monkeypatch.context() as patch:
            patch.setattr("torch_lm_utils.runtime.loading.TorchBackend", GraphBackend)
            return tlu.load_model(folder, backend="torch", **options)

    return on_cpu


@pytest.fixture
def graphs(load, monkeypatch):
    """A weak reference to each graph that has been made."""
    made, make = [], torch.cuda.CUDAGraph

    def counted():
        made.append(weakref.ref(graph := make()))
        return graph

    monkeypatch.setattr(torch.cuda, "CUDAGraph", counted)
    return made


def alive(graphs):
    return [graph() is not None for graph in graphs]


def decode(session, ids):
    return torch.stack([session.feed([token]) for token in ids])


@pytest.mark.parametrize("family", DENSE_FAMILIES)
def test_one_graph_decodes_past_the_window(saved, load, graphs, family):
    oracle, folder = saved(family)
    session = load(folder).session(cache_dtype=torch.float32)
    session.feed(IDS[:5])
    assert_close(decode(session, IDS[5:14]), reference_logits(oracle, IDS[:14])[5:])
    assert alive(graphs) == [True]


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_the_fixed_step_equals_the_ordinary_one(saved, load, quantize):
    fixed = load(saved()[1], quantize=quantize)
    ordinary = tlu.load_model(saved()[1], quantize=quantize, backend="torch", device=fixed.device)
    found, expected = (
        decode(each, IDS[:6]) for each in (fixed.session(chunks=2, **EXACT), ordinary.session(**EXACT))
    )
    assert_close(found, expected)


def test_a_grown_cache_or_another_adapter_gets_a_new_graph(saved, adapted, load, graphs):
    (oracle, folder), (adapted_oracle, adapter) = saved(), adapted()
    session = load(folder).session(cache_dtype=torch.float32)
    session.feed(IDS[:126])
    assert_close(decode(session, IDS[126:131]), reference_logits(oracle, IDS[:131])[126:])
    assert alive(graphs) == [False, True]
    session.set_adapter(adapter)
    assert_close(decode(session, IDS[131:135]), reference_logits(adapted_oracle, IDS[:135])[131:])
    assert alive(graphs) == [False, False, True]


def test_a_fork_has_its_own_graph_and_each_goes_with_its_session(saved, load, graphs):
    oracle, folder = saved()
    session = load(folder).session(cache_dtype=torch.float32)
    with torch.inference_mode():
        decode(session, IDS[:2])
    fork = session.fork()
    assert_close(decode(fork, [1, 2]), reference_logits(oracle, [*IDS[:2], 1, 2])[2:])
    assert_close(decode(session, IDS[2:4]), reference_logits(oracle, IDS[:4])[2:])
    gc.disable()
    try:
        del session
        assert alive(graphs) == [False, True]
    finally:
        gc.enable()


def test_a_batch_of_generations_is_freed_without_the_garbage_collector(saved, load, graphs):
    model = load(saved()[1])
    gc.disable()
    try:
        short, long = model.generate_batch(
            [model.session(max_length=3, **EXACT), model.session(**EXACT)], [[5, 6], [7]], max_new_tokens=4
        )
        assert (len(short.token_ids), len(long.token_ids)) == (1, 4)
        assert alive(graphs) == [True]
        del short, long
        assert alive(graphs) == [False]
    finally:
        gc.enable()


def test_a_mixture_of_experts_is_refused(saved, load):
    with pytest.raises(tlu.UnsupportedError, match="cannot replay a mixture of experts"):
        load(saved("granitemoe")[1])


def test_nan_left_by_a_rollback_is_harmless(saved, load):
    (oracle, folder), rows = saved(), random_rows(4)
    chunk = load(folder).chunk(range(2), token_batch=1, cache_length=8, cache_dtype=torch.float32)
    first = run_all(chunk, rows[:2])
    run_all(chunk, rows * torch.nan)
    chunk.rollback(4)
    assert_close(torch.cat([first, run_all(chunk, rows[2:])]), one_shot(oracle, range(2), rows, 8))


def test_a_cache_that_has_slid_can_start_again(saved, load):
    (oracle, folder), rows = saved(), random_rows(132)
    chunk = load(folder).chunk(range(1), token_batch=127, cache_length=3, cache_dtype=torch.float32)
    expected = one_shot(oracle, range(1), rows, 3)
    chunk.run(rows[:127])
    chunk.set_token_batch(1)
    assert_close(run_all(chunk, rows[127:]), expected[127:])
    chunk.reset()
    assert_close(run_all(chunk, rows[:5]), expected[:5])


def test_any_sequence_of_calls_matches_a_one_shot_pass(saved, load):
    oracle, folder = saved("gemma3_text")
    chunk = load(folder).chunk(range(1, 3), token_batch=1, cache_length=12, cache_dtype=torch.float32)
    random_walk(chunk, oracle, random.Random(1), [1, 1, 30], steps=100)


def test_graphs_need_a_card(saved):
    with pytest.raises(tlu.UnsupportedError, match="cuda_graphs=True needs device='cuda'"):
        tlu.load_model(saved()[1], cuda_graphs=True)
