"""The step: what a prompt, a decoded token, a batch and a fixed-shape chunk all come down to."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from torch import Tensor

from torch_lm_utils.decoder.rotary import rotary_tables
from torch_lm_utils.decoder.state import State
from torch_lm_utils.models.config import DecoderConfig
from torch_lm_utils.models.weights import Weights

StepInputs: TypeAlias = list[int] | Tensor
"""Token ids, or contiguous float32 rows `[tokens, hidden]` that the step may overwrite."""

Wanted: TypeAlias = Literal["hidden", "logits", "nothing"]
"""The last layer's output `[tokens, hidden]`, the logits after each segment `[segments, vocab]`, or only the
states brought forward, in which case the result means nothing."""


class Segment(NamedTuple):
    """The next `tokens` tokens of one sequence. Its weights have its adapter bound."""

    weights: Weights
    state: State
    tokens: int


class Backend(ABC):
    """Runs one model's weights, with any adapters. It holds no state, so threads can share it."""

    name: str

    def __init__(self, config: DecoderConfig) -> None:
        self.config = config
        self.rotary_tables = rotary_tables(config)

    def step(
        self,
        segments: Sequence[Segment],
        inputs: StepInputs,
        chunks: Sequence[range],
        wanted: Wanted,
        trace: list[Tensor] | None = None,
    ) -> Tensor:
        """Run the segments' tokens through `chunks`, consecutive ranges of layers, and advance their states.

        `trace` gains a copy of each chunk's output. If the step fails, the states stay where they were.
        """
        for _, state, tokens in segments:
            state.reserve(tokens)
        for layers in chunks:
            inputs = output = self._run(
                segments, inputs, layers, wanted if layers is chunks[-1] else "hidden"
            )
            if trace is not None:
                trace.append(output.clone())
        for _, state, tokens in segments:
            state.position += tokens
        return output

    @abstractmethod
    def embed(self, weights: Weights, ids: Sequence[int]) -> Tensor:
        """The first layer's input `[n, hidden]` for ids that are in range."""

    @abstractmethod
    def head(self, weights: Weights, hidden: Tensor) -> Tensor:
        """The logits `[n, vocab]` for the last layer's output `[n, hidden]`."""

    @abstractmethod
    def _run(self, segments: Sequence[Segment], inputs: StepInputs, layers: range, wanted: Wanted) -> Tensor:
        """One chunk of `step`. It writes to the states, which have room, but leaves their positions alone."""
