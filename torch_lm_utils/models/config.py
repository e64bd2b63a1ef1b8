"""What a decoder computes, as data. `config_file.py` fills it from a `config.json`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch_lm_utils.models.blocks import Activation, Experts, Layer, Rope


@dataclass(frozen=True)
class DecoderConfig:
    """One decoder. Fields that transformers also has keep its names.

    Most fields sum up the whole model. `layers` spells out each layer's blocks, and is what gets run.
    """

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
    activation: Activation = "silu"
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
    logit_scale: float = 1.0
    """Multiplies the logits, before any soft cap."""
    layers: tuple[Layer, ...] = field(default=(), repr=False)

    @property
    def experts(self) -> Experts | None:
        """The mixture of experts in its sparse layers, or None for a dense model."""
        blocks = (layer.feed_forward.block for layer in self.layers)
        return next((block for block in blocks if isinstance(block, Experts)), None)
