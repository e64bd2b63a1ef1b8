"""llama.cpp's architectures: the family of each, and the settings that llama.cpp has built in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

WINDOW, WINDOW_PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


@dataclass(frozen=True)
class Architecture:
    """One value of `general.architecture`."""

    model_type: str
    interleaved: bool = False
    """In each head of q and k, the two rows of a rotary pair are side by side, not half a head apart."""
    assumed: Mapping[str, Any] = field(default_factory=dict)
    """The values of keys that a file may leave out."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Keys that the family can run with this value only."""
    names: Mapping[str, str] = field(default_factory=dict)
    """The modules that it names otherwise than most do, and the projections that llama lacks."""
    other_types: tuple[str, ...] = ()
    """The other values of `model_type` that llama.cpp stores under this architecture."""
    needs_divisors: bool = False
    """Its rope is wrong without the `rope_freqs` tensor."""
    layers_of_27b: int | None = None
    """Gemma's 27B models scale their queries in another way, and only their depth tells them apart."""
    fused: tuple[str, ...] = ()
    """Those of `FUSIONS` that llama.cpp's converter makes unasked, and its older versions did not."""
    without_lora: tuple[str, ...] = ()
    """The ends of the paths of modules whose LoRA llama.cpp would load, and then leave out or misapply."""


def _expert_names(block: str, router: str) -> dict[str, str]:
    """The experts, which a file stacks, and their router. `*` is an expert's number."""
    stacks = {f"{block}experts.*.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")}
    return stacks | {block + router: "ffn_gate_inp"}


# The projections that only some architectures have. Their names mean other modules in the rest.
_QWEN_EXPERT_NAMES = _expert_names("mlp.", "gate")
_GEMMA4_NAMES = {
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "experts.gate_up_proj": "ffn_gate_up_exps",
    **_expert_names("", "router.proj"),
}
_LFM_NAMES = {
    "conv.in_proj": "shortconv.in_proj",
    "conv.out_proj": "shortconv.out_proj",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.w2": "ffn_down",
    **_expert_names("feed_forward.", "gate"),
}
_QWEN3_5_NAMES = {
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.out_proj": "ssm_out",
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **_QWEN_EXPERT_NAMES,
}
_NORM_AFTER_ATTENTION = {"post_attention_layernorm": "post_attention_norm"}
_LFM2_NAMES = _LFM_NAMES | {"self_attn.out_proj": "attn_output", "model.embedding_norm": "token_embd_norm"}
_PHI3_NAMES = {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}

ARCHITECTURES = {
    "llama": Architecture("llama", interleaved=True, other_types=("mistral", "ministral")),
    "mistral3": Architecture("ministral3", interleaved=True, assumed={WINDOW_PATTERN: 0}),
    "smollm3": Architecture("smollm3", interleaved=True, assumed={"attention.rope_pattern": 4}),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", names=_QWEN_EXPERT_NAMES),
    "qwen3vl": Architecture("qwen3_vl_text"),
    "qwen35": Architecture(
        "qwen3_5_text",
        names=_NORM_AFTER_ATTENTION | _QWEN3_5_NAMES,
        fused=("attn_qkv_gate", "ssm_beta_alpha"),
    ),
    "qwen35moe": Architecture("qwen3_5_moe_text", names=_NORM_AFTER_ATTENTION | _QWEN3_5_NAMES),
    "gemma2": Architecture(
        "gemma2",
        assumed={
            WINDOW: 4096,
            WINDOW_PATTERN: 2,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        },
        names=_NORM_AFTER_ATTENTION,
        layers_of_27b=46,
    ),
    "gemma3": Architecture(
        "gemma3_text",
        assumed={WINDOW_PATTERN: 6, "rope.freq_base_swa": 1e4},
        names=_NORM_AFTER_ATTENTION,
        layers_of_27b=62,
    ),
    "gemma4": Architecture(
        "gemma4_text",
        assumed={"rope.freq_base_swa": 1e4},
        names=_NORM_AFTER_ATTENTION | _GEMMA4_NAMES,
        other_types=("gemma4_unified_text",),
        needs_divisors=True,
        # It scales each expert's output before it adds LoRA, and not after.
        without_lora=("per_layer_model_projection", "experts.down_proj"),
    ),
    # In Granite, a false `rope.scaling.finetuned` turns rope off.
    "granite": Architecture("granite", interleaved=True, fixed={"rope.scaling.finetuned": True}),
    "granitemoe": Architecture(
        "granitemoe",
        interleaved=True,
        fixed={"rope.scaling.finetuned": True},
        names=_expert_names("block_sparse_moe.", "router"),
    ),
    "lfm2": Architecture("lfm2", names=_LFM2_NAMES),
    "lfm2moe": Architecture("lfm2_moe", fixed={"expert_gating_func": 2}, names=_LFM2_NAMES),
    "lfm3": Architecture("lfm3", names=_LFM_NAMES | {"self_attn.g_proj": "attn_gate"}, needs_divisors=True),
    # OLMo 2 is an Olmo 3 without windows.
    "olmo2": Architecture(
        "olmo3", assumed={WINDOW_PATTERN: 4}, names=_NORM_AFTER_ATTENTION, other_types=("olmo2",)
    ),
    "phi3": Architecture("phi3", assumed={WINDOW_PATTERN: 0}, names=_PHI3_NAMES),
}
