"""Updates to fused weights on models that have the projections apart, and the reverse."""

from copy import deepcopy

import peft
import pytest
import torch

import torch_lm_utils as tlu
from support.tiny import reference_logits, save_tiny, tiny_model
from torch_lm_utils.lora.matching import Target, match
from torch_lm_utils.lora.update import Update

IDS = list(range(0, 131, 7))
# Each of torchtune's names, with the fused module and the rows that it stands for in the tiny Phi.
ROWS = {
    "attn.q_proj": ("self_attn.qkv_proj", slice(0, 120)),
    "attn.k_proj": ("self_attn.qkv_proj", slice(120, 160)),
    "attn.v_proj": ("self_attn.qkv_proj", slice(160, 200)),
    "attn.output_proj": ("self_attn.o_proj", slice(0, 54)),
    "mlp.w1": ("mlp.gate_up_proj", slice(0, 86)),
    "mlp.w3": ("mlp.gate_up_proj", slice(86, 172)),
}
SUBSETS = [list(ROWS), ["attn.q_proj", "mlp.w3"], ["attn.v_proj", "attn.output_proj"]]


@pytest.fixture(scope="module")
def phi():
    return tiny_model("phi3", num_hidden_layers=2)


@torch.no_grad()
def split_lora(model, names, *, dora=False):
    """torchtune's adapter on some of Phi's projections, and a copy of `model` with those rows changed."""
    torch.manual_seed(0)
    state, expected = {}, deepcopy(model)
    for index, layer in enumerate(expected.model.layers):
        for rank, name in enumerate(names, 2):
            rows = layer.get_submodule(ROWS[name][0]).weight[ROWS[name][1]]
            a, b = 0.1 * torch.randn(rank, rows.shape[1]), 0.1 * torch.randn(len(rows), rank)
            state |= {f"layers.{index}.{name}.lora_a.weight": a, f"layers.{index}.{name}.lora_b.weight": b}
            rows += 1.5 * b @ a
            if dora:
                magnitude = state[f"layers.{index}.{name}.magnitude"] = 0.5 + torch.rand(len(rows))
                rows *= (magnitude / rows.norm(dim=1))[:, None]
    return tlu.load_adapter(state, lora_scaling=1.5, config=model.config), expected


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("names", SUBSETS)
def test_split_projections_bind_to_phi(names, dora, phi, tmp_path, assert_acts_like):
    adapter, expected = split_lora(phi, names, dora=dora)
    assert_acts_like(adapter, phi, expected)
    session = tlu.load_model(save_tiny(phi, tmp_path)).session(adapter=adapter, cache_dtype=torch.float32)
    for logits in (
        session.feed(IDS, all_logits=True),
        reference_logits(tlu.merge(deepcopy(phi), adapter), IDS),
    ):
        torch.testing.assert_close(logits, reference_logits(expected, IDS), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("names", "dora"), [*((names, False) for names in SUBSETS), (list(ROWS), True)])
def test_peft_loads_phi_s_split_projections(names, dora, phi, tmp_path, assert_acts_like):
    adapter, expected = split_lora(phi, names, dora=dora)
    adapter.save(tmp_path)
    logits = reference_logits(peft.PeftModel.from_pretrained(deepcopy(phi), tmp_path), IDS)
    torch.testing.assert_close(logits, reference_logits(expected, IDS), atol=1e-4, rtol=0)
    if not dora:
        adapter.save(tmp_path / "a.gguf", "gguf")
        assert_acts_like(tlu.load_adapter(tmp_path / "a.gguf"), phi, expected)
        assert_acts_like(tlu.load_adapter(tmp_path).scaled(0.25) + adapter.scaled(0.75), phi, expected)


def test_dora_on_part_of_a_fused_weight_is_not_written(phi, tmp_path):
    with pytest.raises(tlu.AdapterError, match="all projections have DoRA or none"):
        split_lora(phi, ["attn.q_proj"], dora=True)[0].save(tmp_path)


def test_projections_of_another_size_are_named(phi):
    adapter, _ = split_lora(phi, list(ROWS))
    with pytest.raises(tlu.AdapterError, match=r"shape \[240, 54\] has no place for .*k_proj \[40, 54\]"):
        tlu.attach(tiny_model("phi3", num_hidden_layers=2, num_key_value_heads=3), adapter)


def test_stacked_experts_are_split_into_views():
    torch.manual_seed(0)
    a, b, block = torch.randn(3, 2, 5), torch.randn(3, 8, 2), "model.layers.0.mlp.experts"
    adapter = tlu.Adapter({f"{block}.gate_up_proj": Update(a, b, 1.5)})
    targets = {
        f"{block}.{e}.{name}_proj": Target("linear", (4, 5)) for e in range(3) for name in ("gate", "up")
    }
    updates = match(adapter, targets)
    assert updates.keys() == targets.keys()
    for expert in range(3):
        gate, up = updates[f"{block}.{expert}.gate_proj"], updates[f"{block}.{expert}.up_proj"]
        assert up.a.data_ptr() == gate.a.data_ptr() == a[expert].data_ptr()
        assert up.b.data_ptr() == b[expert, 4:].data_ptr()
        torch.testing.assert_close(up.scale * up.b @ up.a, 1.5 * (b @ a)[expert, 4:])
    with pytest.raises(tlu.AdapterError, match="3 experts of 5 -> 8 features in the adapter and 2 experts"):
        match(adapter, dict(list(targets.items())[:4]))
