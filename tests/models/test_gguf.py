"""Models read from GGUF files, against transformers. tests/release/ has llama.cpp's own converter."""

import math
import zlib
from contextlib import suppress
from functools import cache

import pytest
import torch
import transformers

import torch_lm_utils as tlu
from support.gguf_files import (
    GGUF_FAMILIES,
    gguf_fields,
    gguf_model,
    gguf_tensors,
    with_weights_of,
    write_gguf,
)
from support.parity import EXACT, assert_close, assert_runs_packed_as, random_ids
from support.tiny import EAGER, reference_logits
from torch_lm_utils.errors import FormatError, UnsupportedError
from torch_lm_utils.models.readers.gguf import read_gguf
from torch_lm_utils.storage.formats.gguf_file import GgufFile, open_gguf

IDS = random_ids(30)
family_model = cache(gguf_model)


def logits_of(source, **options):
    return tlu.load_model(source, **options).session(**EXACT).feed(IDS, all_logits=True)


def assert_runs_and_saves_as(reference, path):
    expected = reference_logits(reference, IDS)
    model = tlu.load_model(path)
    assert_close(model.session(**EXACT).feed(IDS, all_logits=True), expected)
    model.save(saved := path.with_name("saved"))
    assert_close(logits_of(saved), expected)
    reloaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        saved, **EAGER, output_loading_info=True
    )
    assert not any(report.values())
    assert_close(reference_logits(reloaded, IDS), expected)


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_family_matches_and_saves_a_folder_that_transformers_reads(family, tmp_path):
    assert_runs_and_saves_as(family_model(family), write_gguf(family_model(family), tmp_path / "model.gguf"))


LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "tied, with a padded vocabulary": ("llama", {"tie_word_embeddings": True, "vocab_size": 320}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}}),
    "llama3 with other limits": (
        "llama",
        {
            "rope_parameters": LLAMA3
            | {"low_freq_factor": 1.5, "high_freq_factor": 7.0, "original_max_position_embeddings": 100}
        },
    ),
    "yarn": ("qwen2", {"rope_parameters": YARN}),
    "yarn with all its settings": (
        "qwen3",
        {
            "rope_parameters": YARN
            | {"attention_factor": 1.5, "beta_fast": 4.0, "beta_slow": 0.5, "truncate": False}
        },
    ),
    "longrope": (
        "phi3",
        {
            "original_max_position_embeddings": 64,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 900.0,
                "attention_factor": 1.3,
                "short_factor": [1.0, 1.5, 2.0, 3.0],
                "long_factor": [2.0, 3.0, 4.0, 5.0],
            },
        },
    ),
    "Gemma 2 27B's queries": ("gemma2", {"num_hidden_layers": 46, "query_pre_attn_scalar": 16}),
    "Gemma 4's experts": (
        "gemma4_text",
        {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "as many value heads as key heads": ("qwen3_5_text", {"linear_num_value_heads": 2}),
    "plain LFM3": ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_matches_and_survives_a_save(variant, tmp_path):
    reference = gguf_model(VARIANTS[variant][0], **VARIANTS[variant][1])
    assert_runs_and_saves_as(reference, write_gguf(reference, tmp_path / "model.gguf"))


@pytest.mark.parametrize(("head_dim", "factor"), [(128, 8.0), (64, 32.0)])
def test_llama_3s_own_rope_settings_are_recovered(head_dim, factor, tmp_path):
    rope = LLAMA3 | {"rope_theta": 5e5, "factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope["original_max_position_embeddings"] = 8192
    reference = gguf_model(rope_parameters=rope, head_dim=head_dim, max_position_embeddings=2**17)
    config = tlu.load_model(write_gguf(reference, tmp_path / "model.gguf")).config
    assert config.fields["rope_parameters"] == rope


@pytest.mark.parametrize("last", [0.5, 1e30])
def test_any_other_divisors_are_used_as_they_are_at_every_length(last, tmp_path):
    divisors = torch.tensor([*torch.linspace(5, 1, 11), last])
    reference = gguf_model(rope_theta=500.0, max_position_embeddings=40)
    path = write_gguf(reference, tmp_path / "model.gguf", tensors={"rope_freqs.weight": divisors})
    reference.model.rotary_emb.inv_freq /= divisors
    assert_runs_and_saves_as(reference, path)
    tlu.load_model(path).session(slide=True, keep_first=4).feed(random_ids(60))


def fused(tensors, whole, parts, axis=0):
    """Changes for `write_gguf` that store these parts as one tensor, in every block that has them all."""
    changes = {}
    for first in [name for name in tensors if f".{parts[0]}." in name]:
        names = [first.replace(parts[0], part) for part in parts]
        if all(name in tensors for name in names):
            changes |= dict.fromkeys(names)
            changes[first.replace(parts[0], whole)] = torch.cat([tensors[name] for name in names], axis)
    assert changes
    return changes


FUSIONS = {
    "attn_qkv": ("llama", ["attn_q", "attn_k", "attn_v"]),
    "attn_qkv_gate": ("qwen3_5_text", ["attn_qkv", "attn_gate"]),
    "ssm_beta_alpha": ("qwen3_5_text", ["ssm_beta", "ssm_alpha"]),
    "ffn_gate_up_exps": ("qwen3_5_moe_text", ["ffn_gate_exps", "ffn_up_exps"], 1),
}


@pytest.mark.parametrize("whole", FUSIONS)
def test_fused_tensors_are_cut(whole, tmp_path):
    family, *fusion = FUSIONS[whole]
    reference = family_model(family)
    tensors = fused(gguf_tensors(reference), whole, *fusion)
    assert_runs_and_saves_as(reference, write_gguf(reference, tmp_path / "model.gguf", tensors=tensors))


def mixed(name):
    """A type for each tensor, which differs between neighbours and between layers."""
    kinds = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "F16", "BF16")
    return kinds[zlib.crc32(name.encode()) % len(kinds)]


@pytest.mark.parametrize("kind", ["Q4_0", mixed])
@pytest.mark.parametrize("family", ["llama", "phi3", "granitemoe", "qwen3_5_moe_text", "gemma4_text", "lfm3"])
def test_weights_keep_their_values_through_reordering_and_cutting(family, kind, target, tmp_path):
    path = write_gguf(family_model(family), tmp_path / "model.gguf", kind)
    assert_runs_packed_as(tlu.load_model(path, **target), with_weights_of(path, family_model(family)), IDS)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_no_quantised_matrix_is_copied_before_it_is_repacked(family, tmp_path):
    file = open_gguf(write_gguf(family_model(family), tmp_path / "model.gguf", "Q4_0"))
    packed = [own for own in read_gguf(file)[1].values() if not torch.is_tensor(own)]
    assert any(own.row_order is not None for own in packed)
    assert {own.data.data_ptr() for own in packed} <= {own.data.data_ptr() for own in file.tensors.values()}


def test_mxfp4_stays_packed_also_when_saved(target, tmp_path):
    path = write_gguf(family_model("granitemoe"), tmp_path / "model.gguf", "MXFP4")
    model = tlu.load_model(path, **target)
    assert_runs_packed_as(model, with_weights_of(path, family_model("granitemoe")), IDS)
    model.save(tmp_path / "saved")
    assert "MXFP4" in str(tlu.load_model(tmp_path / "saved"))
    assert torch.equal(logits_of(tmp_path / "saved"), logits_of(path))


def ternary_file(tmp_path):
    reference = gguf_model(intermediate_size=256)
    return reference, write_gguf(
        reference, tmp_path / "model.gguf", lambda name: "TQ2_0" if "ffn_down" in name else "F32"
    )


@pytest.mark.parametrize("quantize", ["int4", "int8"])
def test_quantize_rounds_no_type_twice(quantize, tmp_path):
    with pytest.raises(UnsupportedError, match=r"already TQ2_0\. Leave quantize out"):
        tlu.load_model(ternary_file(tmp_path)[1], quantize=quantize)
    with pytest.raises(UnsupportedError, match=r"already MXFP4\. Leave quantize out"):
        tlu.load_model(write_gguf(family_model("llama"), tmp_path / "m.gguf", "MXFP4"), quantize=quantize)


def test_other_types_are_expanded_with_one_warning(tmp_path):
    reference, path = ternary_file(tmp_path)
    count = sum(
        tensor.numel() for name, tensor in gguf_tensors(reference).items() if "ffn_down.weight" in name
    )
    with pytest.warns(UserWarning, match=f"TQ2_0 tensors are expanded .* {4 * count / 1e3:.1f} kB") as caught:
        logits = logits_of(path)
    assert len(caught) == 1
    assert_close(logits, reference_logits(with_weights_of(path, reference), IDS))


def without(name, *keys):
    return dict.fromkeys(f"{name}.{key}" for key in keys)


# A family, the model's own settings, and the keys in which the file differs from today's converter's.
OTHER_WRITERS = {
    "the first llama files": (
        "llama",
        {"rope_theta": 1e4, "num_key_value_heads": 4, "head_dim": 16},
        without(
            "llama",
            "rope.freq_base",
            "attention.head_count_kv",
            "attention.key_length",
            "rope.dimension_count",
        )
        | {"llama.tensor_data_layout": "Meta AI original pth", "llama.expert_count": 0},
    ),
    "the old key for linear rope": (
        "llama",
        VARIANTS["linear"][1],
        without("llama", "rope.scaling.type", "rope.scaling.factor") | {"llama.rope.scale_linear": 3.0},
    ),
    "Gemma 2's defaults": (
        "gemma2",
        {"sliding_window": 4096, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        without("gemma2", "attention.sliding_window", "attn_logit_softcapping", "final_logit_softcapping"),
    ),
    "Gemma 3 with no base for its windows": (
        "gemma3_text",
        {"rope_local_base_freq": 1e4},
        without("gemma3", "rope.freq_base_swa"),
    ),
    "Olmo 3's attention factor under longrope's key": (
        "olmo3",
        {},
        {
            "olmo2.rope.scaling.attn_factor": 1 + 0.1 * math.log(4),
            "olmo2.attention.sliding_window_pattern": None,
        },
    ),
    "no window": (
        "olmo3",
        {"layer_types": ["full_attention"] * 4},
        without("olmo2", "attention.sliding_window"),
    ),
    "Phi's window of 0": ("phi3", {"sliding_window": None}, {"phi3.attention.sliding_window": 0}),
    "SmolLM3 with no pattern": (
        "smollm3",
        {"no_rope_layer_interval": 4},
        without("smollm3", "attention.rope_pattern"),
    ),
    "Granite 4's keys": (
        "granite",
        {},
        {
            "granite.attention.head_count_kv": [2] * 4,
            "granite.ssm.state_size": 256,
            "granite.rope.scaling.finetuned": True,
        },
    ),
    "an uploader's notes": ("qwen2", {}, {"someone.quantized_by": "me", "qwen2.use_parallel_residual": True}),
}


@pytest.mark.parametrize("case", OTHER_WRITERS)
def test_files_from_other_converters(case, tmp_path):
    family, settings, fields = OTHER_WRITERS[case]
    reference = gguf_model(family, **settings)
    assert_runs_and_saves_as(reference, write_gguf(reference, tmp_path / "model.gguf", fields=fields))


def test_mistral_small_is_a_mistral3_with_plain_rope(tmp_path):
    reference = family_model("mistral")
    fields = {key.replace("llama", "mistral3"): value for key, value in gguf_fields(reference).items()}
    fields["general.architecture"] = "mistral3"  # The keys that start with `llama.` then mean nothing.
    assert_runs_and_saves_as(reference, write_gguf(reference, tmp_path / "model.gguf", fields=fields))


def test_an_absent_bias_is_zero(tmp_path):
    reference = gguf_model()
    for layer in reference.model.layers:
        layer.self_attn.o_proj.bias.data.zero_()
    tensors = {f"blk.{index}.attn_output.bias": None for index in range(4)}
    assert_runs_and_saves_as(reference, write_gguf(reference, tmp_path / "model.gguf", tensors=tensors))


def test_blocks_that_predict_further_tokens_are_left_out(tmp_path):
    reference = family_model("qwen3_5_text")
    fields = {
        "qwen35.block_count": 5,
        "qwen35.nextn_predict_layers": 1,
        "qwen35.attention.recurrent_layers": [True, True, False, True, False],
    }
    tensors = {"blk.4.attn_norm.weight": torch.ones(64), "blk.4.nextn.eh_proj.weight": torch.ones(64, 128)}
    path = write_gguf(reference, tmp_path / "model.gguf", fields=fields, tensors=tensors)
    assert_close(logits_of(path), reference_logits(reference, IDS))


def test_keys_of_a_layer_that_borrows_its_cache_are_left_out(tmp_path):
    reference = family_model("gemma4_text")
    tensors = {f"blk.3.attn_{part}.weight": torch.ones(80, 64) for part in "kv"}
    path = write_gguf(reference, tmp_path / "model.gguf", tensors=tensors)
    assert_close(logits_of(path), reference_logits(reference, IDS))


def test_a_yarn_factor_that_nobody_applies_is_left_out(tmp_path):
    reference = gguf_model("qwen3", rope_parameters=YARN)
    path = write_gguf(
        reference, tmp_path / "model.gguf", fields={"qwen3.rope.scaling.yarn_attn_factor": 0.878}
    )
    assert_close(logits_of(path), reference_logits(reference, IDS))


@pytest.mark.parametrize(
    ("family", "key", "value", "error"),
    [
        ("llama", "general.architecture", "falcon", UnsupportedError),
        ("llama", "llama.expert_count", 8, UnsupportedError),
        ("llama", "llama.attention.causal", False, UnsupportedError),
        ("llama", "llama.attention.sliding_window", 8, UnsupportedError),
        ("llama", "llama.attention.scale", 0.5, UnsupportedError),
        ("llama", "llama.a_key_of_next_year", 1, UnsupportedError),
        ("llama", "llama.rope.dimension_count", 12, UnsupportedError),
        ("llama", "llama.rope.scaling.type", "ntk", UnsupportedError),
        ("llama", "llama.rope.scaling.attn_factor", 1.2, UnsupportedError),
        ("llama", "prism.hadamard.version", 1, UnsupportedError),
        ("qwen3_5_text", "qwen35.ssm.dt_b_c_rms", True, UnsupportedError),
        ("olmo3", "olmo2.rope.scaling.attn_factor", 2.0, UnsupportedError),
        ("granite", "granite.rope.scaling.finetuned", False, UnsupportedError),
        ("lfm2_moe", "lfm2moe.expert_gating_func", 1, UnsupportedError),
        ("qwen3_moe", "qwen3moe.expert_weights_norm", False, UnsupportedError),
        ("phi3", "phi3.attention.sliding_window_pattern", 2, UnsupportedError),
        ("llama", "llama.attention.sliding_window_pattern", [True] * 4, UnsupportedError),
        ("llama", "llama.block_count", 2**31, FormatError),
        ("llama", "llama.embedding_length", "64", FormatError),
        ("llama", "llama.attention.layer_norm_rms_epsilon", None, FormatError),
        ("llama", "llama.rope.freq_base", math.nan, FormatError),
        ("granite", "granite.logit_scale", None, FormatError),
        ("lfm2", "lfm2.attention.head_count_kv", [0, 2], FormatError),
        ("gemma4_text", "gemma4.attention.sliding_window_pattern", None, FormatError),
    ],
)
def test_a_key_that_cannot_be_applied_is_refused_by_name(family, key, value, error, tmp_path):
    path = write_gguf(family_model(family), tmp_path / "model.gguf", fields={key: value})
    with pytest.raises(error, match=f"model.gguf: {key} is"):
        tlu.load_model(path)


@pytest.mark.parametrize(
    ("family", "name", "tensor", "error"),
    [
        ("llama", "output.bias", torch.ones(280), UnsupportedError),
        ("llama", "blk.0.attn_q.scale", torch.ones(1), UnsupportedError),
        ("llama", "blk.4.attn_norm.weight", torch.ones(64), UnsupportedError),
        ("granitemoe", "blk.0.ffn_up_shexp.weight", torch.ones(32, 64), UnsupportedError),
        ("llama", "rope_freqs.weight", torch.linspace(5, -1, 12), FormatError),
        ("llama", "rope_freqs.weight", torch.ones(11), FormatError),
        ("gemma4_text", "rope_freqs.weight", None, FormatError),
        ("llama", "token_embd.weight", None, FormatError),
        ("llama", "blk.2.ffn_up.weight", None, FormatError),
        ("llama", "blk.2.attn_k.weight", torch.ones(64, 48), FormatError),
        ("qwen3_5_text", "blk.0.ssm_a", torch.ones(6), FormatError),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(family, name, tensor, error, tmp_path):
    path = write_gguf(family_model(family), tmp_path / "model.gguf", tensors={name: tensor})
    with pytest.raises(error, match=name):
        tlu.load_model(path)


@pytest.mark.parametrize("family", ["ministral3", "qwen3_5_moe_text", "gemma4_text", "lfm2_moe", "phi3"])
def test_any_value_of_any_key_gives_a_model_or_our_own_error(family, tmp_path):
    file = open_gguf(write_gguf(family_model(family), tmp_path / "model.gguf"))
    values = [0, 1, 3, -1, 2**40, 0.5, math.inf, True, "", [], [0] * 4, [1.5] * 4, [[1]] * 4, ["a"] * 4]
    for key in [key for key in file.fields if not key.startswith("tokenizer.")]:
        for value in values:
            with suppress(FormatError, UnsupportedError):
                read_gguf(GgufFile(file.origin, {**file.fields, key: value}, file.tensors))
