"""One file for each runtime whose programs `load_model` runs. Each imports its packages when it is used."""

from torch_lm_utils.export.runtimes.base import Runtime
from torch_lm_utils.export.runtimes.executorch import ExecuTorch
from torch_lm_utils.export.runtimes.onnx import Onnx

RUNTIMES: dict[str, type[Runtime]] = {runtime.name: runtime for runtime in (ExecuTorch, Onnx)}
PROGRAM_SUFFIXES = (".litertlm", *(suffix for runtime in RUNTIMES.values() for suffix in runtime.suffixes))
