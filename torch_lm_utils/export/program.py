"""Running tokens through fixed-shape programs: which token batch, how much padding, and what is kept."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from torch_lm_utils.decoder.backends.base import Segment
from torch_lm_utils.export.signature import Run, Signature
from torch_lm_utils.precision import no_autocast

Function: TypeAlias = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""A program's inputs to its outputs, both in order."""

_READING_TOKENS = 12
"""The fixed cost of a run, in tokens: reading the weights takes about as long as computing this many."""


@dataclass(frozen=True)
class Program:
    """Some layers for one token batch, with `lora` values for the inputs that follow the signature's."""

    signature: Signature
    function: Function
    lora: Sequence[Tensor]

    def inputs(self, run: Run) -> list[Tensor]:
        return [*self.signature.values(run), *self.lora]


def in_batches(count: int, token_batches: Collection[int]) -> Iterator[tuple[slice, int]]:
    """The cheapest way to run `count` tokens: each run's tokens, and the token batch to pad them to."""
    done = 0
    while done < count:
        size = min(token_batches, key=lambda size: -(-(count - done) // size) * (size + _READING_TOKENS))
        yield slice(done, done + size), size
        done += size


@no_autocast()
@torch.no_grad()
def run_programs(programs: Mapping[int, Program], segment: Segment, hidden: Tensor, left: int = 0) -> Tensor:
    """Run a segment's `hidden` rows through the layers in as many runs as needed, and update its state."""
    segment.weights.check_files()  # A chunk's program shares the memory of float32 weights.
    outputs = []
    for rows, size in in_batches(segment.tokens, programs):
        per_layer = None if segment.per_layer is None else segment.per_layer[rows]
        program = programs[size]
        run = Run(segment.state, segment.state.position + rows.start, hidden[rows], per_layer, left)
        outputs.append(program.signature.store(run, program.function(program.inputs(run))))
    segment.weights.check_files()
    return torch.cat(outputs)
