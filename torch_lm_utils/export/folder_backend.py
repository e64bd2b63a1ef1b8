"""The backend that runs an exported folder's programs on their runtime."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import cast
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.decoder.backends.base import Backend, Segment, StepInputs, Taps, Wanted
from torch_lm_utils.errors import AdapterError, FormatError, UnsupportedError
from torch_lm_utils.export.lora_inputs import lora_inputs, lora_values
from torch_lm_utils.export.plan import Plan
from torch_lm_utils.export.program import Function, Program, in_batches, run_programs
from torch_lm_utils.export.runtimes.base import Location
from torch_lm_utils.export.signature import Signature
from torch_lm_utils.export.stages import Stage
from torch_lm_utils.models.weights import Weights

_ONLY_PLAIN = (
    "An export's LoRA inputs hold only plain LoRA, and the adapter also has {}. Export the original "
    "model with adapter= to build this one in."
)


class FolderBackend(Backend):
    """The programs hold the base weights. Of the `Weights` that it is given, it reads only the adapter."""

    def __init__(
        self,
        plan: Plan,
        weights: Weights,
        locations: Mapping[tuple[str, int], Location],
        paths: Mapping[str, Path],
    ) -> None:
        """`paths` has each file of the `locations`. Raises `FormatError` for a program that does not fit."""
        super().__init__(weights.config)
        self.name, self.plan = plan.runtime.name, plan
        self._stages: dict[str, dict[int, Stage]] = {}
        self._functions: dict[tuple[str, int], Function] = {}
        for tokens in plan.token_batches:
            for stage in plan.stages(weights, tokens):
                self._stages.setdefault(stage.name, {})[tokens] = stage
                key = stage.name, tokens
                self._functions[key] = self._load(stage, weights, locations[key], paths)
        self._lora: WeakKeyDictionary[Weights, dict[str, list[Tensor]]] = WeakKeyDictionary()

    def lora_of(self, weights: Weights) -> dict[str, list[Tensor]]:
        """The values of each stage's LoRA inputs. Raises `AdapterError` if they cannot hold the adapter."""
        if weights not in self._lora:
            if weights.unadapted and not self.plan.lora_rank:
                raise AdapterError(
                    "This export has no LoRA inputs. Export the original model with lora_rank= to swap "
                    "adapters, or with adapter= to build one in."
                )
            paths = {name: stages[self.plan.token_batches[0]].paths for name, stages in self._stages.items()}
            self._lora[weights] = {
                name: lora_values(weights, own, lora_inputs(weights, own, self.plan.lora_rank), _ONLY_PLAIN)
                for name, own in paths.items()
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
        own = [chunk for chunk in self.plan.chunks if chunks[0].start <= chunk.start < chunks[-1].stop]
        if super().cut(own, layers) != own:
            raise UnsupportedError(
                "An exported model shows only the outputs of whole chunks. For each layer's, export it with "
                f"chunks={self.config.num_hidden_layers}, or use the original model."
            )
        return own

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
        for segment, end in zip(segments, accumulate(segment.tokens for segment in segments), strict=True):
            weights, own = segment.weights, inputs[end - segment.tokens : end]
            programs = {
                size: Program(
                    cast(Signature, stage.signature), self._functions[name, size], self.lora_of(weights)[name]
                )
                for size, stage in self._stages[name].items()
            }
            hidden = run_programs(
                programs, segment, own if isinstance(own, Tensor) else self.embed(weights, own)
            )
            outputs.append(self.head(weights, hidden[-1:]) if wanted == "logits" else hidden)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _embeddings(self, weights: Weights, ids: Sequence[int]) -> list[Tensor]:
        return self._run_rows("embedding", weights, torch.tensor(ids, dtype=torch.int64, device="cpu"))

    def _run_rows(self, name: str, weights: Weights, *inputs: Tensor) -> list[Tensor]:
        """The outputs of a stage that has no state, for any number of rows."""
        weights.check_files()
        stages, count, found = self._stages[name], len(inputs[0]), []
        for rows, size in in_batches(count, stages):
            parts = [value[None, rows] for value in inputs]
            padding = (0, size - parts[0].shape[1])
            padded = [F.pad(part, (0, 0) * (part.ndim - 2) + padding).contiguous() for part in parts]
            found.append(self._functions[name, size]([*padded, *self.lora_of(weights)[name]]))
        if not found:
            slots = stages[self.plan.token_batches[0]].outputs
            return [torch.empty(0, *slot.shape[2:], dtype=slot.dtype, device="cpu") for slot in slots]
        return [
            (own[0] if len(own) == 1 else torch.cat(own, dim=1))[0, :count]
            for own in zip(*found, strict=True)
        ]

    def _load(
        self, stage: Stage, weights: Weights, location: Location, paths: Mapping[str, Path]
    ) -> Function:
        file, data = paths[location.file], paths.get(location.data or "")
        try:
            function, *found = self.plan.runtime.load(file, data, location.method)
        except Exception as error:  # Runtimes raise many types, and every one means the same here.
            raise FormatError(f"{self.name} cannot load {file}: {error}") from error
        lora = [own.slot for own in lora_inputs(weights, stage.paths, self.plan.lora_rank)]
        for slots, expected in zip(found, ([*stage.inputs, *lora], stage.outputs), strict=True):
            if [slot[1:] for slot in slots] != [slot[1:] for slot in expected]:
                raise FormatError(
                    f"{file} does not have the inputs and outputs that are described for {stage.name} at a "
                    f"token batch of {stage.token_batch}. It may be from another export."
                )
        return function
