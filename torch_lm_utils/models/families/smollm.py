"""SmolLM3, in which some layers have no rope, and SmolVLM. SmolLM2 is a llama."""

from dataclasses import replace

from torch_lm_utils.models.config.fields import Fields
from torch_lm_utils.models.families.family import Family, Wrapper, with_attention


def _rotates(fields: Fields, index: int) -> bool:
    """Despite the field's name, a 1 in `no_rope_layers` says that the layer has rope."""
    if fields.has("no_rope_layers"):
        listed, name = fields.entries("no_rope_layers", fields.integer("num_hidden_layers"), "layer")[index]
        return listed.integer(name, low=0, high=1) == 1
    return (index + 1) % fields.integer("no_rope_layer_interval") != 0


SMOLLM3 = Family(
    "smollm3",
    "SmolLM3ForCausalLM",
    {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 11008,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
        "attention_bias": False,
        "mlp_bias": False,
        "rope_theta": 2e6,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
        "use_sliding_window": False,
        "sliding_window": None,
        "layer_types": None,
    },
    slides=lambda fields, index: not _rotates(fields, index),
    layer=lambda usual, fields, index: usual if _rotates(fields, index) else with_attention(usual, rope=None),
)
IDEFICS3 = Wrapper("idefics3", "llama", 128257, tied=False, decoder_name="text_model")
SMOLVLM = replace(IDEFICS3, model_type="smolvlm")
