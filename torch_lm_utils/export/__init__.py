"""A chunk's layers as `torch.export` programs: tracing them, and running them in the layers' place."""

from torch_lm_utils.export.lora_inputs import lora_slots, lora_values
from torch_lm_utils.export.program import Program, ProgramBackend, ProgramSource
from torch_lm_utils.export.signature import Signature
from torch_lm_utils.export.tracing import export_head, export_layers

__all__ = [
    "Program",
    "ProgramBackend",
    "ProgramSource",
    "Signature",
    "export_head",
    "export_layers",
    "lora_slots",
    "lora_values",
]
