"""What this install runs on."""

from typing import Any

import torch

from torch_lm_utils import native
from torch_lm_utils.display import Summarized, Summary
from torch_lm_utils.version import __version__


class Info(Summarized, dict[str, Any]):
    """A dict that prints as a table."""

    def _summary(self) -> Summary:
        return Summary("torch_lm_utils", self)


def info() -> Info:
    """Describe this install and the hardware that it will use.

    Returns:
        A dict that prints as a table, with these keys:
        version, torch: The versions of this package and of torch.
        backend: The default on the CPU: `"native"` (the C++ kernels) or `"torch"`.
        fallback_reason: Why the C++ kernels are missing, or None.
        instruction_set: The one in use, such as `"avx2"`, or None without the kernels.
        supported_instruction_sets: Those that this processor can run, fastest first.
        threads: How many the kernels use: `torch.get_num_threads()`, within any CPU quota.
        cuda_build: The CUDA version that the kernels were built with, or None.
        cuda_devices: The number of GPUs that torch finds.

    Raises:
        UnsupportedError: `TORCH_LM_ISA` names an instruction set that this processor lacks.
    """
    module = native.module
    return Info(
        version=__version__,
        torch=str(torch.__version__),
        backend="native" if module else "torch",
        fallback_reason=native.why_missing,
        instruction_set=native.kernels().name if module else None,
        supported_instruction_sets=[found.name for found in module.supported_kernels()] if module else [],
        threads=native.threads(),
        cuda_build=module.cuda_version if module else None,
        cuda_devices=torch.cuda.device_count(),
    )
