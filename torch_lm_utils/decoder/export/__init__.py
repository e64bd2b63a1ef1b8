"""A chunk's layers as `torch.export` programs: tracing them, and running them in the layers' place."""

from torch_lm_utils.decoder.export.lora_inputs import lora_slots, lora_values
from torch_lm_utils.decoder.export.program import Program, ProgramSource
from torch_lm_utils.decoder.export.signature import Signature
from torch_lm_utils.decoder.export.tracing import export_head, export_layers

__all__ = [
    "Program",
    "ProgramSource",
    "Signature",
    "export_head",
    "export_layers",
    "lora_slots",
    "lora_values",
]
