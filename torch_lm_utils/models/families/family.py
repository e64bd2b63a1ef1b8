"""The form in which a model family is described. `families/` has one file for each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch_lm_utils.models.blocks import Activation, Branch, Experts, Layer
from torch_lm_utils.models.config.fields import MAX_EXPERTS, MAX_WIDTH, Fields

FULL, SLIDING = "full_attention", "sliding_attention"
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


@dataclass(frozen=True)
class Family:
    """One `model_type` of transformers, described by how it differs from llama.

    Its functions get the config's fields, with `defaults` filled in.
    """

    model_type: str
    architecture: str
    defaults: Mapping[str, Any]
    """transformers' defaults for the fields that this family reads. It ignores those of other families."""
    traits: Callable[[Fields], Mapping[str, Any]] = lambda fields: {}
    """The fields of `DecoderConfig` that are not as in llama."""
    layer: Callable[[Layer, Fields, int], Layer] = lambda usual, fields, index: usual
    """The layer at an index, given the one that llama would have there."""
    derived: Callable[[Fields], Mapping[str, Any]] = lambda fields: {}
    """Fields that transformers works out from the others, or that the family spells in its own way."""
    layer_fields: Callable[[Fields, int], Mapping[str, Any]] = lambda fields, index: {}
    """The fields about heads in which one layer differs from the rest."""
    layer_types: tuple[str, ...] = (FULL, SLIDING)
    """What the field of that name may list."""
    slides: Callable[[Fields, int], bool] = lambda fields, index: True
    """Whether a layer takes the window, if there is one and `layer_types` does not say."""
    sliding_theta: Callable[[Fields], float] | None = None
    """Set if sliding layers have a rope of their own: its base, unless `rope_parameters` gives one."""
    rope_aliases: Mapping[str, str] = field(default_factory=dict)
    fused: tuple[str, ...] = ()
    """The fusions of its blocks that the family's checkpoints use. Any of them is read."""
    stored_names: Mapping[str, str] = field(default_factory=dict)
    """The tensors of a layer that the family's checkpoints name otherwise. `*` is an expert's number."""
    standalone: Callable[[Fields], Mapping[str, Any]] = lambda fields: {}
    """The fields to change, for transformers to run this decoder alone and as it runs here."""


@dataclass(frozen=True)
class Wrapper:
    """A multimodal `model_type`, whose decoder is described by its `text_config`."""

    model_type: str
    text_type: str
    placeholder_id: int
    placeholder_field: str = "image_token_id"
    tied: bool = True
    audio_placeholder_id: int | None = None
    caps_logits: bool = False
    """Whether its head has the decoder's soft cap."""
    decoder_name: str = "language_model"
    """The decoder's module in transformers, under `model`."""


def with_attention(usual: Layer, **changes: Any) -> Layer:
    """`usual` with these fields of its attention changed."""
    return usual.with_mixer(replace(usual.mixer.block, **changes))


def with_gemma_norms(usual: Layer) -> Layer:
    """`usual` with a norm after each block as well as before it."""
    return Layer(
        Branch(usual.mixer.block, "input_layernorm", "post_attention_layernorm"),
        Branch(usual.feed_forward.block, "pre_feedforward_layernorm", "post_feedforward_layernorm"),
    )


def read_activation(fields: Fields) -> Activation:
    name = "hidden_activation" if "hidden_activation" in fields.values else "hidden_act"
    return _ACTIVATIONS[fields.choice(name, _ACTIVATIONS)]


def read_experts(
    fields: Fields,
    name: str,
    router: str,
    *,
    count: str = "num_experts",
    chosen: str = "num_experts_per_tok",
    width: str = "moe_intermediate_size",
) -> Experts:
    """The block in the module `name`, with its sizes from the fields that the keywords name."""
    experts = fields.integer(count, high=MAX_EXPERTS)
    sizes = (experts, fields.integer(chosen, high=experts), fields.integer(width, high=MAX_WIDTH))
    renormalize = fields.over({"norm_topk_prob": True}).flag("norm_topk_prob")
    return Experts(name, router, *sizes, read_activation(fields), renormalize)


def layer_type(fields: Fields, index: int) -> str:
    """An entry of `layer_types`, in a family that always has them."""
    return str(fields.values["layer_types"][index])
