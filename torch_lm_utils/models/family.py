"""The form in which a model family is described. `families/` has one file for each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch_lm_utils.models.blocks import Layer
from torch_lm_utils.models.fields import Fields


@dataclass(frozen=True)
class Family:
    """One `model_type` of transformers, told as what sets it apart from llama.

    Its functions get the config's fields, with `defaults` filled in.
    """

    model_type: str
    architecture: str
    defaults: Mapping[str, Any]
    """transformers' defaults for the fields that this family reads. It ignores those of other families."""
    traits: Callable[[Fields], Mapping[str, Any]] = lambda fields: {}
    """The fields of `DecoderConfig` that are not as in llama."""
    layer: Callable[[Layer, Fields, int], Layer] = lambda usual, fields, index: usual
    """The layer at an index, given the one that the rest of the `DecoderConfig` implies."""
    slides: Callable[[Fields, int], bool] = lambda fields, index: True
    """Whether a layer takes the window, if there is one and `layer_types` does not say."""
    rotates: Callable[[Fields, int], bool] = lambda fields, index: True
    """Whether a layer has rope."""
    sliding_theta: Callable[[Fields], float] | None = None
    """Set if sliding layers have a rope of their own: its base, unless `rope_parameters` gives one."""
    rope_aliases: Mapping[str, str] = field(default_factory=dict)
    fused: tuple[str, ...] = ()
    """The fusions of its blocks that the family's checkpoints use. Any of them is read."""
    stored_names: Mapping[str, str] = field(default_factory=dict)
    """The tensors of a layer that the family's checkpoints name otherwise than its modules do."""
    standalone: Callable[[Fields], Mapping[str, Any]] | None = None
    """Set if transformers has no text-only model of this type: the config of another that does the same."""
    why_no_images: str | None = None
    """Why an image's embeddings cannot simply take the place of tokens."""


@dataclass(frozen=True)
class Wrapper:
    """A multimodal `model_type`, whose decoder is described by its `text_config`."""

    model_type: str
    text_type: str
    tied: bool
    placeholder_field: str
    placeholder_id: int


def with_mixer(layer: Layer, **changes: Any) -> Layer:
    """`layer` with these fields of its mixer changed."""
    return layer._replace(mixer=replace(layer.mixer, block=replace(layer.mixer.block, **changes)))


def with_feed_forward(layer: Layer, block: Any) -> Layer:
    """`layer` with another feed-forward block between the same norms."""
    return layer._replace(feed_forward=replace(layer.feed_forward, block=block))
