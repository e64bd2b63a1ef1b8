"""Every family and multimodal wrapper, by `model_type`. docs/architecture.md says how to add one."""

from torch_lm_utils.models.families import gemma, granite, llama, mistral, olmo, phi, qwen, smollm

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
        gemma.GEMMA2,
        gemma.GEMMA3_TEXT,
        granite.GRANITE,
        granite.GRANITE_MOE,
        olmo.OLMO3,
        phi.PHI3,
        smollm.SMOLLM3,
    )
}
WRAPPERS = {
    wrapper.model_type: wrapper
    for wrapper in (smollm.IDEFICS3, smollm.SMOLVLM, gemma.GEMMA3, mistral.MISTRAL3, qwen.QWEN3_VL)
}
