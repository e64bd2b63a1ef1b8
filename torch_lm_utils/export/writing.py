"""Writing a model's programs for a runtime."""

from pathlib import Path

from torch_lm_utils.export.packing import pack
from torch_lm_utils.export.runtimes.base import Location, Runtime, Traced, quietly
from torch_lm_utils.export.stages import Stage
from torch_lm_utils.export.tracing import trace
from torch_lm_utils.models.weights import Weights
from torch_lm_utils.progress import progress

_ENDS = "embedding_and_head"


@quietly()
def write_programs(
    runtime: Runtime, stages: list[Stage], weights: Weights, folder: Path
) -> dict[str, Location]:
    """Write a program for each stage, and return their locations by name.

    Matrices must be float, int8 or int4. Stages that share weights are lowered together, and only one such
    group is in memory at a time.
    """
    groups: dict[str, list[Stage]] = {}
    for stage in stages:
        groups.setdefault(stage.name if stage.signature else _ENDS, []).append(stage)
    locations: dict[str, Location] = {}
    for stem, group in progress(groups.items(), "Exporting", unit="part"):
        packed = pack(runtime.packed, weights, (path for stage in group for path in stage.paths))
        programs = {
            stage.program_name: Traced(trace(stage, weights, packed), stage.outputs) for stage in group
        }
        locations |= runtime.write(folder, stem, programs)
    return locations
