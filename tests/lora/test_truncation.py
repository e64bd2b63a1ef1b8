"""`delta`, `norm`, division and `truncated`. The oracles are PEFT and the SVD of the whole product."""

import pytest
import torch
from torch.testing import assert_close

import torch_lm_utils as tlu
from support.adapters import EXPERTS_AND_ROUTERS, peft_adapter
from support.tiny import tiny_model


def nearest(matrix, rank):
    u, values, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    share = float(values[..., :rank].square().sum() / values.square().sum())
    return (u[..., :rank] * values[..., None, :rank] @ vh[..., :rank, :]).float(), share


def test_delta_and_norm_are_those_of_peft_s_change(trained):
    adapter = tlu.load_adapter(trained[0])
    for row, (path, update) in zip(adapter._summary().rows, adapter.items(), strict=True):
        expected = trained[1].base_model.model.get_submodule(path).get_delta_weight("default").detach()
        assert_close(update.delta(), expected)
        assert_close((adapter.filter(path) / -4)[path].delta(), expected / -4)
        assert float(row[5]) == pytest.approx(float(expected.norm()), rel=1e-3)


@pytest.mark.parametrize("rank", [1, 3])
def test_truncation_is_the_svd_of_the_product(rank, tmp_path):
    settings = {"target_modules": ["embed_tokens", "q_proj"], "target_parameters": EXPERTS_AND_ROUTERS}
    peft_adapter(tiny_model("qwen3_moe", num_hidden_layers=1), tmp_path, **settings)
    adapter = tlu.load_adapter(tmp_path).requires_grad_()
    smaller = adapter.truncated(rank)
    assert any(update.experts for update in smaller.values()) and smaller["model.embed_tokens"].embedding
    for path in [path for path in adapter if adapter[path].rank]:
        expected, share = nearest(adapter[path].delta().detach(), rank)
        assert smaller[path].rank == rank and not smaller[path].a.requires_grad
        assert_close(smaller[path].delta(), expected)
        assert smaller[path].kept == pytest.approx(share)
        assert smaller.truncated(1)[path].kept == pytest.approx(adapter.truncated(1)[path].kept)


def test_a_sum_of_one_adapter_with_itself_loses_nothing(llama, trained, assert_acts_like):
    adapter = tlu.load_adapter(trained[0])
    assert_acts_like(((adapter + adapter) / 2).truncated(4), llama, trained[1])
    assert not any(update.delta().any() for update in (0 * adapter).truncated(2).values())


def test_what_has_no_rank_stays(llama, tmp_path):
    peft_adapter(llama, tmp_path, use_dora=True, target_modules=["q_proj"], modules_to_save=["norm"])
    adapter, path = tlu.load_adapter(tmp_path), "model.layers.0.self_attn.q_proj"
    smaller, same = adapter.truncated(2), adapter.truncated(9)
    assert smaller[path].rank == 2 and smaller[path].magnitude.equal(adapter[path].magnitude)
    assert smaller["model.norm"].weight.equal(adapter["model.norm"].weight)
    assert same.fingerprint == adapter.fingerprint and same[path].a.data_ptr() != adapter[path].a.data_ptr()
    for name, message in ((path, "DoRA"), ("model.norm", "replaced weight")):
        with pytest.raises(tlu.AdapterError, match=message):
            adapter[name].delta()


def test_bad_ranks_and_divisors_are_refused(trained):
    adapter = tlu.load_adapter(trained[0])
    for call, error in (
        (lambda: adapter.truncated(0), ValueError),
        (lambda: adapter.truncated(0.5), TypeError),
        (lambda: adapter / 0, ZeroDivisionError),
        (lambda: adapter / adapter, TypeError),
    ):
        with pytest.raises(error):
            call()
