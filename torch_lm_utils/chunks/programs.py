"""A `DecoderChunk`'s own programs: exporting one, and checking those that a user brings."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeGuard

import torch
from torch import Tensor

from torch_lm_utils.arguments import count_of
from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError, FormatError, UnsupportedError
from torch_lm_utils.export.constants import adapter_constants, flatten, is_layer_constant, layer_paths
from torch_lm_utils.export.lora_inputs import LoraInput, lora_inputs, lora_values
from torch_lm_utils.export.program import Function, Program
from torch_lm_utils.export.signature import Signature, Spec
from torch_lm_utils.export.stages import Stage, layers_stage
from torch_lm_utils.export.tracing import trace
from torch_lm_utils.external import internalize
from torch_lm_utils.models.weights import Weights
from torch_lm_utils.storage.formats.program_file import load_program
from torch_lm_utils.storage.system.paths import StrPath, local_path

if TYPE_CHECKING:
    from torch.export import ExportedProgram

ProgramSource: TypeAlias = (
    "ExportedProgram | StrPath | Callable[..., Any] | tuple[ExportedProgram | StrPath, Callable[..., Any]]"
)

LoraTargets: TypeAlias = Literal["attention", "all"]

_NO_INPUTS = (
    "The adapter has {}, which the program's LoRA inputs cannot hold. They take only plain LoRA, and only on "
    "attention unless you export with lora_targets='all'. Export without lora_rank to build any adapter in."
)


@dataclass(frozen=True)
class LoadedProgram:
    """One of `programs=`, checked against the chunk but not yet given an adapter."""

    name: str
    signature: Signature
    function: Function
    lora: Sequence[LoraInput] = ()
    constants: Mapping[str, Tensor] | None = None
    """None for a callable, which shows none."""

    def adapted(self, weights: Weights, *, has_adapter: bool) -> Program:
        """The program that runs as `weights` do. Raises `AdapterError` if it cannot take their adapter."""
        layers = self.signature.layers
        if self.constants is None:
            if has_adapter and adapter_constants(weights, layer_paths(weights, layers)):
                raise AdapterError(
                    f"{self.name} is a callable, which cannot be given an adapter. Pass (program, callable), "
                    "or leave adapter= out if the callable has it built in."
                )
        elif not self.lora:
            _check_weights(self.name, self.constants, weights, layers)
        return Program(self.signature, self.function, chunk_lora_values(weights, layers, self.lora))


def export_layers(weights: Weights, signature: Signature, lora: Sequence[LoraInput]) -> "ExportedProgram":
    """Trace the layers. With `lora`, the adapter's factors are inputs; without it, they are built in."""
    signature.check()
    chunk_lora_values(weights, signature.layers, lora)  # Refuses an adapter that does not fit.
    source = weights.unadapted if lora and weights.unadapted else weights
    return trace_floats(replace(layers_stage("chunk", source, signature), lora=lora), source)


def trace_floats(stage: Stage, weights: Weights) -> "ExportedProgram":
    weights.check_files()
    _check_floats(weights, stage.paths)
    return trace(stage, weights, {})


def chunk_lora_inputs(
    weights: Weights, layers: range, rank: int | None, targets: LoraTargets
) -> list[LoraInput]:
    """From the arguments of `DecoderChunk.export`."""
    if targets not in ("attention", "all"):
        raise ValueError(f"lora_targets must be 'attention' or 'all', not {targets!r}.")
    if targets == "all" and rank is None:
        raise ValueError("lora_targets needs lora_rank.")
    inputs = lora_inputs(weights, layer_paths(weights, layers), rank, attention_only=targets == "attention")
    if rank and not inputs:
        raise ValueError(
            f"lora_rank is for attention, and the layers in {layers} have none. Pass lora_targets='all'."
        )
    return inputs


def chunk_lora_values(weights: Weights, layers: range, inputs: Sequence[LoraInput]) -> list[Tensor]:
    return lora_values(weights, layer_paths(weights, layers), inputs, _NO_INPUTS)


def load_programs(
    sources: Mapping[int, ProgramSource], base: Weights, plain: Signature, cache_dtype: torch.dtype | None
) -> dict[int, LoadedProgram]:
    """Load and check `programs=`. `plain` is the signature of the chunk's `export()` with no options."""
    if not isinstance(sources, Mapping):
        raise TypeError("programs must map each token batch to its exported program or file.")
    if not sources:
        raise ValueError("programs is empty. Give one for each token batch, or None for the backend.")
    programs = {}
    for batch, source in sources.items():
        signature = replace(plain, token_batch=count_of("token_batch", batch, 1))
        programs[batch] = _load_program(source, base, signature, cache_dtype)
    dtypes = {program.signature.cache_dtype for program in programs.values()}
    if len(dtypes) > 1:
        raise ValueError(f"The programs must share one cache, but their cache dtypes are {dtypes}.")
    return programs


def _load_program(
    source: ProgramSource, base: Weights, plain: Signature, cache_dtype: torch.dtype | None
) -> LoadedProgram:
    name = f"The program for token batch {plain.token_batch}"
    plain.check()
    if _is_callable(source):
        return LoadedProgram(name, plain, _checked(name, plain, source))
    function = None
    if isinstance(source, tuple) and len(source) == 2 and callable(source[1]):
        source, function = source
    program = _loaded(source)
    name = name if program is source else str(source)
    inputs, outputs = _specs(program)
    step = [spec for spec in inputs if not spec.name.startswith("lora_")]
    signature = _exported_with(step, plain, cache_dtype)
    _check_specs(name, "input", step, signature.inputs())
    _check_specs(name, "output", outputs, signature.outputs())
    factors = inputs[len(step) :]
    if factors:
        _check_weights(name, program.state_dict, base, plain.layers)
    lora = _matched_lora(name, factors, base, plain.layers)
    function = _checked(name, signature, function or program.module())
    return LoadedProgram(name, signature, function, lora, program.state_dict)


def _is_callable(source: object) -> TypeGuard[Callable[..., Any]]:
    return callable(source) and not isinstance(source, torch.export.ExportedProgram)


def _check_floats(weights: Weights, paths: Sequence[str]) -> None:
    if not all(isinstance(linear.weight, Tensor) for linear in map(weights.linears.get, paths) if linear):
        raise UnsupportedError(
            "A chunk's program needs float weights, and these are quantised. Load a float checkpoint, "
            "without quantize=, or use model.export, which quantises for a runtime."
        )


def _checked(name: str, signature: Signature, function: Callable[..., Any]) -> Function:
    """Wrap `function` so that its outputs are checked on every call, as it may be the user's own."""

    def call(inputs: Sequence[Tensor]) -> list[Tensor]:
        results = function(*inputs)
        if not isinstance(results, Sequence):
            raise FormatError(f"{name} gave {type(results).__name__}, not a list or a tuple of outputs.")
        outputs = [torch.as_tensor(value, device=inputs[0].device) for value in results]
        specs = [Spec("", tuple(value.shape), value.dtype) for value in outputs]
        _check_specs(name, "output", specs, signature.outputs())
        return outputs

    return call


def _exported_with(inputs: Sequence[Spec], plain: Signature, cache_dtype: torch.dtype | None) -> Signature:
    """`plain`, with the options of `export` that the names and dtypes of a program's inputs record."""
    dtypes = {spec.name: spec.dtype for spec in inputs}
    stored = next((dtypes[name] for name in dtypes if name.startswith("k_cache_")), plain.cache_dtype)
    mask_dtype, is_split = dtypes.get("mask", plain.mask_dtype), "cos" in dtypes
    return replace(plain, cache_dtype=cache_dtype or stored, mask_dtype=mask_dtype, split_rotary=is_split)


def _check_specs(name: str, kind: str, specs: Sequence[Spec], expected: Sequence[Spec]) -> None:
    advice = "Export it from a chunk with the same layers, token_batch and cache_length."
    if len(specs) != len(expected):
        raise FormatError(f"{name} has {len(specs)} {kind}s, but the chunk needs {len(expected)}. {advice}")
    for index, (spec, wanted) in enumerate(zip(specs, expected, strict=True)):
        if (spec.shape, spec.dtype) != (wanted.shape, wanted.dtype):
            raise FormatError(
                f"{name}: {kind} {index} ({wanted.name.removeprefix('next_')}) has shape {list(spec.shape)} "
                f"and {spec.dtype}, but the chunk needs {list(wanted.shape)} and {wanted.dtype}. {advice}"
            )


def _check_weights(name: str, held: Mapping[str, Tensor], weights: Weights, layers: range) -> None:
    """Compare a program's constants with these layers. One that names its weights otherwise is trusted."""
    paths = layer_paths(weights, layers)
    wanted, base = flatten(weights, paths), flatten(weights.unadapted or weights, paths)
    for constant, tensor in held.items():
        if is_layer_constant(constant) and not tensor.numel():
            raise FormatError(f"{name} has no values for {constant}. Internalize all its weights.")
        if tensor.device != weights.device:
            raise FormatError(f"{name} was exported on {tensor.device}, not on {weights.device}.")

    def differs(constant: str) -> bool:
        is_in_both = constant in held and constant in wanted
        return not is_in_both or not held[constant].float().equal(wanted[constant].float())

    if constants := set(filter(is_layer_constant, held)):
        if not base.keys() <= constants:
            raise FormatError(
                f"{name} holds other layers than {layers}. If you have quantised it, pass program.module()."
            )
        _check_floats(weights, paths)
        if different := [key for key in base if wanted[key] is base[key] and differs(key)]:
            raise FormatError(
                f"{name} is another model's: it differs in {listing(different)}. Export it from this model."
            )
    adapted = adapter_constants(weights, paths).keys() | constants - base.keys()
    if different := sorted(filter(differs, adapted)):
        raise AdapterError(
            f"{name} has no LoRA inputs, and differs from the chunk's adapter in {listing(different)}. "
            "Give the chunk the adapter= that the program was exported with, or export it with lora_rank=."
        )


def _matched_lora(name: str, specs: Sequence[Spec], weights: Weights, layers: range) -> list[LoraInput]:
    """What a program's LoRA inputs are for, by their names."""
    paths = layer_paths(weights, layers)
    sides = {factor.spec.name: factor.side for factor in lora_inputs(weights, paths, 1)}
    if unknown := [spec.name for spec in specs if spec.name not in sides]:
        raise FormatError(f"{name} ends in inputs that are no LoRA factors of {layers}: {listing(unknown)}.")
    rank = next((spec.shape[-1] for spec in specs if sides[spec.name] == "a" and spec.shape), 1)
    known = {factor.spec.name: factor for factor in lora_inputs(weights, paths, rank)}
    inputs = [known[spec.name] for spec in specs]
    _check_specs(name, "LoRA input", specs, [factor.spec for factor in inputs])
    return inputs


def _loaded(source: object) -> "ExportedProgram":
    if isinstance(source, torch.export.ExportedProgram):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"A program must be an ExportedProgram, its file or a callable, not {type(source).__name__}."
        )
    path = local_path(source)
    program = load_program(path)
    # `externalize` leaves an empty tensor in the place of each weight.
    constants = [tensor for name, tensor in program.state_dict.items() if is_layer_constant(name)]
    return program if all(map(Tensor.numel, constants)) else internalize(path, into=program)


def _specs(program: "ExportedProgram") -> tuple[list[Spec], list[Spec]]:
    """The caller's inputs and outputs. One that is no tensor has the shape `()`."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}

    def spec(name: object) -> Spec:
        value = values.get(name)
        return Spec(str(name), tuple(getattr(value, "shape", ())), getattr(value, "dtype", torch.int64))

    signature = program.graph_signature
    return list(map(spec, signature.user_inputs)), list(map(spec, signature.user_outputs))
