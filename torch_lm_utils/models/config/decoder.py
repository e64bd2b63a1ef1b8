"""What a decoder computes, as data. `config_file.py` fills it from a `config.json`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch_lm_utils.models.blocks import Attention, Experts, Layer, Recurrent, Rope


class PerLayerInputs(NamedTuple):
    """Gemma 4's second embedding, which gives every layer an input of its own."""

    size: int
    vocab_size: int
    padding_id: int
    """The token whose per-layer embeddings stand in for those of media that has none."""


@dataclass(frozen=True)
class DecoderConfig:
    """A model's sizes and settings, as `model.config` gives them. It is read-only.

    Fields that transformers also has keep its names, such as `hidden_size` and `num_hidden_layers`. Of a
    multimodal checkpoint, they describe the text decoder.

    `layers` lists each layer's blocks, and is what the backends run.
    `max_length` is the most tokens that a sequence can hold, and `fields` is the `config.json` as a dict.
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
    """`max_position_embeddings`, unless yarn extends it or longrope cuts it short."""
    biased: frozenset[str] = frozenset()
    """The projections that have a bias, such as `self_attn.q_proj`."""
    norm_offset: float = 0.0
    """Added to a norm's stored weight to give its gain."""
    embedding_scale: float = 1.0
    logit_softcap: float | None = None
    placeholder_id: int | None = None
    """The token that image rows replace, in a multimodal checkpoint."""
    fields: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """A `config.json` for this decoder alone, outside any multimodal wrapper."""
    logit_scale: float = 1.0
    """Multiplies the logits, before any soft cap."""
    layers: tuple[Layer, ...] = field(default=(), repr=False)
    final_norm: str = "model.norm"
    per_layer_inputs: PerLayerInputs | None = None
    audio_placeholder_id: int | None = None
    """The token that audio rows replace, if it is not `placeholder_id`."""
    why_no_images: str | None = field(default=None, repr=False)
    """Why an image's embeddings cannot simply take the place of tokens."""
    why_no_longer: str | None = field(default=None, repr=False)
    """Why `max_length` was lowered, if not because of the rope's scaling."""
    stored_fields: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """The `config.json` as it was read, with any wrapper, whose module paths PEFT needs."""

    @property
    def input_size(self) -> int:
        """The length of a token's embedding, followed by all of its per-layer embeddings."""
        per_layer = self.per_layer_inputs.size if self.per_layer_inputs else 0
        return self.hidden_size + self.num_hidden_layers * per_layer

    @property
    def recurrent_layers(self) -> dict[int, Recurrent]:
        """The mixers that keep a state of a fixed size, by layer."""
        blocks = enumerate(layer.mixer.block for layer in self.layers)
        return {index: block for index, block in blocks if not isinstance(block, Attention)}

    @property
    def attention_layers(self) -> dict[int, Attention]:
        """The other mixers, by layer."""
        blocks = enumerate(layer.mixer.block for layer in self.layers)
        return {index: block for index, block in blocks if isinstance(block, Attention)}

    @property
    def ropes(self) -> tuple[Rope | None, ...]:
        """Per layer. None: the layer has no position embedding."""
        return tuple(getattr(layer.mixer.block, "rope", None) for layer in self.layers)

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Per layer: how many tokens a token sees, itself included. None: all before it."""
        return tuple(getattr(layer.mixer.block, "window", None) for layer in self.layers)

    @property
    def experts(self) -> Experts | None:
        """The mixture of experts in its sparse layers, or None for a dense model."""
        blocks = (branch.block for layer in self.layers for branch in layer.walk())
        return next((block for block in blocks if isinstance(block, Experts)), None)
