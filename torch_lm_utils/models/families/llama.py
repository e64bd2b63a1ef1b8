"""Llama, which every other family is compared with."""

from torch_lm_utils.models.families.family import Family

SIZES = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
"""The sizes of Llama 2 7B, on which transformers bases the defaults of several other families."""

LLAMA = Family("llama", "LlamaForCausalLM", {**SIZES, "attention_bias": False, "mlp_bias": False})
