"""Phi-3 and Phi-4: fused projections, partial rotary and longrope."""

from torch_lm_utils.models.families.family import Family

PHI3 = Family(
    "phi3",
    "Phi3ForCausalLM",
    {
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "partial_rotary_factor": 1.0,
    },
    fused=("qkv_proj.weight", "gate_up_proj.weight"),
    rope_aliases={"su": "longrope", "yarn": "longrope"},
)
