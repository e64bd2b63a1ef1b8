"""What a decoder computes, as data. `families.py` fills it from a `config.json`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Rope:
    """The arguments of one `RotaryTable`. `dim` is under `head_dim` for partial rotary."""

    dim: int
    base: float
    scaling: Mapping[str, Any] | None = field(default=None, hash=False)


@dataclass(frozen=True)
class DecoderConfig:
    """One decoder. Fields that transformers also has keep its names."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    tie_word_embeddings: bool

    max_length: int
    """The positions that can be decoded exactly: fewer than `max_position_embeddings` with longrope."""
    ropes: tuple[Rope | None, ...] = field(repr=False)
    """Per layer. None: the layer has no position embedding."""
    windows: tuple[int | None, ...] = field(repr=False)
    """Per layer: how many tokens a token sees, itself included. None: all before it."""
    attention_scale: float
    """Multiplies each query-key product."""
    activation: Literal["silu", "gelu_tanh"] = "silu"
    biased: frozenset[str] = frozenset()
    """The projections that have a bias, such as `self_attn.q_proj`."""
    fused: bool = False
    """The checkpoint has `qkv_proj` and `gate_up_proj`."""
    qk_norm: bool = False
    """Each query and key head is normalised before rope."""
    sandwich_norms: bool = False
    """Attention and the MLP have a norm after them as well as before."""
    norm_offset: float = 0.0
    """Added to a norm's stored weight to give its gain."""
    embedding_scale: float = 1.0
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    placeholder_id: int | None = None
    """The token that image rows replace, in a multimodal checkpoint."""
    fields: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """A `config.json` for this decoder alone, outside any multimodal wrapper."""
