"""From a GGUF file's metadata to the fields of a `config.json`, which `parse_config` then reads."""

from collections.abc import Callable
from typing import Any

from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.config.fields import MAX_HEAD_DIM
from torch_lm_utils.models.families import FAMILIES
from torch_lm_utils.models.families.family import FULL, SLIDING, Family
from torch_lm_utils.models.readers.config_file import parse_config
from torch_lm_utils.models.readers.gguf.architectures import WINDOW, WINDOW_PATTERN
from torch_lm_utils.models.readers.gguf.metadata import Metadata
from torch_lm_utils.models.readers.gguf.rope import rope_fields

_WIDTHS, _PER_LAYER_SIZE = "feed_forward_length", "embedding_length_per_layer_input"


def read_config(metadata: Metadata) -> DecoderConfig:
    """Sizes that a file gives for each layer are taken from one layer, and checked against the tensors."""
    family = FAMILIES[metadata.architecture.model_type]
    full_size = _full_head_dim(metadata)
    sliding_size = metadata.integer("attention.key_length_swa", full_size, high=MAX_HEAD_DIM)
    window, sliding = _windows(metadata, family)
    by_family = {name: read(metadata) for name, read in _FAMILY_FIELDS.items() if name in family.defaults}
    fields = {
        "model_type": family.model_type,
        "architectures": [family.architecture],
        "vocab_size": metadata.rows("token_embd.weight"),  # With any padding.
        "hidden_size": metadata.integer("embedding_length"),
        "num_hidden_layers": metadata.layers,
        "num_attention_heads": _heads(metadata),
        "num_key_value_heads": next(filter(None, _kv_heads(metadata)), 0),
        "head_dim": sliding_size,
        "max_position_embeddings": metadata.integer("context_length"),
        "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in metadata.file.tensors,
        "pad_token_id": None,
        **by_family,
        **rope_fields(metadata, family, full_size, sliding_size),
    }
    if window:
        fields |= {"sliding_window": window, "use_sliding_window": True}
    if "layer_types" in family.defaults:
        fields["layer_types"] = _layer_types(metadata, family, sliding)
    metadata.refuse_unread()
    config = parse_config(fields, metadata.file.origin)
    if sliding != [size is not None for size in config.windows]:
        raise metadata.unsupported(
            WINDOW_PATTERN, f"{family.model_type} cannot have its windows in those layers."
        )
    return config


def _heads(metadata: Metadata) -> int:
    return max(1, *metadata.each_layer("attention.head_count"))


def _kv_heads(metadata: Metadata) -> list[int]:
    return metadata.each_layer("attention.head_count_kv", _heads(metadata))


def _full_head_dim(metadata: Metadata) -> int:
    """The head size in layers without a sliding window. Only Gemma 4 has another in the rest."""
    usual = metadata.integer("embedding_length") // _heads(metadata)
    return metadata.integer("attention.key_length", usual, high=MAX_HEAD_DIM)


def _windows(metadata: Metadata, family: Family) -> tuple[int | None, list[bool]]:
    """The window's size, if there is one, and whether each layer has it."""
    if "sliding_window" in family.defaults and metadata.is_set(WINDOW):
        return metadata.integer(WINDOW), metadata.pattern(WINDOW_PATTERN)
    if isinstance(metadata.value(WINDOW_PATTERN), list) and any(metadata.pattern(WINDOW_PATTERN)):
        raise metadata.unsupported(WINDOW_PATTERN, f"It needs {WINDOW}, and a family that has windows.")
    return None, [False] * metadata.layers


def _layer_types(metadata: Metadata, family: Family, sliding: list[bool]) -> list[str]:
    types = [SLIDING if slides else FULL for slides in sliding]
    kind = family.layer_types[-1]
    if kind == "conv":
        recurrent = [not count for count in _kv_heads(metadata)]
    elif kind == "linear_attention":
        interval = metadata.integer("full_attention_interval", 4)
        recurrent = metadata.pattern("attention.recurrent_layers", interval)
    else:
        return types
    return [kind if is_recurrent else usual for is_recurrent, usual in zip(recurrent, types, strict=True)]


def _query_scalar(metadata: Metadata) -> int:
    if metadata.layers == metadata.architecture.layers_of_27b:
        return metadata.integer("embedding_length") // _heads(metadata)
    return _full_head_dim(metadata)


def _per_layer_rows(metadata: Metadata) -> int:
    table = "per_layer_token_embd" if metadata.is_set(_PER_LAYER_SIZE) else "token_embd"
    return metadata.rows(f"{table}.weight")


def _keys_are_values(metadata: Metadata) -> bool:
    """Whether some layer has a projection for keys and none for values."""
    tensors = metadata.file.tensors
    return any(
        name.endswith(".attn_k.weight") and name.replace("_k.", "_v.") not in tensors for name in tensors
    )


def _count(key: str) -> Callable[[Metadata], int]:
    """Reads a count that may be 0 or absent. `parse_config` refuses that where the family needs more."""
    return lambda metadata: metadata.integer(key, 0, low=0)


def _size(key: str) -> Callable[[Metadata], int]:
    return lambda metadata: metadata.integer(key)


def _multiplier(key: str) -> Callable[[Metadata], float]:
    return lambda metadata: metadata.optional(key) or 1.0


def _has(*endings: str) -> Callable[[Metadata], bool]:
    return lambda metadata: metadata.has_tensor(*endings)


# How to find each field that only some families have. A family takes those that are in its `defaults`.
_FAMILY_FIELDS: dict[str, Callable[[Metadata], Any]] = {
    "intermediate_size": lambda metadata: metadata.each_layer(_WIDTHS)[0],
    "attention_bias": _has("attn_q.bias", "attn_qkv.bias", "attn_output.bias"),
    "mlp_bias": _has("ffn_up.bias", "ffn_down.bias"),
    # Experts
    "num_experts": _count("expert_count"),
    "num_local_experts": _count("expert_count"),
    "num_experts_per_tok": _size("expert_used_count"),
    "top_k_experts": _count("expert_used_count"),
    "moe_intermediate_size": _count("expert_feed_forward_length"),
    "shared_expert_intermediate_size": _size("expert_shared_feed_forward_length"),
    "num_dense_layers": _count("leading_dense_block_count"),
    "norm_topk_prob": lambda metadata: True,
    "routed_scaling_factor": _multiplier("expert_weights_scale"),
    "use_expert_bias": _has("exp_probs_b.bias"),
    "enable_moe_block": _has("ffn_gate_inp.weight"),
    # Gemma
    "query_pre_attn_scalar": _query_scalar,
    "attn_logit_softcapping": lambda metadata: metadata.optional("attn_logit_softcapping"),
    "final_logit_softcapping": lambda metadata: metadata.optional("final_logit_softcapping"),
    "global_head_dim": _full_head_dim,
    "num_global_key_value_heads": lambda metadata: _kv_heads(metadata)[-1],
    "attention_k_eq_v": _keys_are_values,
    "num_kv_shared_layers": _count("attention.shared_kv_layers"),
    "use_double_wide_mlp": lambda metadata: len(set(metadata.each_layer(_WIDTHS))) > 1,
    "hidden_size_per_layer_input": _count(_PER_LAYER_SIZE),
    "vocab_size_per_layer_input": _per_layer_rows,
    "use_bidirectional_attention": lambda metadata: None if metadata.is_set(_PER_LAYER_SIZE) else "vision",
    "pad_token_id": lambda metadata: 0,
    # Granite
    "embedding_multiplier": _multiplier("embedding_scale"),
    "residual_multiplier": _multiplier("residual_scale"),
    "attention_multiplier": lambda metadata: (
        metadata.optional("attention.scale") or _full_head_dim(metadata) ** -0.5
    ),
    "logits_scaling": lambda metadata: metadata.number("logit_scale"),
    # LFM
    "norm_eps": lambda metadata: metadata.number("attention.layer_norm_rms_epsilon"),
    "block_auto_adjust_ff_dim": lambda metadata: False,
    "conv_L_cache": _size("shortconv.l_cache"),
    "use_sandwich_norm": _has("post_ffw_norm.weight"),
    "use_attention_gate": _has("attn_gate.weight"),
    # Qwen3.5
    "linear_conv_kernel_dim": _size("ssm.conv_kernel"),
    "linear_num_key_heads": _size("ssm.group_count"),
    "linear_key_head_dim": _size("ssm.state_size"),
    "linear_num_value_heads": _size("ssm.time_step_rank"),
    "linear_value_head_dim": lambda metadata: (
        metadata.integer("ssm.inner_size") // metadata.integer("ssm.time_step_rank")
    ),
    # SmolLM3
    "no_rope_layers": lambda metadata: list(map(int, metadata.pattern("attention.rope_pattern"))),
}
