"""A `DecoderChunk`'s own programs: exporting one, and checking those that a user brings."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError, FormatError, UnsupportedError
from torch_lm_utils.export.constants import adapter_constants, flatten, is_layer_constant, layer_paths
from torch_lm_utils.export.lora_inputs import LoraInput, lora_inputs, lora_values
from torch_lm_utils.export.program import Program
from torch_lm_utils.export.signature import Signature, Slot
from torch_lm_utils.export.stages import Stage, head_stage, layers_stage
from torch_lm_utils.export.tracing import trace
from torch_lm_utils.external import internalize
from torch_lm_utils.lora import is_lora_input_name
from torch_lm_utils.models.weights import Weights
from torch_lm_utils.storage.program_file import load_program
from torch_lm_utils.storage.source import StrPath, local_path

if TYPE_CHECKING:
    from torch.export import ExportedProgram

ProgramSource: TypeAlias = (
    "ExportedProgram | StrPath | Callable[..., Any] | tuple[ExportedProgram | StrPath, Callable[..., Any]]"
)

_ONLY_ATTENTION = (
    "A chunk's LoRA inputs hold only plain LoRA on attention, and the adapter also has {}. Export without "
    "lora_rank to build the adapter in, or use model.export, which has inputs for every projection."
)


def export_layers(weights: Weights, signature: Signature, lora_rank: int | None) -> "ExportedProgram":
    """Trace the layers. With `lora_rank`, LoRA factors are inputs; without it, the adapter is built in."""
    signature.check()
    lora, _ = attention_lora(weights, signature.layers, lora_rank)
    source = weights.unadapted if lora and weights.unadapted else weights
    return _trace_floats(layers_stage("chunk", source, signature), source, lora)


def export_head(weights: Weights, token_batch: int) -> "ExportedProgram":
    return _trace_floats(head_stage(weights, token_batch), weights, [])


def attention_lora(weights: Weights, layers: range, rank: int | None) -> tuple[list[LoraInput], list[Tensor]]:
    """The LoRA inputs of a chunk's program, and their values. Refuses an adapter that they cannot hold."""
    paths = layer_paths(weights, layers)
    inputs = lora_inputs(weights, paths, rank, attention_only=True)
    if rank and not inputs:
        raise ValueError(f"lora_rank is for attention, and the layers in {layers} have none.")
    return inputs, lora_values(weights, paths, inputs, _ONLY_ATTENTION)


def checked_program(
    source: ProgramSource, weights: Weights, usual: Signature, cache_dtype: torch.dtype | None
) -> Program:
    """Load and check one value of `programs=`. `usual` is the signature of the chunk's plain `export()`."""
    name = f"The program for token batch {usual.token_batch}"
    function: Callable[..., Any] | None = None
    if isinstance(source, tuple) and len(source) == 2 and callable(source[1]):
        source, function = source
    elif callable(source) and not isinstance(source, torch.export.ExportedProgram):
        usual.check()
        return _program(name, usual, source, [])
    program = _loaded(source)
    name = name if program is source else str(source)
    inputs, outputs = _slots(program)
    step = [slot for slot in inputs if not is_lora_input_name(slot.name)]
    signature = _signature(step, usual, cache_dtype)
    signature.check()
    _check_slots(name, "input", step, signature.inputs())
    _check_slots(name, "output", outputs, signature.outputs())
    _check_weights(name, program.state_dict, weights.unadapted or weights, usual.layers)
    lora = [slot for slot in inputs if slot not in step]
    values = _lora_values(name, lora, weights, usual.layers) if lora else []
    if weights.unadapted and not lora:
        _check_built_in_adapter(name, program.state_dict, weights, usual.layers)
    return _program(
        name, signature, function or program.module(), values, [*map([*step, *lora].index, inputs)]
    )


def _trace_floats(stage: Stage, weights: Weights, lora: Sequence[LoraInput]) -> "ExportedProgram":
    if not all(isinstance(own.weight, Tensor) for own in map(weights.linears.get, stage.paths) if own):
        raise UnsupportedError(
            "Export needs float weights, and these are quantised. Load a float checkpoint, without "
            "quantize=, or use model.export, which quantises for a runtime."
        )
    return trace(stage, weights, lora)


def _program(
    name: str,
    signature: Signature,
    function: Callable[..., Any],
    lora: list[Tensor],
    order: Sequence[int] = (),
) -> Program:
    """Wrap `function` so that its outputs are checked on every call, as it may be the user's own."""

    def call(inputs: Sequence[Tensor]) -> list[Tensor]:
        found = function(*inputs)
        if not isinstance(found, Sequence):
            raise FormatError(f"{name} gave {type(found).__name__}, not a list or a tuple of its outputs.")
        outputs = [torch.as_tensor(value, device=inputs[0].device) for value in found]
        slots = [Slot("", tuple(value.shape), value.dtype) for value in outputs]
        _check_slots(name, "output", slots, signature.outputs())
        return outputs

    return Program(signature, call, lora, order)


def _signature(step: Sequence[Slot], usual: Signature, cache_dtype: torch.dtype | None) -> Signature:
    """Work out from a program's inputs which mask dtype, rotary form and cache dtype it was exported with."""
    split = replace(usual, split_rotary=True)
    is_split = len(step) == len(split.inputs()) != len(usual.inputs())
    signature = split if is_split and step[len(usual.masks) + 1].shape[1:2] == (1,) else usual
    dtypes = {wanted.name: slot.dtype for wanted, slot in zip(signature.inputs(), step, strict=False)}
    found = next((dtype for name, dtype in dtypes.items() if "_cache_" in name), usual.cache_dtype)
    return replace(signature, cache_dtype=cache_dtype or found, mask_dtype=dtypes.get("mask", torch.float32))


def _check_slots(name: str, kind: str, found: Sequence[Slot], expected: Sequence[Slot]) -> None:
    advice = "Export it from a chunk with the same layers, token_batch and cache_length."
    if len(found) != len(expected):
        raise FormatError(f"{name} has {len(found)} {kind}s, but the chunk needs {len(expected)}. {advice}")
    for index, (slot, wanted) in enumerate(zip(found, expected, strict=True)):
        if (slot.shape, slot.dtype) != (wanted.shape, wanted.dtype):
            raise FormatError(
                f"{name}: {kind} {index} ({wanted.name.removeprefix('next_')}) has shape {list(slot.shape)} "
                f"and {slot.dtype}, but the chunk needs {list(wanted.shape)} and {wanted.dtype}. {advice}"
            )


def _check_weights(name: str, held: Mapping[str, Tensor], base: Weights, layers: range) -> None:
    """Check by name that it holds these layers. Comparing values would read the model's weights too."""
    is_ours = any(map(is_layer_constant, held))
    if is_ours and not flatten(base, layer_paths(base, layers)).keys() <= held.keys():
        raise FormatError(f"{name} holds other layers than {layers}.")
    for constant, tensor in held.items():
        if is_layer_constant(constant) and not tensor.numel():
            raise FormatError(f"{name} has no values for {constant}. Internalize all its weights.")
        if tensor.device != base.device:
            raise FormatError(f"{name} was exported on {tensor.device}, but the model is on {base.device}.")


def _lora_values(name: str, slots: Sequence[Slot], weights: Weights, layers: range) -> list[Tensor]:
    rank = next((slot.shape[-1] for slot in slots if "_a_" in slot.name and slot.shape), 1)
    paths = layer_paths(weights, layers)
    known = {own.slot.name: own for own in lora_inputs(weights, paths, rank, attention_only=True)}
    if unknown := [slot.name for slot in slots if slot.name not in known]:
        raise FormatError(f"{name} has LoRA inputs that {layers} cannot fill: {listing(unknown)}.")
    inputs = [known[slot.name] for slot in slots]
    _check_slots(name, "LoRA input", slots, [own.slot for own in inputs])
    return lora_values(weights, paths, inputs, _ONLY_ATTENTION)


def _check_built_in_adapter(name: str, held: Mapping[str, Tensor], weights: Weights, layers: range) -> None:
    paths = layer_paths(weights, layers)
    wanted = adapter_constants(weights, paths)
    known = wanted.keys() | flatten(weights.unadapted or weights, paths).keys()
    different = [own for own in wanted if own not in held or not wanted[own].float().equal(held[own].float())]
    different += [own for own in held if is_layer_constant(own) and own not in known]
    if different:
        raise AdapterError(
            f"{name} has no LoRA inputs, and differs from this adapter in {listing(different)}. "
            "Export it with lora_rank=, or from a chunk with this adapter."
        )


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
    is_hollow = any(
        is_layer_constant(name) and not value.numel() for name, value in program.state_dict.items()
    )
    return internalize(path, into=program) if is_hollow else program


def _slots(program: "ExportedProgram") -> tuple[list[Slot], list[Slot]]:
    """The caller's inputs and outputs. One that is no tensor has the shape `()`."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}

    def slot(name: object) -> Slot:
        value = values.get(name)
        return Slot(str(name), tuple(getattr(value, "shape", ())), getattr(value, "dtype", torch.int64))

    signature = program.graph_signature
    return list(map(slot, signature.user_inputs)), list(map(slot, signature.user_outputs))
