"""Mixtures of experts: layouts on disk, quantising, adapters, and which weights a step reads."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import torch_lm_utils as tlu
from support.adapters import EXPERTS_AND_ROUTERS, older_expert_adapter, peft_adapter
from support.parity import EXACT, assert_close, dequantized, edit_json, edit_safetensors, mean_kl, random_ids
from support.tiny import EAGER, reference_logits, save_tiny, tiny_model

IDS = random_ids(40)


@pytest.fixture(scope="module", params=["granitemoe", "qwen3_moe"])
def saved(request, tmp_path_factory):
    oracle = tiny_model(request.param)
    return oracle, save_tiny(oracle, tmp_path_factory.mktemp(request.param), dtype=torch.bfloat16)


def logits_of(model, adapter=None):
    """A prompt, a few tokens, and single ones."""
    session = model.session(adapter=adapter, **EXACT)
    steps = torch.tensor(IDS).split([30, 6, 1, 1, 1, 1])
    return torch.cat([session.feed(ids, all_logits=True) for ids in steps])


def reloaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **EAGER)


def expert_lora(oracle, folder, **settings):
    adapted = peft_adapter(oracle, folder, target_parameters=EXPERTS_AND_ROUTERS, **settings)
    return tlu.load_adapter(folder), adapted


@pytest.mark.parametrize("layout", ["the family's", "fused", "one by one"])
def test_every_layout_on_disk_gives_the_same_model(saved, target, layout, tmp_path):
    oracle, folder = saved
    tensors = load_file(folder / "model.safetensors") if layout == "the family's" else oracle.state_dict()
    for name in [name for name in tensors if layout == "one by one" and ".experts." in name]:
        block, stacked = name.rsplit(".", 1)
        parts = ["gate_proj", "up_proj"] if stacked == "gate_up_proj" else ["down_proj"]
        for expert, weight in enumerate(tensors.pop(name)):
            pieces = zip(parts, weight.chunk(len(parts)), strict=True)
            tensors |= {f"{block}.{expert}.{part}.weight": piece for part, piece in pieces}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    oracle.config.save_pretrained(tmp_path)
    assert_close(logits_of(tlu.load_model(tmp_path, **target)), reference_logits(oracle, IDS))


@pytest.mark.parametrize(
    "settings", [{"norm_topk_prob": True}, {"num_experts_per_tok": 7}, {"num_experts": 70}]
)
def test_other_routers(target, settings, tmp_path):
    oracle = tiny_model("qwen3_moe", num_hidden_layers=2, **settings)
    model = tlu.load_model(save_tiny(oracle, tmp_path), **target)
    assert_close(logits_of(model), reference_logits(oracle, IDS))


def test_a_long_prompt_gives_an_expert_more_tokens_than_one_task_takes(target, tmp_path):
    oracle, ids = tiny_model("granitemoe", num_hidden_layers=2, max_position_embeddings=900), random_ids(900)
    session = tlu.load_model(save_tiny(oracle, tmp_path), **target).session(token_batch=900, **EXACT)
    assert_close(session.feed(ids, all_logits=True), reference_logits(oracle, ids))


def test_a_save_has_the_tensors_that_transformers_wrote(saved, tmp_path):
    _, folder = saved
    tlu.load_model(folder).save(tmp_path)
    ours, theirs = (load_file(each / "model.safetensors") for each in (tmp_path, folder))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_quantised_experts_are_saved_and_routers_stay_in_float(saved, target, kind, tmp_path):
    oracle, folder = saved
    tlu.load_model(folder, quantize=kind).save(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    floats = [name for name, tensor in stored.items() if name.endswith(".weight") and tensor.ndim == 2]
    assert floats and all(name.endswith((".router.weight", ".gate.weight")) for name in floats)

    logits, expected = (
        logits_of(tlu.load_model(tmp_path, **target)),
        reference_logits(dequantized(oracle, tmp_path), IDS),
    )
    if target.get("backend") == "native":  # It rounds activations too, which can tip a router's choice.
        share = {"int8": 2, "int4": 0.1}[kind]
        ours = torch.tensor(list(map(mean_kl, logits, expected)))
        assert (
            ours.median()
            < share * torch.tensor(list(map(mean_kl, expected, reference_logits(oracle, IDS)))).median()
        )
    else:
        assert_close(logits, expected)


def test_a_quantised_file_with_another_width_of_experts_is_refused(tmp_path):
    tlu.load_model(save_tiny(tiny_model("qwen3_moe"), tmp_path), quantize="int8").save(
        tmp_path, overwrite=True
    )
    edit_json(tmp_path / "config.json", moe_intermediate_size=40)
    with pytest.raises(tlu.FormatError, match="expert_size=38"):
        tlu.load_model(tmp_path)


@pytest.mark.parametrize(("count", "message"), [(6, r"is \[7, 54\], not \[6, 54\]"), (8, r"not \[8, 54\]")])
def test_another_number_of_experts_is_refused(count, message, tmp_path):
    save_tiny(tiny_model("qwen3_moe"), tmp_path)
    edit_json(tmp_path / "config.json", num_experts=count, num_local_experts=count)
    with pytest.raises(tlu.FormatError, match=message):
        tlu.load_model(tmp_path)


def test_idle_experts_are_not_read(target, tmp_path):
    oracle, chosen = tiny_model("qwen3_moe", num_hidden_layers=1, num_experts=20, mlp_only_layers=[]), []
    save_tiny(oracle, tmp_path)
    oracle.model.layers[0].mlp.gate.register_forward_hook(
        lambda _, __, out: chosen.extend(out[2].flatten().tolist())
    )
    expected = reference_logits(oracle, IDS[:3])
    idle = {
        name: torch.full_like(tensor, torch.nan)
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
        if ".experts." in name and int(name.split(".")[5]) not in chosen
    }
    assert len(idle) >= 3 * 11
    edit_safetensors(tmp_path / "model.safetensors", idle)
    assert_close(tlu.load_model(tmp_path, **target).session(**EXACT).feed(IDS[:3], all_logits=True), expected)


def test_nan_rows_pick_experts_that_exist_and_trouble_no_other_session(saved, target):
    oracle, folder = saved
    model = tlu.load_model(folder, **target)
    sessions = [model.session(**EXACT), model.session(**EXACT)]
    logits = model.feed_batch(sessions, [torch.full((3, 54), torch.nan), IDS])
    assert logits[0].isnan().all()
    assert_close(logits[1], reference_logits(oracle, IDS)[-1])


def test_a_batch_gives_each_session_its_own_experts_adapter(saved, target, tmp_path):
    oracle, folder = saved
    tunes = [(None, oracle), *(expert_lora(oracle, tmp_path / str(r), r=r, seed=r) for r in (3, 17))] * 2
    model = tlu.load_model(folder, **target)
    sessions = [model.session(adapter=adapter, **EXACT) for adapter, _ in tunes]
    for counts in ([9, 1, 20, 2, 5, 1], [1] * 6):
        logits = model.feed_batch(sessions, [random_ids(count, i) for i, count in enumerate(counts)])
        expected = [
            reference_logits(own, each.tokens)[-1] for (_, own), each in zip(tunes, sessions, strict=True)
        ]
        assert_close(logits, torch.stack(expected))


def test_rollback_swap_and_a_saved_session(saved, target, tmp_path):
    oracle, folder = saved
    model, (adapter, adapted) = tlu.load_model(folder, **target), expert_lora(oracle, tmp_path)
    session = model.session(chunks=3, **EXACT)
    session.feed(IDS[:20] + random_ids(9, seed=1))
    session.rollback(9)
    session.set_adapter(adapter)
    session.save(tmp_path / "session")
    restored = model.restore(tmp_path / "session", adapter=adapter)
    assert_close(restored.feed(IDS[20:]), reference_logits(adapted, IDS)[-1])


@pytest.mark.parametrize("naming", ["parameters", "older"])
def test_lora_on_experts_applies_merges_and_saves(saved, target, naming, tmp_path):
    oracle, folder = saved[0], save_tiny(saved[0], tmp_path / "float32")
    make = older_expert_adapter if naming == "older" else lambda *both: expert_lora(*both)[1]
    (tmp_path / "adapter").mkdir()
    expected = reference_logits(make(oracle, tmp_path / "adapter"), IDS)
    model, adapter = tlu.load_model(folder, **target), tlu.load_adapter(tmp_path / "adapter")
    assert_close(logits_of(model, adapter), expected)
    model.merged(adapter).save(tmp_path / "merged")
    assert_close(logits_of(tlu.load_model(tmp_path / "merged", **target)), expected)
    assert_close(reference_logits(reloaded(tmp_path / "merged"), IDS), expected)


def test_a_filter_leaves_the_experts_lora_out(saved, tmp_path):
    oracle, folder = saved
    adapter, adapted = expert_lora(oracle, tmp_path)
    for name, parameter in adapted.named_parameters():
        if ".experts." in name and "lora_B" in name:
            parameter.data.zero_()
    logits = logits_of(tlu.load_model(folder), adapter.filter(exclude="experts"))
    assert_close(logits, reference_logits(adapted, IDS))


def test_lora_on_quantised_experts(saved, tmp_path):
    oracle, folder = saved
    tlu.load_model(folder, quantize="int4").save(tmp_path / "int4")
    adapter, adapted = expert_lora(dequantized(oracle, tmp_path / "int4"), tmp_path / "adapter")
    expected = reference_logits(adapted, IDS)
    assert_close(logits_of(tlu.load_model(tmp_path / "int4", backend="torch"), adapter), expected)
    errors = (logits_of(tlu.load_model(tmp_path / "int4", backend="native"), adapter) - expected).abs()
    assert errors.median() < 0.1 * (reference_logits(oracle, IDS) - expected).abs().median()


def test_export_is_refused_by_name_but_dense_layers_export(tmp_path):
    model = tlu.load_model(save_tiny(tiny_model("qwen3_moe"), tmp_path))
    with pytest.raises(tlu.UnsupportedError, match="mixture of experts"):
        model.chunk(range(2), token_batch=2, cache_length=4).export()
    assert model.chunk(range(1, 2), token_batch=2, cache_length=4).export().graph_signature.user_inputs
