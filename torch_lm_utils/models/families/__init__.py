"""Every family and multimodal wrapper, by `model_type`. CONTRIBUTING.md says how to add one."""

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
from torch_lm_utils.models.families.family import Family, Wrapper

_FILES = (llama, mistral, qwen, qwen3_5, gemma, gemma4, granite, lfm, olmo, phi, smollm)
_DEFINED = [value for file in _FILES for value in vars(file).values()]

FAMILIES = {family.model_type: family for family in _DEFINED if isinstance(family, Family)}
WRAPPERS = {wrapper.model_type: wrapper for wrapper in _DEFINED if isinstance(wrapper, Wrapper)}
