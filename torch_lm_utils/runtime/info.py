"""What this install runs on."""

from importlib.metadata import version
from typing import Any

import torch

from torch_lm_utils import native
from torch_lm_utils.display import Summarized, Summary


class Info(Summarized, dict[str, Any]):
    """A dict that prints as a table."""

    def _summary(self) -> Summary:
        return Summary("torch_lm_utils", self)


def info() -> Info:
    """The backend, instruction set, thread count and CUDA build in use, and the reason for any fallback."""
    module = native.module
    return Info(
        version=version("torch_lm_utils"),
        torch=str(torch.__version__),
        backend="native" if module else "torch",
        fallback_reason=native.why_missing,
        instruction_set=native.kernels().name if module else None,
        supported_instruction_sets=[found.name for found in module.supported_kernels()] if module else [],
        threads=torch.get_num_threads(),
        cuda_build=module.cuda_version if module else None,
        cuda_devices=torch.cuda.device_count(),
    )
