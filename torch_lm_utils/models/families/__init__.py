"""Every family and multimodal wrapper, by `model_type`. docs/architecture.md says how to add one."""

from torch_lm_utils.models.families import (
    gemma,
    gemma4,
    granite,
    lfm,
    llama,
    mistral,
    olmo,
    phi,
    qwen,
    qwen3_5,
    smollm,
)

FAMILIES = {
    family.model_type: family
    for family in (
        llama.LLAMA,
        mistral.MISTRAL,
        mistral.MINISTRAL,
        mistral.MINISTRAL3,
        qwen.QWEN2,
        qwen.QWEN3,
        qwen.QWEN3_MOE,
        qwen.QWEN3_VL_TEXT,
        qwen3_5.QWEN3_5_TEXT,
        qwen3_5.QWEN3_5_MOE_TEXT,
        gemma.GEMMA2,
        gemma.GEMMA3_TEXT,
        gemma4.GEMMA4_TEXT,
        gemma4.GEMMA4_UNIFIED_TEXT,
        granite.GRANITE,
        granite.GRANITE_MOE,
        lfm.LFM2,
        lfm.LFM2_MOE,
        lfm.LFM3,
        olmo.OLMO3,
        phi.PHI3,
        smollm.SMOLLM3,
    )
}
WRAPPERS = {
    wrapper.model_type: wrapper
    for wrapper in (
        smollm.IDEFICS3,
        smollm.SMOLVLM,
        gemma.GEMMA3,
        gemma4.GEMMA4,
        gemma4.GEMMA4_UNIFIED,
        lfm.LFM2_VL,
        lfm.LFM3_VL,
        mistral.MISTRAL3,
        qwen.QWEN3_VL,
        qwen3_5.QWEN3_5,
        qwen3_5.QWEN3_5_MOE,
    )
}
