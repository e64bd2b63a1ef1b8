"""Tiny random transformers models of every family: the oracle for the decoder's tests."""

import json
from copy import deepcopy
from pathlib import Path

import torch
import transformers

# No size is a multiple of 16, and head_dim is not hidden_size / num_attention_heads.
_SIZES = {
    "vocab_size": 131,
    "hidden_size": 54,
    "intermediate_size": 86,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_QWEN = {"rope_theta": 700.0, "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2}
_GEMMA = {"sliding_window": 8, "query_pre_attn_scalar": 13, "attn_logit_softcapping": 3.0}
_GRANITE = {
    "rope_theta": 300.0,
    "attention_bias": True,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.3,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.8,
}
_QWEN3_5 = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 700.0,
        "partial_rotary_factor": 0.6,
        "mrope_section": [2, 2, 2],
    },
    "full_attention_interval": 3,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 11,
    "linear_num_value_heads": 6,
    "linear_value_head_dim": 7,
}
_GEMMA4 = {"sliding_window": 8, "global_head_dim": 28, "final_logit_softcapping": 4.0, "pad_token_id": 3}
_LFM = {"norm_eps": 1e-3, "conv_bias": True}
# Repeated or cut to the number of layers.
_LAYER_TYPES = {
    "ministral": ["full_attention", "sliding_attention"],
    "gemma4_text": ["sliding_attention", "full_attention"],
    "gemma4_unified_text": ["sliding_attention", "full_attention"],
    "lfm2": ["conv", "full_attention", "conv"],
    "lfm2_moe": ["conv", "full_attention"],
    "lfm3": ["conv", "sliding_attention", "full_attention"],
}
# These have no model of their own in transformers, outside a wrapper.
_INNER_DECODERS = {
    "qwen3_vl_text": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 700.0, "mrope_section": [4, 3, 3]},
    }
}
_DECODERS = {
    "llama": {"rope_theta": 500.0, "attention_bias": True, "mlp_bias": True},
    "mistral": {"rope_theta": 600.0, "sliding_window": 8},
    "qwen2": _QWEN,
    "qwen3": _QWEN,
    "gemma2": {**_GEMMA, "rope_theta": 800.0, "final_logit_softcapping": 4.0},
    "gemma3_text": {
        **_GEMMA,
        "final_logit_softcapping": 4.0,
        "sliding_window_pattern": 3,
        "rope_theta": 3000.0,
        "rope_local_base_freq": 200.0,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
    "phi3": {
        "rope_theta": 900.0,
        "sliding_window": 9,
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 256,
    },
    "smollm3": {
        "rope_theta": 400.0,
        "no_rope_layer_interval": 3,
        "use_sliding_window": True,
        "sliding_window": 7,
    },
    "granite": {**_GRANITE, "mlp_bias": True},
    "granitemoe": {**_GRANITE, "num_local_experts": 5, "num_experts_per_tok": 2},
    "qwen3_moe": {
        "rope_theta": 700.0,
        "use_sliding_window": True,
        "sliding_window": 8,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 38,
        "mlp_only_layers": [1],
    },
    "ministral": {
        "rope_theta": 600.0,
        "sliding_window": 8,
    },
    "ministral3": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 600.0,
            "factor": 32.0,
            "original_max_position_embeddings": 8,
            "mscale": 2.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.4,
        }
    },
    "olmo3": {
        "rope_theta": 300.0,
        "sliding_window": 8,
        "attention_bias": True,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    },
    "qwen3_5_text": _QWEN3_5 | {"attention_bias": True},
    "qwen3_5_moe_text": {
        **_QWEN3_5,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 38,
        "shared_expert_intermediate_size": 22,
    },
    # As E2B, and then as 12B and 31B.
    "gemma4_text": {
        **_GEMMA4,
        "hidden_size_per_layer_input": 10,
        "use_double_wide_mlp": True,
    },
    "gemma4_unified_text": {**_GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "lfm2": {**_LFM, "rope_theta": 700.0, "block_multiple_of": 10},
    "lfm2_moe": {
        **_LFM,
        "rope_theta": 700.0,
        "num_dense_layers": 1,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 38,
        "routed_scaling_factor": 1.3,
    },
    "lfm3": {**_LFM, "sliding_window": 8, "attention_bias": True},
}
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 2,
}
_QWEN_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 54,
    "patch_size": 2,
    "num_position_embeddings": 4,
    "deepstack_visual_indexes": [0],
}
_WRAPPERS = {
    "idefics3": ("llama", {"image_token_id": 131}),
    "gemma3": ("gemma3_text", {"image_token_index": 131, "mm_tokens_per_image": 4}),
    "smolvlm": ("llama", {"image_token_id": 131}),
    "mistral3": ("ministral3", {"image_token_index": 131, "vision_config": _VISION | {"head_dim": 4}}),
    "qwen3_vl": (
        "qwen3_vl_text",
        {"image_token_id": 131, "vision_config": _QWEN_VISION},
    ),
    "qwen3_5": ("qwen3_5_text", {"image_token_id": 131, "vision_config": _QWEN_VISION}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"image_token_id": 131, "vision_config": _QWEN_VISION}),
    "gemma4": (
        "gemma4_text",
        {
            "image_token_id": 131,
            "audio_token_id": 132,
            "vision_config": _VISION
            | {"head_dim": 4, "num_key_value_heads": 2, "position_embedding_size": 4},
        },
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        {"image_token_id": 131, "audio_token_id": 132, "vision_config": None},
    ),
    "lfm2_vl": ("lfm2", {"image_token_id": 131, "projector_hidden_size": 8}),
    "lfm3_vl": (
        "lfm3",
        {
            "image_token_id": 131,
            "projector_hidden_size": 8,
            "vision_config": _VISION | {"head_dim": 4, "num_key_value_heads": 2},
        },
    ),
}

EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
"""For transformers. Its other kernels leave out soft caps, and take only some widths of experts."""
WRAPPERS = tuple(_WRAPPERS)
FAMILIES = (*_DECODERS, *_WRAPPERS)
HYBRID_FAMILIES = tuple(family for family in FAMILIES if family.startswith(("qwen3_5", "gemma4", "lfm")))
"""Those whose layers keep states of different kinds or sizes."""
DENSE_FAMILIES = tuple(family for family in FAMILIES if "moe" not in family and family not in HYBRID_FAMILIES)


def tiny_model(family="llama", *, seed=0, **config_overrides):
    """A float32 model in eval mode, in which every weight, bias and norm matters.

    Overrides go to the text decoder, but for `tie_word_embeddings` and `image_token_*`, which a
    multimodal wrapper owns. A wrapper's placeholder id is one past the vocabulary, so that random
    ids never hit it.
    """
    config_overrides = deepcopy(config_overrides)  # transformers edits nested dicts in place.
    if family in _WRAPPERS:
        text_type, outer = _WRAPPERS[family]
        owned = [name for name in config_overrides if name.startswith(("tie_word", "image_token_"))]
        outer = outer | {name: config_overrides.pop(name) for name in owned}
        text = _decoder_config(text_type, config_overrides)
        config = transformers.AutoConfig.for_model(
            family, text_config=text, **deepcopy({"vision_config": _VISION} | outer)
        )
        auto = transformers.AutoModelForImageTextToText
    else:
        config, auto = _decoder_config(family, config_overrides), transformers.AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = auto.from_config(config, **EAGER, dtype=torch.float32)
        _randomize(model)
    return model.eval()


def save_tiny(model, folder, *, spelling="new", dtype=torch.float32):
    """Saves a checkpoint, with the config of transformers 5 ("new") or 4 ("old"), and returns `folder`.

    The model's own weights are rounded to `dtype` too, so that it stays the checkpoint's oracle.
    """
    folder = Path(folder)
    with torch.no_grad():
        for parameter in model.state_dict().values():
            parameter.copy_(parameter.to(dtype))
    transformers.logging.disable_progress_bar()
    deepcopy(model).to(dtype).save_pretrained(folder)
    path = folder / "config.json"
    respell = {"new": dict, "old": _old_spelling}[spelling]
    path.write_text(json.dumps(respell(json.loads(path.read_text())), indent=2))
    return folder


def reference_logits(model, ids):
    """The logits `[n, vocab]` of one pass over `ids`, with no cache."""
    with torch.no_grad():
        return model(input_ids=torch.as_tensor(ids)[None], use_cache=False).logits[0]


def _decoder_config(model_type, overrides):
    fields = deepcopy(_SIZES | (_DECODERS | _INNER_DECODERS)[model_type])
    if model_type in _LAYER_TYPES:
        layers = (fields | overrides)["num_hidden_layers"]
        fields["layer_types"] = (_LAYER_TYPES[model_type] * layers)[:layers]
    if model_type == "gemma4_text":
        fields["vocab_size_per_layer_input"] = (fields | overrides)["vocab_size"]
        fields["num_kv_shared_layers"] = layers // 2
    if "rope_parameters" in overrides:
        fields.pop("rope_scaling", None)
    return transformers.AutoConfig.for_model(model_type, **fields | overrides)


def _randomize(model):
    """Keeps activations near 1 and scores and logits near 2, where soft caps and masks show."""
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "expert_bias")):
            buffer += 0.1 * torch.randn_like(buffer)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            torch.nn.init.uniform_(parameter, -7, 0)  # Some heads remember for hundreds of tokens.
        elif name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)
        elif name.endswith(("model.norm.weight", "embedding_norm.weight")):
            # Gains of either sign, or a tied head would just predict the token it was given.
            parameter.data += torch.randn_like(parameter) - 1
        elif parameter.ndim == 1:
            # Around the neutral value that it starts with, which is 0 for Gemma and 1 for the rest.
            parameter.data += 0.3 * torch.randn_like(parameter)
            if "gemma4" in model.config.model_type and name.endswith("k_norm.weight"):
                parameter.data *= 2 * len(parameter) ** -0.5  # Gemma 4 does not scale its scores.
        else:
            gain = 1.5 if name.endswith(("q_proj.weight", "lm_head.weight", "embed_tokens.weight")) else 1.0
            torch.nn.init.normal_(
                parameter,
                std=gain * (parameter.shape[-1] if "experts" in name else parameter[0].numel()) ** -0.5,
            )


def _old_spelling(fields):
    if "text_config" in fields:
        fields["text_config"] = _old_spelling(fields["text_config"])
    if "dtype" in fields:
        fields["torch_dtype"] = fields.pop("dtype")
    # These two came after transformers 4.
    if not fields["model_type"].startswith(("gemma4", "lfm3")) and (
        rope := fields.pop("rope_parameters", None)
    ):
        # Gemma 3's older files spell the kind of scaling the new way.
        kind_field = "rope_type" if "full_attention" in rope else "type"
        if "full_attention" in rope:
            if fields["model_type"] == "gemma3_text":
                fields["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
            rope = rope["full_attention"]
        fields |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
        kind = rope.pop("rope_type")
        fields["rope_scaling"] = None if kind == "default" else rope | {kind_field: kind}
    if "_sliding_window_pattern" in fields:
        fields["sliding_window_pattern"] = fields.pop("_sliding_window_pattern")
    if layer_types := fields.pop("layer_types", None):
        implied = transformers.AutoConfig.for_model(**deepcopy(fields))
        if getattr(implied, "layer_types", None) != layer_types:
            fields["layer_types"] = layer_types
    return fields
