"""llama.cpp's names for transformers' modules. Those in a layer come after `blk.N.` and `model.layers.N.`."""

from collections.abc import Mapping

OUTER_NAMES = {"model.embed_tokens": "token_embd", "lm_head": "output"}
PROJECTION_NAMES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_MODULE_NAMES = {
    **OUTER_NAMES,
    **PROJECTION_NAMES,
    "model.norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    # Gemma 4
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "post_per_layer_input_norm": "post_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    # LFM
    "model.embedding_norm": "output_norm",
    "operator_norm": "attn_norm",
    "post_operator_norm": "post_attention_norm",
    "ffn_norm": "ffn_norm",
    "post_ffn_norm": "post_ffw_norm",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "conv.conv": "shortconv.conv",
    # Qwen3.5
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
}
"""A module's `.weight` and `.bias` keep those endings."""
_TENSOR_NAMES = {
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
}
"""The tensors that are no module's weight or bias."""
FUSIONS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ffn_up": ("ffn_gate", "ffn_up"),  # Phi-3's, which has no ffn_gate.
}
"""What a file may store in place of several tensors, with their rows one below the other."""


def split_layer(name: str) -> tuple[int | None, str]:
    """The index of the layer that one of transformers' tensors is in, if any, and its name there."""
    layer, _, inner = name.removeprefix("model.layers.").partition(".")
    return (int(layer), inner) if layer.isdigit() else (None, name)


def stored_name(name: str, exceptions: Mapping[str, str]) -> str:
    """What a file calls transformers' tensor `name`. `exceptions` are its architecture's own names."""
    layer, inner = split_layer(name)
    module, _, ending = inner.rpartition(".")
    stored = _TENSOR_NAMES.get(inner) or f"{exceptions.get(module) or _MODULE_NAMES[module]}.{ending}"
    return stored if layer is None else f"blk.{layer}.{stored}"
