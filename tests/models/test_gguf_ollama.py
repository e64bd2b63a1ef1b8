"""Files with the keys and tensor names of Ollama's own converter, against transformers."""

import pytest
import torch

import torch_lm_utils as tlu
from support.gguf_files import gguf_fields, gguf_model, gguf_tensors, write_gguf
from support.parity import EXACT, assert_close, random_ids
from support.tiny import reference_logits

IDS = random_ids(30)
TOWERS = {name: torch.ones(8) for name in ("v.blk.0.attn_q.weight", "a.conv1d.0.weight", "mm.norm.weight")}


def written(reference, folder, keys, tensors=None):
    """`keys` come after the architecture's name. As in `write_gguf`, None removes a key or a tensor."""
    name = gguf_fields(reference)["general.architecture"]
    fields = {f"{name}.{key}": value for key, value in keys.items()}
    return write_gguf(reference, folder / "sha256-00", fields=fields, tensors=tensors)


def assert_is(path, reference):
    logits = tlu.load_model(path).session(**EXACT).feed(IDS, all_logits=True)
    assert_close(logits, reference_logits(reference, IDS))


def renamed(reference, old, new):
    tensors = {name: tensor for name, tensor in gguf_tensors(reference).items() if name.endswith(old)}
    assert tensors
    return dict.fromkeys(tensors) | {name.replace(old, new): tensor for name, tensor in tensors.items()}


def gemma3(layers, **full_rope):
    ropes = {
        "full_attention": {"rope_type": "default", "rope_theta": 1e6} | full_rope,
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    settings = {"final_logit_softcapping": None, "rms_norm_eps": 1e-6, "rope_parameters": ropes}
    return gguf_model("gemma3_text", num_hidden_layers=layers, **settings)


def test_gemma_3_1b_has_its_own_rope_keys_and_a_soft_cap_that_is_not_applied(tmp_path):
    reference = gemma3(26, rope_theta=700.0)
    keys = {"rope.global.freq_base": 700.0, "rope.local.freq_base": 1e4, "final_logit_softcapping": 3.0}
    keys |= dict.fromkeys(("rope.freq_base", "rope.freq_base_swa"))
    assert_is(written(reference, tmp_path, keys), reference)


def test_gemma_3_4b_leaves_out_its_rope_and_its_epsilon(tmp_path):
    reference = gemma3(34, rope_type="linear", factor=8.0)
    keys = {f"rope.{key}": None for key in ("freq_base", "freq_base_swa", "scaling.type", "scaling.factor")}
    keys["attention.layer_norm_rms_epsilon"] = None
    keys |= {"vision.block_count": 27, "mm.tokens_per_image": 256}
    assert_is(written(reference, tmp_path, keys, TOWERS), reference)


def test_nothing_is_assumed_for_a_gemma_3_from_llama_cpp(tmp_path):
    path = written(gemma3(34), tmp_path, {"final_logit_softcapping": 3.0})
    fields = tlu.load_model(path).config.fields
    assert fields["rope_parameters"]["full_attention"]["rope_type"] == "default"
    assert fields["final_logit_softcapping"] == 3


def test_gemma_4(tmp_path):
    experts = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32}
    reference = gguf_model("gemma4_text", **experts)
    tensors = TOWERS | renamed(reference, "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
    keys = {"vision.block_count": 16, "audio.block_count": 12}
    assert_is(written(reference, tmp_path, keys, tensors), reference)


@pytest.mark.parametrize(
    ("family", "own"),
    [("qwen3_5_text", {}), ("qwen3_5_moe_text", {"feed_forward_length": 0, "norm_top_k_prob": True})],
)
def test_qwen3_5(family, own, tmp_path):
    reference = gguf_model(family)
    config = reference.config
    heads = [config.num_key_value_heads * (kind == "full_attention") for kind in config.layer_types]
    keys = {
        **{key: [11, 11, 10] for key in ("mrope_sections", "rope.mrope_section", "rope.dimension_sections")},
        **dict.fromkeys(("image_token_id", "vision_start_token_id", "vision_end_token_id"), 7),
        **dict.fromkeys(("rope.mrope_interleaved", "ssm.v_head_reordered"), True),
        "attention.head_count_kv": heads,
        "vision.block_count": 27,
        **own,
    }
    tensors = TOWERS | renamed(reference, "ssm_dt.bias", "ssm_dt") | {"mtp.fc.weight": torch.ones(64, 128)}
    assert_is(written(reference, tmp_path, keys, tensors), reference)


def test_ministral_3(tmp_path):
    rope = gguf_model("ministral3").config.rope_parameters | {"beta_fast": 0.5, "beta_slow": 0.02}
    reference = gguf_model("ministral3", rope_parameters=rope)
    keys = {
        f"rope.scaling.{key}": rope[key] for key in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")
    }
    keys |= {f"rope.scaling.yarn_{key}": None for key in ("beta_fast", "beta_slow", "log_multiplier")}
    keys |= {"rope.scaling_beta": rope["llama_4_scaling_beta"], "attention.temperature_scale": None}
    keys |= {"image_token_index": 10, "spatial_merge_size": 2, "mm.projector_bias": False}
    assert_is(written(reference, tmp_path, keys, TOWERS), reference)


def test_rope_settings_that_a_config_lacks_are_blank(tmp_path):
    reference = gguf_model("mistral")
    keys = {"rope.scaling.type": "", "rope.scaling.factor": 0.0, "rope.scaling.beta_fast": 0.0}
    assert_is(written(reference, tmp_path, keys), reference)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3_5_text", "ssm.v_head_reordered", False),
        ("qwen3_5_moe_text", "norm_top_k_prob", False),
        ("ministral3", "rope.scaling.mscale", 0.7),
        ("gemma3_text", "rope.global.freq_base", 5.0),  # Beside llama.cpp's name for it.
    ],
)
def test_what_would_change_the_results_is_refused(family, key, value, tmp_path):
    with pytest.raises(tlu.UnsupportedError, match=f"{key} is"):
        tlu.load_model(written(gguf_model(family), tmp_path, {key: value}))
