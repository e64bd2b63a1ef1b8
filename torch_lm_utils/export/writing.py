"""Writing a model's programs for a runtime."""

from collections.abc import Iterable
from pathlib import Path

from torch_lm_utils.export.constants import constant_name
from torch_lm_utils.export.packing import Packed
from torch_lm_utils.export.runtimes.base import Location, Runtime, Traced, quietly
from torch_lm_utils.export.stages import Stage
from torch_lm_utils.export.tracing import trace
from torch_lm_utils.models.weights import Weights
from torch_lm_utils.progress import progress
from torch_lm_utils.quant.quantized import Quantized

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
        packed = _packed(runtime, weights, (path for stage in group for path in stage.paths))
        programs = {
            stage.program_name: Traced(trace(stage, weights, packed), stage.outputs) for stage in group
        }
        locations |= runtime.write(folder, stem, programs, weights.is_tied and stem == _ENDS)
    return locations


def _packed(runtime: Runtime, weights: Weights, paths: Iterable[str]) -> dict[str, Packed]:
    """The quantised matrices in `paths`, packed for the runtime. Tied matrices and scales stay shared."""
    by_matrix: dict[Quantized, Packed] = {}
    scale_names: dict[int, str] = {}
    by_path = {}
    for path in filter(weights.linears.get, paths):
        if isinstance(matrix := weights.linears[path].weight, Quantized):
            scales = None
            if matrix.input_scales is not None:
                scales = scale_names.setdefault(id(matrix.input_scales), constant_name(path, "input_scales"))
            if matrix not in by_matrix:
                by_matrix[matrix] = runtime.packed(path, matrix, scales)
            by_path[path] = by_matrix[matrix]
    return by_path
