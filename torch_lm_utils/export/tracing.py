"""Tracing a stage into a `torch.export` program whose matrix products a compiler can take unchanged."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from torch_lm_utils.decoder.linear import adapt
from torch_lm_utils.decoder.modules import Modules
from torch_lm_utils.export.constants import flatten, unflatten
from torch_lm_utils.export.packing import Packed
from torch_lm_utils.export.signature import Spec
from torch_lm_utils.export.stages import Stage
from torch_lm_utils.models.weights import Weights
from torch_lm_utils.precision import no_autocast
from torch_lm_utils.quant.layout import GROUP_COLUMNS
from torch_lm_utils.quant.rotation import hadamard

if TYPE_CHECKING:
    from torch.export import ExportedProgram

_HADAMARD = "hadamard"


@no_autocast()
def trace(stage: Stage, weights: Weights, packed: Mapping[str, Packed]) -> "ExportedProgram":
    """`packed` has the stage's quantised matrices by path, and may have others."""
    packed = {path: packed[path] for path in stage.paths if path in packed}
    # XNNPACK takes a product only if a float32 constant goes straight into it, with no cast or slice.
    constants = {
        name: tensor.float() if tensor.is_floating_point() else tensor
        for name, tensor in flatten(weights, stage.paths).items()
    }
    for matrix in packed.values():
        constants |= matrix.constants
        if matrix.input_scales:
            constants[_HADAMARD] = hadamard(torch.eye(GROUP_COLUMNS, dtype=torch.float32, device="cpu"))

    def run(named: Mapping[str, Tensor]) -> Any:
        factors: dict[str, list[Tensor]] = {}
        for spec, path, _ in stage.lora:
            factors.setdefault(path, []).append(named[spec.name])
        traced = unflatten(weights, stage.paths, named)
        modules = _ProgramModules([traced], [stage.token_batch], named=named, packed=packed, factors=factors)
        results = zip(stage.compute(modules, named), stage.outputs, strict=True)
        outputs = tuple(value.reshape(spec.shape).contiguous() for value, spec in results)
        return outputs[0] if stage.name == "head" else outputs

    return _export(run, constants, stage.all_inputs, weights.device)


@dataclass(frozen=True, kw_only=True)
class _ProgramModules(Modules):
    """Adds what only programs have: a runtime's quantised operators, and LoRA factors that are inputs."""

    named: Mapping[str, Tensor]
    """The program's constants and inputs."""
    packed: Mapping[str, Packed]
    factors: Mapping[str, Sequence[Tensor]]
    rotated: dict[str, Tensor] = field(default_factory=dict)
    """By their scales' name, the inputs that have been rotated. Several matrices may share one."""

    def linear(self, name: str, x: Tensor) -> Tensor:
        path = self.prefix + name
        linear = self.weights[0].linears[path]
        if isinstance(linear.weight, Tensor):
            y = F.linear(x, linear.weight)
        else:
            y = self.packed[path].multiply(self._input_of(self.packed[path], x), self.named)
        y = adapt(linear, x, y)
        return y + _product(x, *self.factors[path]) if path in self.factors else y

    def look_up(self, name: str, ids: Tensor) -> Tensor:
        matrix = self.packed.get(name)
        rows = matrix.look_up(ids, self.named) if matrix else super().look_up(name, ids)
        if name not in self.factors:
            return rows
        a, b = self.factors[name]
        return rows + _product(a.index_select(0, ids), b)

    def _input_of(self, matrix: Packed, x: Tensor) -> Tensor:
        """`x` padded to whole groups, and Hadamard-transformed if the matrix is: see `quant/rotation.py`."""
        padding = -x.shape[1] % GROUP_COLUMNS

        def padded(rows: Tensor) -> Tensor:
            return F.pad(rows, (0, padding)) if padding else rows

        if (scales := matrix.input_scales) is None:
            return padded(x)
        if scales not in self.rotated:
            groups = padded(x * self.named[scales]).reshape(-1, GROUP_COLUMNS)
            self.rotated[scales] = F.linear(groups, self.named[_HADAMARD]).view(len(x), -1)
        return self.rotated[scales]


def _product(x: Tensor, *matrices: Tensor) -> Tensor:
    """Matrices that are inputs go through `bmm`, the only product that XNNPACK takes without a constant."""
    x = x.reshape(1, *x.shape)
    for matrix in matrices:
        x = x.bmm(matrix.view(1, *matrix.shape))
    return x.flatten(0, 1)


def _export(
    function: Callable[[Mapping[str, Tensor]], Any],
    constants: Mapping[str, Tensor],
    specs: Sequence[Spec],
    device: torch.device,
) -> "ExportedProgram":
    """Trace a function of the constants, which become buffers, and the specs, which become named inputs."""
    module = torch.nn.Module()
    for name, tensor in constants.items():
        # The same memory as a storage of its own: torch cannot reliably save a slice, such as a fused q_proj.
        module.register_buffer(name, from_dlpack(tensor.contiguous()))

    def call(*inputs: Tensor) -> Any:
        given = {spec.name: value for spec, value in zip(specs, inputs, strict=True)}
        return function({name: getattr(module, name) for name in constants} | given)

    # torch.export names a program's inputs after the parameters of `forward`.
    parameters = [inspect.Parameter(spec.name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for spec in specs]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    module.forward = call
    examples = tuple(torch.empty(spec.shape, dtype=spec.dtype, device=device) for spec in specs)
    program = torch.export.export(module, examples, strict=False)
    program.example_inputs = None  # They would put a whole cache into the saved file.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It has paths on this computer, and programs are for shipping.
    return program
