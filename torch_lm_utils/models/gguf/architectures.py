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
    """The modules that it names otherwise than `names.py` does."""
    needs_divisors: bool = False
    """Its rope is wrong without the `rope_freqs` tensor."""
    layers_of_27b: int | None = None
    """Gemma's 27B models scale their queries in another way, and only their depth tells them apart."""


_NORM_AFTER_ATTENTION = {"post_attention_layernorm": "post_attention_norm"}

ARCHITECTURES = {
    "llama": Architecture("llama", interleaved=True),
    "mistral3": Architecture("ministral3", interleaved=True, assumed={WINDOW_PATTERN: 0}),
    "smollm3": Architecture("smollm3", interleaved=True, assumed={"attention.rope_pattern": 4}),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe"),
    "qwen3vl": Architecture("qwen3_vl_text"),
    "qwen35": Architecture("qwen3_5_text", names=_NORM_AFTER_ATTENTION),
    "qwen35moe": Architecture("qwen3_5_moe_text", names=_NORM_AFTER_ATTENTION),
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
        "gemma4_text", assumed={"rope.freq_base_swa": 1e4}, names=_NORM_AFTER_ATTENTION, needs_divisors=True
    ),
    # In Granite, a false `rope.scaling.finetuned` turns rope off.
    "granite": Architecture("granite", interleaved=True, fixed={"rope.scaling.finetuned": True}),
    "granitemoe": Architecture("granitemoe", interleaved=True, fixed={"rope.scaling.finetuned": True}),
    "lfm2": Architecture("lfm2", names={"model.embedding_norm": "token_embd_norm"}),
    "lfm2moe": Architecture(
        "lfm2_moe", fixed={"expert_gating_func": 2}, names={"model.embedding_norm": "token_embd_norm"}
    ),
    "lfm3": Architecture("lfm3", needs_divisors=True),
    # OLMo 2 is an Olmo 3 without windows.
    "olmo2": Architecture("olmo3", assumed={WINDOW_PATTERN: 4}, names=_NORM_AFTER_ATTENTION),
    "phi3": Architecture("phi3", assumed={WINDOW_PATTERN: 0}),
}
