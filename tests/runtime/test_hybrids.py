"""Qwen3.5, Gemma 4 and LFM against transformers: their forms, their files, their adapters and their media."""

import json
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

import torch_lm_utils as tlu
from support.adapters import peft_adapter
from support.parity import EXACT, assert_close, dequantized, edit_json, edit_safetensors, mean_kl, random_ids
from support.tiny import reference_logits, save_tiny, tiny_model

IDS = random_ids(40)
_EXPERTS = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 38}
_NO_PER_LAYER = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
FORMS = {
    "Qwen3.5": ("qwen3_5_text", {}),
    "Qwen3.5 with experts": ("qwen3_5_moe_text", {}),
    "Gemma 4 E2B": ("gemma4_text", {"num_hidden_layers": 6, "num_kv_shared_layers": 3}),
    "Gemma 4 31B": (
        "gemma4_text",
        {**_NO_PER_LAYER, "attention_k_eq_v": True, "num_global_key_value_heads": 3},
    ),
    "Gemma 4 26B-A4B": ("gemma4_text", {**_NO_PER_LAYER, **_EXPERTS, "attention_k_eq_v": True}),
    "Gemma 4 12B": ("gemma4_unified_text", {}),
    "LFM2": ("lfm2", {}),
    "LFM2 with experts": ("lfm2_moe", {}),
    "LFM3": ("lfm3", {}),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(form):
        oracle = tiny_model(FORMS[form][0], **FORMS[form][1])
        return oracle, save_tiny(oracle, tmp_path_factory.mktemp("model"), dtype=torch.bfloat16)

    return save


def logits_of(model, adapter=None, **options):
    """After a prompt, a few tokens, and single ones. The last token alone takes a shorter way than all."""
    session, rows = model.session(adapter=adapter, **EXACT, **options), []
    for ids in torch.tensor(IDS).split([30, 6, 1, 1, 1, 1]):
        last = session.fork().feed(ids)
        rows.append(session.feed(ids, all_logits=True))
        if "int8" in model._engine.weights.formats():
            assert mean_kl(last, rows[-1][-1]) < 1e-2
        else:
            assert_close(last, rows[-1][-1])
    return torch.cat(rows)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_matches_with_an_adapter_on_all_linear_layers(saved, form, target, tmp_path):
    oracle, folder = saved(form)
    model = tlu.load_model(folder, **target)
    assert_close(logits_of(model), reference_logits(oracle, IDS))
    expected, adapter = reference_logits(peft_adapter(oracle, tmp_path), IDS), tlu.load_adapter(tmp_path)
    for options in ({}, {"token_batch": 7, "chunks": model.config.num_hidden_layers}):
        assert_close(logits_of(model, adapter, **options), expected)

    sessions = [model.session(adapter=own, **EXACT) for own in (adapter, None, adapter)]
    model.feed_batch(sessions, [IDS[:9], IDS[:1], IDS[:30]])
    together = model.feed_batch(sessions, [IDS[9:10], IDS[1:20], IDS[30:33]])
    assert_close(together, torch.stack([expected[9], reference_logits(oracle, IDS)[19], expected[32]]))


@pytest.mark.parametrize("form", FORMS)
def test_a_save_has_the_tensors_that_transformers_wrote(saved, form, tmp_path):
    tlu.load_model(saved(form)[1]).save(tmp_path)
    ours, theirs = (load_file(each / "model.safetensors") for each in (tmp_path, saved(form)[1]))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_quantised_and_saved(saved, form, kind, target, tmp_path):
    oracle, folder = saved(form)
    tlu.load_model(folder, quantize=kind).save(tmp_path)
    logits, expected = (
        logits_of(tlu.load_model(tmp_path, **target)),
        reference_logits(dequantized(oracle, tmp_path), IDS),
    )
    if target.get("backend") != "native":
        return assert_close(logits, expected)
    # The kernels round activations too, which costs about as much as int8 weights do.
    ours, formats = (
        torch.tensor(list(map(mean_kl, *pair)))
        for pair in [(logits, expected), (expected, reference_logits(oracle, IDS))]
    )
    assert ours.median() < {"int8": 2, "int4": 0.1}[kind] * formats.median()


REAL_HEADS = {
    "qwen3_5_text": {
        "head_dim": 256,
        "rope_parameters": None,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "gemma4_text": {
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
    },
    "lfm2": {"head_dim": 64},
    "lfm3": {"head_dim": 128, "sliding_window": 256},
}


@pytest.mark.parametrize("family", REAL_HEADS)
def test_error_does_not_build_up_over_2000_tokens_with_the_real_head_sizes(family, target, tmp_path):
    sizes = {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
    }
    oracle, ids = (
        tiny_model(family, max_position_embeddings=2048, **sizes, **REAL_HEADS[family]),
        random_ids(2000),
    )
    session = tlu.load_model(save_tiny(oracle, tmp_path), **target).session(**EXACT)
    prefill = session.feed(ids[:1900], all_logits=True)
    decode = torch.stack([session.feed([token]) for token in ids[1900:]])
    assert_close(torch.cat([prefill, decode]), reference_logits(oracle, ids))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (
            "qwen3_5_text",
            {"linear_num_value_heads": 2, "linear_value_head_dim": 67, "linear_conv_kernel_dim": 2},
        ),
        ("lfm2", {"conv_bias": False, "block_auto_adjust_ff_dim": False, "conv_L_cache": 9}),
        ("lfm2", {"block_ffn_dim_multiplier": 1.5, "layer_types": ["conv"] * 4}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
        ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False}),
        ("gemma4_text", {"attention_bias": True, "use_double_wide_mlp": False, "attention_k_eq_v": True}),
    ],
)
def test_other_settings(family, settings, target, tmp_path):
    oracle = tiny_model(family, **settings)
    assert_close(
        logits_of(tlu.load_model(save_tiny(oracle, tmp_path), **target)), reference_logits(oracle, IDS)
    )


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        ("Qwen3.5", {"use_dora": True, "modules_to_save": ["conv1d"]}),
        (
            "Qwen3.5 with experts",
            {"target_modules": [], "target_parameters": ["gate_up_proj", "experts.down_proj", "gate.weight"]},
        ),
        (
            "LFM2 with experts",
            {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj", "gate.weight"]},
        ),
        (
            "Gemma 4 26B-A4B",
            {"target_modules": ["proj"], "target_parameters": ["gate_up_proj", "experts.down_proj"]},
        ),
        ("Gemma 4 E2B", {"target_modules": ["embed_tokens_per_layer", "per_layer_model_projection"]}),
        ("Gemma 4 E2B", {"vocab_size": 140, "modules_to_save": ["embed_tokens_per_layer"]}),
    ],
)
def test_other_adapters_apply_and_merge(saved, form, settings, target, tmp_path):
    oracle = saved(form)[0]
    model = tlu.load_model(save_tiny(oracle, tmp_path / "float32"), **target)
    expected = reference_logits(peft_adapter(oracle, tmp_path / "adapter", **settings), IDS)
    adapter = tlu.load_adapter(tmp_path / "adapter")
    assert_close(logits_of(model, adapter), expected)
    model.merged(adapter).save(tmp_path / "merged")
    assert_close(logits_of(tlu.load_model(tmp_path / "merged", **target)), expected)


def test_published_files_have_fields_and_tensors_that_transformers_does_not_write(tmp_path):
    def check(oracle, tensors=None, drop=(), **fields):
        folder = save_tiny(oracle, tmp_path / oracle.config.model_type)
        edit_safetensors(folder / "model.safetensors", tensors)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(
            json.dumps({name: config[name] for name in config if name not in drop} | fields)
        )
        assert_close(logits_of(tlu.load_model(folder)), reference_logits(oracle, IDS))

    check(
        tiny_model("qwen3_5_text"),
        {"mtp.layers.0.input_layernorm.weight": torch.ones(54)},
        ["layer_types"],
        full_attention_interval=3,
    )
    borrowed = {
        "model.layers.2.self_attn.k_proj.weight": torch.ones(40, 54),
        "model.layers.3.self_attn.k_norm.weight": torch.ones(28),
    }
    check(tiny_model("gemma4_text"), borrowed, ["per_layer_config"], global_head_dim=28)
    check(
        tiny_model("gemma4_unified_text"),
        None,
        ["per_layer_config"],
        global_head_dim=28,
        num_global_key_value_heads=1,
    )
    old = ["layer_types", "intermediate_size", "tie_word_embeddings"]
    check(
        tiny_model("lfm2", tie_word_embeddings=False),
        None,
        old,
        full_attn_idxs=[1],
        block_ff_dim=86,
        tie_embedding=False,
    )
    ropes = tiny_model("lfm3").config.rope_parameters
    ropes["full_attention"]["rope_type"] = "default"
    check(tiny_model("lfm3"), rope_parameters=ropes)


def test_lora_that_takes_no_part_or_has_an_older_name_is_accepted(saved, tmp_path):
    def with_lora(form, path, rows):
        generator = torch.Generator().manual_seed(0)
        shapes = {"A": (2, 54), "B": (rows, 2)}
        state = {
            f"model.layers.{path}.lora_{side}.weight": torch.randn(shapes[side], generator=generator)
            for side in "AB"
        }
        return logits_of(tlu.load_model(saved(form)[1]), tlu.load_adapter(state, lora_scaling=0.1))

    assert_close(
        with_lora("Gemma 4 E2B", "4.self_attn.v_proj", 40), reference_logits(saved("Gemma 4 E2B")[0], IDS)
    )
    assert_close(with_lora("LFM3", "1.self_attn.gate_proj", 6), with_lora("LFM3", "1.self_attn.g_proj", 6))
    expert = "1.feed_forward.experts.2."
    assert_close(
        with_lora("LFM2 with experts", f"{expert}w3", 38),
        with_lora("LFM2 with experts", f"{expert}up_proj", 38),
    )


@pytest.mark.parametrize(
    ("form", "fields", "message"),
    [
        ("Qwen3.5", {"linear_num_value_heads": 5}, "a multiple of linear_num_key_heads"),
        ("Qwen3.5", {"layer_types": ["conv"] * 4}, r"layer_types\[0\] is 'conv'"),
        ("Qwen3.5", {"linear_conv_kernel_dim": 65}, "limit of 64"),
        ("Gemma 4 E2B", {"num_kv_shared_layers": 5}, "a layer like layer 1 to borrow from"),
        ("Gemma 4 E2B", {"use_bidirectional_attention": "all"}, "Only causal models"),
        ("Gemma 4 E2B", {"per_layer_config": {"1": {"sliding_window": 3}}}, "may differ only in head_dim"),
        ("LFM2 with experts", {"layer_types": None}, "layer_types is missing"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_field(saved, form, fields, message, tmp_path):
    edit_json(save_tiny(saved(form)[0], tmp_path) / "config.json", **fields)
    with pytest.raises((tlu.FormatError, tlu.UnsupportedError), match=message):
        tlu.load_model(tmp_path)


def test_the_per_layer_table_is_neither_quantised_nor_read_beyond_the_tokens_rows(saved, target, tmp_path):
    oracle, name = saved("Gemma 4 E2B")[0], "model.embed_tokens_per_layer.weight"
    table = torch.full_like(oracle.state_dict()[name], torch.nan)
    table[IDS] = oracle.state_dict()[name][IDS]
    edit_safetensors(save_tiny(oracle, tmp_path) / "model.safetensors", {name: table})
    assert_close(logits_of(tlu.load_model(tmp_path, **target)), reference_logits(oracle, IDS))
    tlu.load_model(tmp_path, quantize="int4").save(tmp_path / "int4")
    assert load_file(tmp_path / "int4" / "model.safetensors")[name][IDS].equal(table[IDS])


def test_fed_embeddings_find_their_tokens_per_layer_embeddings(saved, target):
    oracle, folder = saved("Gemma 4 E2B")
    model = tlu.load_model(folder, **target)
    assert_close(
        model.session(**EXACT).feed(model.embed(IDS), all_logits=True), reference_logits(oracle, IDS)
    )


@pytest.mark.parametrize("has_own", [False, True])
def test_media_brings_its_per_layer_embeddings_or_takes_the_padding_token_s(target, has_own, tmp_path):
    oracle, ids = tiny_model("gemma4"), [9, 131, 131, 20, 132, 132, 132, 30]
    model, decoder = tlu.load_model(save_tiny(oracle, tmp_path), **target), oracle.model.language_model
    rows, own = torch.randn(1, 6, 54 + 4 * 10, generator=torch.Generator().manual_seed(0)).split(
        [54, 40], dim=2
    )
    image = tlu.VisionData(rows[:, :2], own[:, :2] if has_own else None)
    audio = tlu.AudioData(rows[:, 2:], own[:, 2:] if has_own else None, valid_tokens=3)
    session = model.session(token_batch=3, **EXACT)
    assert not (session.generate(ids, media=[image, audio], max_new_tokens=0)).token_ids
    session.save(tmp_path / "session")

    with torch.no_grad():
        tokens = torch.tensor([[*ids, 7]])
        is_media = tokens > 130
        tokens[is_media] = 3
        embeddings, per_layer = decoder.embed_tokens(tokens), decoder.embed_tokens_per_layer(tokens)
        embeddings[is_media] = rows[0, :5]
        if has_own:
            per_layer[is_media] = own[0, :5]
        hidden = decoder(
            inputs_embeds=embeddings, per_layer_inputs=per_layer.view(1, -1, 4, 10)
        ).last_hidden_state
        expected = (oracle.lm_head(hidden[0, -1]) / 4).tanh() * 4
    restored = model.restore(tmp_path / "session")
    assert_close(restored.feed([7]), expected)
    restored.rollback(4)
    assert restored.position == 5
    assert_close(session.feed([7]), expected)
    with pytest.raises(ValueError, match=r"per_layer_embeddings must be \[1, 2, 40\]"):
        model.generate(ids[:4], media=tlu.VisionData(rows[:, :2], own[:, :2].view(1, 2, 4, 10)))


@pytest.mark.parametrize(
    ("family", "reason"), [("qwen3_5", "three axes"), ("gemma4_unified", "both directions")]
)
def test_images_that_need_more_than_causal_text_are_refused_by_name(family, reason, tmp_path):
    model = tlu.load_model(save_tiny(tiny_model(family), tmp_path))
    with pytest.raises(tlu.UnsupportedError, match=reason):
        model.generate([9, 131], media=tlu.VisionData(torch.ones(1, 1, 54)))
