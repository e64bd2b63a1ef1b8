"""The backend that runs an exported folder's programs on their runtime."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from torch_lm_utils.decoder.backends.base import Backend, Segment, StepInputs, Taps, Wanted
from torch_lm_utils.errors import AdapterError, FormatError, UnsupportedError
from torch_lm_utils.export.lora_inputs import lora_values
from torch_lm_utils.export.plan import Plan
from torch_lm_utils.export.program import Function, Program, in_batches, run_programs
from torch_lm_utils.export.runtimes.base import Location
from torch_lm_utils.export.signature import Signature, pad_rows
from torch_lm_utils.export.stages import Stage
from torch_lm_utils.models.weights import Weights

_ONLY_PLAIN = (
    "An export's LoRA inputs hold only plain LoRA, and the adapter also has {}. Export the original "
    "model with adapter= to build this one in."
)


class FolderBackend(Backend):
    """The programs hold the base weights. Of the `Weights` that it is given, it reads only the adapter."""

    def __init__(
        self, plan: Plan, weights: Weights, locations: Mapping[str, Location], paths: Mapping[str, Path]
    ) -> None:
        """`paths` has each file of the `locations`. Raises `FormatError` for a program that does not fit."""
        super().__init__(weights.config)
        self.name, self.plan = plan.runtime.name, plan
        self._stages = {(stage.name, stage.token_batch): stage for stage in plan.stages(weights)}
        self._functions = {
            key: self._load(stage, locations[stage.program_name], paths)
            for key, stage in self._stages.items()
        }
        self._lora: WeakKeyDictionary[Weights, dict[str, list[Tensor]]] = WeakKeyDictionary()

    def lora_of(self, weights: Weights) -> dict[str, list[Tensor]]:
        """The values of each stage's LoRA inputs. Raises `AdapterError` if they cannot hold the adapter."""
        if weights not in self._lora:
            if weights.unadapted and not self.plan.lora_rank:
                raise AdapterError(
                    "This export has no LoRA inputs. Export the original model with lora_rank= to swap "
                    "adapters, or with adapter= to build one in."
                )
            stages = {stage.name: stage for stage in self._stages.values()}
            self._lora[weights] = {
                name: lora_values(weights, stage.paths, stage.lora, _ONLY_PLAIN)
                for name, stage in stages.items()
            }
        return self._lora[weights]

    def step(
        self,
        segments: Sequence[Segment],
        inputs: StepInputs,
        chunks: Sequence[range],
        wanted: Wanted,
        taps: Taps | None = None,
    ) -> Tensor:
        return super().step(segments, inputs, self.cut(chunks, ()), wanted, taps)

    def cut(self, chunks: Sequence[range], layers: Iterable[int]) -> list[range]:
        """The layers are cut as they were exported, whatever `chunks` says."""
        exported = [chunk for chunk in self.plan.chunks if chunks[0].start <= chunk.start < chunks[-1].stop]
        if super().cut(exported, layers) != exported:
            raise UnsupportedError(
                "An exported model shows only the outputs of whole chunks. For each layer's, export it with "
                f"chunks={self.config.num_hidden_layers}, or use the original model."
            )
        return exported

    def embed(self, weights: Weights, ids: Sequence[int]) -> Tensor:
        return self._embeddings(weights, ids)[0]

    def per_layer_embeddings(self, weights: Weights, ids: Sequence[int]) -> Tensor:
        return self._embeddings(weights, ids)[1]

    def per_layer_inputs(self, weights: Weights, rows: Tensor) -> Tensor:
        return self._run_rows("per_layer", weights, *rows.tensor_split([self.config.hidden_size], dim=1))[0]

    def head(self, weights: Weights, hidden: Tensor) -> Tensor:
        return self._run_rows("head", weights, hidden)[0]

    def _run(self, segments: Sequence[Segment], inputs: StepInputs, layers: range, wanted: Wanted) -> Tensor:
        name, outputs = f"chunk_{self.plan.chunks.index(layers)}", []
        signatures = {
            size: cast(Signature, self._stages[name, size].signature) for size in self.plan.token_batches
        }
        for segment, end in zip(segments, accumulate(segment.tokens for segment in segments), strict=True):
            weights, given = segment.weights, inputs[end - segment.tokens : end]
            lora = self.lora_of(weights)[name]
            programs = {
                size: Program(signatures[size], self._functions[name, size], lora) for size in signatures
            }
            rows = given if isinstance(given, Tensor) else self.embed(weights, given)
            hidden = run_programs(programs, segment, rows)
            outputs.append(self.head(weights, hidden[-1:]) if wanted == "logits" else hidden)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _embeddings(self, weights: Weights, ids: Sequence[int]) -> list[Tensor]:
        return self._run_rows("embedding", weights, torch.tensor(ids, dtype=torch.int64, device="cpu"))

    def _run_rows(self, name: str, weights: Weights, *inputs: Tensor) -> list[Tensor]:
        """The outputs of a stage that has no state, for any number of rows."""
        weights.check_files()
        count, runs = len(inputs[0]), []
        if not count:
            specs = self._stages[name, self.plan.token_batches[0]].outputs
            return [torch.empty(0, *spec.shape[2:], dtype=spec.dtype, device="cpu") for spec in specs]
        for rows, size in in_batches(count, self.plan.token_batches):
            padded = [pad_rows(value[rows], 0, size)[None].contiguous() for value in inputs]
            runs.append(self._functions[name, size]([*padded, *self.lora_of(weights)[name]]))
        outputs = runs[0] if len(runs) == 1 else [torch.cat(parts, 1) for parts in zip(*runs, strict=True)]
        return [output[0, :count] for output in outputs]

    def _load(self, stage: Stage, location: Location, paths: Mapping[str, Path]) -> Function:
        file, data = paths[location.file], paths.get(location.data or "")
        try:
            function, inputs, outputs = self.plan.runtime.load(file, data, location.method)
        except Exception as error:  # Runtimes raise many types, and every one means the same here.
            raise FormatError(f"{self.name} cannot load {file}: {error}") from error
        for specs, expected in (inputs, stage.all_inputs), (outputs, stage.outputs):
            if [spec[1:] for spec in specs] != [spec[1:] for spec in expected]:
                raise FormatError(
                    f"{file} does not have the inputs and outputs that are described for {stage.name} at a "
                    f"token batch of {stage.token_batch}. It may be from another export."
                )
        return function
