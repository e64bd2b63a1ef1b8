"""Running an exported program in the place of a chunk's layers."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import Tensor

from torch_lm_utils.decoder.backends.base import Segment
from torch_lm_utils.decoder.backends.eager import TorchBackend
from torch_lm_utils.decoder.state import State
from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError, FormatError
from torch_lm_utils.export.constants import adapter_constants, flatten, is_layer_constant, layer_paths
from torch_lm_utils.export.lora_inputs import lora_slots, lora_values
from torch_lm_utils.export.signature import Signature, Slot
from torch_lm_utils.external import internalize
from torch_lm_utils.lora import is_lora_input_name
from torch_lm_utils.models.weights import Weights
from torch_lm_utils.precision import no_autocast
from torch_lm_utils.storage.program_file import load_program
from torch_lm_utils.storage.source import StrPath, local_path

if TYPE_CHECKING:
    from torch.export import ExportedProgram

ProgramSource: TypeAlias = "ExportedProgram | StrPath"


class Program:
    """A program that has been checked against a chunk, with its LoRA inputs filled."""

    def __init__(
        self,
        source: ProgramSource,
        weights: Weights,
        layers: range,
        token_batch: int,
        cache_length: int,
        cache_dtype: torch.dtype | None,
    ) -> None:
        program = _loaded(source)
        self._name = f"The program for token batch {token_batch}" if program is source else str(source)
        self._weights, self._unadapted = weights, weights.unadapted or weights
        inputs, outputs = _slots(program)
        step = [slot for slot in inputs if not is_lora_input_name(slot.name)]
        lora = [slot for slot in inputs if is_lora_input_name(slot.name)]

        # The choices that export leaves open are read from the program, and all else is checked.
        mask_dtype = step[1].dtype if len(step) > 1 else torch.float32
        cache_dtype = cache_dtype or (step[-1].dtype if step else torch.float16)
        joined = Signature(weights.config, layers, token_batch, cache_length, cache_dtype, mask_dtype, False)
        split = replace(joined, split_rotary=True)
        is_split = len(step) == len(split.inputs()) and step[len(joined.windows) + 1].shape[1:2] == (1,)
        self.signature = split if is_split else joined
        self.signature.check()
        self._check("input", step, self.signature.inputs())
        self._check("output", outputs, self.signature.outputs())
        self._check_weights(program.state_dict, layers)
        if lora:
            self._check_lora_inputs(lora, layers)
        elif weights.unadapted:
            self._check_built_in_adapter(program.state_dict, layers)

        filled = iter(lora_values(weights, layers, lora))
        self._lora = [next(filled) if is_lora_input_name(slot.name) else None for slot in inputs]
        self._module = program.module()

    def inputs(self, state: State, rows: Tensor, left: int) -> list[Tensor]:
        """As `Signature.values`, with the LoRA inputs in their places."""
        step = iter(self.signature.values(state, rows, left))
        return [next(step) if value is None else value for value in self._lora]

    def run(self, state: State, rows: Tensor, left: int) -> Tensor:
        """The outputs for the real `rows`, whose keys and values it writes to `state`.

        The program's own caches lose an old entry for each padded row. So only the real rows' new entries are
        taken from them, and the next step's are built afresh.
        """
        with torch.no_grad(), no_autocast():
            outputs: Sequence[Tensor] = self._module(*self.inputs(state, rows, left))
        hidden, *caches = outputs
        first = state.length - self.signature.token_batch + left
        positions = torch.arange(state.position, state.position + len(rows), device=rows.device)
        for index, cache in enumerate(state.caches.values()):
            cache.write(
                positions, torch.cat(caches[index :: len(state.caches)])[:, :, first : first + len(rows)]
            )
        return hidden[0, left : left + len(rows)]

    def _check(self, kind: str, found: Sequence[Slot], expected: Sequence[Slot]) -> None:
        advice = "Export it from a chunk with the same layers, token_batch and cache_length."
        if len(found) != len(expected):
            raise FormatError(
                f"{self._name} has {len(found)} {kind}s, but the chunk needs {len(expected)}. {advice}"
            )
        for index, (slot, wanted) in enumerate(zip(found, expected, strict=True)):
            if (slot.shape, slot.dtype) != (wanted.shape, wanted.dtype):
                raise FormatError(
                    f"{self._name}: {kind} {index} ({wanted.name}) has shape {list(slot.shape)} and "
                    f"{slot.dtype}, but the chunk needs {list(wanted.shape)} and {wanted.dtype}. {advice}"
                )

    def _check_weights(self, held: Mapping[str, Tensor], layers: range) -> None:
        """Names are enough to tell other layers. Comparing values would read the model's own weights too."""
        base = self._unadapted
        is_ours = any(map(is_layer_constant, held))
        if is_ours and not flatten(base, layer_paths(base, layers)).keys() <= held.keys():
            raise FormatError(f"{self._name} holds other layers than {layers}.")
        for name, tensor in held.items():
            if is_layer_constant(name) and not tensor.numel():
                raise FormatError(f"{self._name} has no values for {name}. Internalize all its weights.")
            if tensor.device != base.device:
                raise FormatError(
                    f"{self._name} was exported on {tensor.device}, but the model is on {base.device}."
                )

    def _check_lora_inputs(self, lora: Sequence[Slot], layers: range) -> None:
        rank = next((slot.shape[-1] for slot in lora if "_a_" in slot.name and slot.shape), 1)
        expected = {slot.name: slot for slot in lora_slots(self._weights.config, layers, rank)}
        if unknown := [slot.name for slot in lora if slot.name not in expected]:
            raise FormatError(f"{self._name} has LoRA inputs that {layers} cannot fill: {listing(unknown)}.")
        self._check("LoRA input", lora, [expected[slot.name] for slot in lora])

    def _check_built_in_adapter(self, held: Mapping[str, Tensor], layers: range) -> None:
        base, wanted = self._unadapted, adapter_constants(self._weights, layers)
        known = wanted.keys() | flatten(base, layer_paths(base, layers)).keys()
        different = [name for name in wanted if name not in held or not wanted[name].equal(held[name])]
        different += [name for name in held if is_layer_constant(name) and name not in known]
        if different:
            raise AdapterError(
                f"{self._name} has no LoRA inputs, and differs from this adapter in {listing(different)}. "
                "Export it with lora_rank=, or from a chunk with this adapter."
            )


class ProgramBackend(TorchBackend):
    """Runs a step of one sequence on a program, with `left` padded rows before its tokens."""

    def __init__(self, program: Program, left: int) -> None:
        self._program, self._left = program, left

    def _run_layers(self, segments: Sequence[Segment], hidden: Tensor, layers: range) -> Tensor:
        [segment] = segments
        return self._program.run(segment.state, hidden, self._left)


def _loaded(source: ProgramSource) -> "ExportedProgram":
    if isinstance(source, torch.export.ExportedProgram):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"A program must be an ExportedProgram or its file, not {type(source).__name__}.")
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
