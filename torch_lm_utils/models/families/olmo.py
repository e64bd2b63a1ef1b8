"""Olmo 3: norms after each block and none before, and a window in three layers of four."""

from torch_lm_utils.models.blocks import Branch, Layer
from torch_lm_utils.models.config.fields import Fields
from torch_lm_utils.models.families.family import Family, with_attention
from torch_lm_utils.models.families.llama import SIZES

_THETA = 5e5


def _layer(usual: Layer, fields: Fields, index: int) -> Layer:
    return Layer(
        Branch(with_attention(usual, qk_norm="projection").mixer.block, None, "post_attention_layernorm"),
        Branch(usual.feed_forward.block, None, "post_feedforward_layernorm"),
    )


OLMO3 = Family(
    "olmo3",
    "Olmo3ForCausalLM",
    {
        **SIZES,
        "vocab_size": 50304,
        "rms_norm_eps": 1e-5,
        "attention_bias": False,
        "rope_theta": _THETA,
        "sliding_window": 4096,
        "layer_types": None,
    },
    layer=_layer,
    slides=lambda fields, index: (index + 1) % 4 != 0,
    sliding_theta=lambda fields: _THETA,  # In transformers, a top-level rope_theta reaches full layers only.
)
