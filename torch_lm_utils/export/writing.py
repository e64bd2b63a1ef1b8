"""Writing a model's programs for a runtime."""

from collections.abc import Iterable
from pathlib import Path

from torch_lm_utils.export.constants import constant_name
from torch_lm_utils.export.lora_inputs import lora_inputs
from torch_lm_utils.export.packing import Packed
from torch_lm_utils.export.plan import Plan
from torch_lm_utils.export.runtimes.base import Location, Traced, quietly
from torch_lm_utils.export.stages import Stage
from torch_lm_utils.export.tracing import trace
from torch_lm_utils.models.weights import Weights
from torch_lm_utils.progress import progress
from torch_lm_utils.quant.quantized import Quantized

_ENDS = "embedding_and_head"


@quietly()
def write_programs(plan: Plan, weights: Weights, folder: Path) -> dict[tuple[str, int], Location]:
    """Write every program, and return their locations by stage name and token batch.

    Matrices must be float, int8 or int4. Stages that share weights are lowered together, and only one such
    group is in memory at a time.
    """
    groups: dict[str, list[Stage]] = {}
    for stage in plan.all_stages(weights):
        groups.setdefault(stage.name if stage.signature else _ENDS, []).append(stage)
    locations: dict[tuple[str, int], Location] = {}
    for stem, stages in progress(groups.items(), "Exporting", unit="part"):
        packed = _packed(plan, weights, dict.fromkeys(path for stage in stages for path in stage.paths))
        names, programs = [f"{stage.name}_batch_{stage.token_batch}" for stage in stages], {}
        for name, stage in zip(names, stages, strict=True):
            lora = lora_inputs(weights, stage.paths, plan.lora_rank)
            own = {path: packed[path] for path in stage.paths if path in packed}
            programs[name] = Traced(trace(stage, weights, lora, own), stage.outputs)
        written = plan.runtime.write(folder, stem, programs, weights.is_tied and stem == _ENDS)
        locations |= {
            (own.name, own.token_batch): written[name] for name, own in zip(names, stages, strict=True)
        }
    return locations


def _packed(plan: Plan, weights: Weights, paths: Iterable[str]) -> dict[str, Packed]:
    """The quantised matrices in `paths`, packed for the runtime. Tied matrices and scales stay shared."""
    found: dict[Quantized, Packed] = {}
    scale_names: dict[int, str] = {}
    packed = {}
    for path in filter(weights.linears.get, paths):
        if isinstance(matrix := weights.linears[path].weight, Quantized):
            scales = None
            if matrix.input_scales is not None:
                scales = scale_names.setdefault(id(matrix.input_scales), constant_name(path, "input_scales"))
            if matrix not in found:
                found[matrix] = plan.runtime.packed(path, matrix, scales)
            packed[path] = found[matrix]
    return packed
