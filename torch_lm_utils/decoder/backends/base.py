"""The step: what a prompt, a decoded token, a batch and a fixed-shape chunk all come down to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torch_lm_utils.decoder import forward
from torch_lm_utils.decoder.modules import Modules
from torch_lm_utils.decoder.rotary import rotary_tables
from torch_lm_utils.decoder.state import State
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.weights import PER_LAYER_PROJECTION, Weights
from torch_lm_utils.precision import no_autocast

StepInputs: TypeAlias = list[int] | Tensor
"""Token ids, or contiguous float32 rows `[tokens, hidden]` that the step may overwrite."""

Wanted: TypeAlias = Literal["hidden", "logits", "nothing"]
"""The last layer's output `[tokens, hidden]`, the logits after each segment `[segments, vocab]`, or only the
states brought forward, in which case the result means nothing."""

Taps: TypeAlias = Mapping[int, Callable[[Tensor], None]]
"""By layer: a function that is given that layer's output `[tokens, hidden]`, and may overwrite it."""


class Segment(NamedTuple):
    """The next `tokens` tokens of one sequence. Its weights have its adapter bound."""

    weights: Weights
    state: State
    tokens: int
    per_layer: Tensor | None = None
    """Their per-layer inputs `[tokens, all layers, size]`, in a model that has them."""


class Backend(ABC):
    """Runs one model's weights, with any adapters. It holds no state, so threads can share it."""

    name: str
    exact_tokens = 1
    """A token's logits are the same to the bit in any segment of up to this many. 1 promises nothing."""
    few_tokens = 1
    """A segment of up to this many tokens is a short one, which rounds differently from all longer ones."""

    def __init__(self, config: DecoderConfig) -> None:
        self.config = config
        self.rotary_tables = rotary_tables(config)

    def step(
        self,
        segments: Sequence[Segment],
        inputs: StepInputs,
        chunks: Sequence[range],
        wanted: Wanted,
        taps: Taps | None = None,
    ) -> Tensor:
        """Run the segments' tokens through `chunks`, consecutive ranges of layers, and advance their states.

        If the step fails, the states stay where they were.
        """
        segments[0].weights.check_files()
        for _, state, tokens, _ in segments:
            state.reserve(tokens)
        last = wanted
        if taps:
            chunks = self.cut(chunks, taps)
            last = "hidden" if chunks[-1][-1] in taps else wanted
        for layers in chunks:
            inputs = output = self._run(segments, inputs, layers, last if layers is chunks[-1] else "hidden")
            if taps and layers[-1] in taps:
                taps[layers[-1]](output)
        if wanted == "logits" and last != "logits":
            ends = zip(segments, accumulate(segment.tokens for segment in segments), strict=True)
            output = torch.cat([self.head(segment.weights, output[end - 1 : end]) for segment, end in ends])
        segments[0].weights.check_files()  # A write during the step has changed its result.
        for _, state, tokens, _ in segments:
            state.advance(tokens)
        return output

    def cut(self, chunks: Sequence[range], layers: Iterable[int]) -> list[range]:
        """`chunks`, with a cut after each of `layers`. Raises `UnsupportedError` if there cannot be one."""
        ends = {chunks[0].start, *(chunk.stop for chunk in chunks), *(layer + 1 for layer in layers)}
        return [range(start, stop) for start, stop in pairwise(sorted(ends))]

    def input_rows(self, weights: Weights, ids: Sequence[int]) -> Tensor:
        """`embed`, with any per-layer embeddings after it in each row: `[n, input_size]`."""
        hidden = self.embed(weights, ids)
        if not self.config.per_layer_inputs:
            return hidden
        return torch.cat([hidden, self.per_layer_embeddings(weights, ids)], dim=1)

    def per_layer_embeddings(self, weights: Weights, ids: Sequence[int]) -> Tensor:
        """`[n, layers * size]`, on the model's device."""
        tokens = torch.tensor(ids, dtype=torch.int64, device="cpu")
        return forward.per_layer_embeddings(Modules([weights], [len(ids)]), tokens).to(weights.device)

    def per_layer_inputs(self, weights: Weights, rows: Tensor) -> Tensor:
        """What each layer takes of the tokens with these `input_rows`: `[n, layers, size]`."""
        hidden, embeddings = rows.tensor_split([self.config.hidden_size], dim=1)
        projected = self._project(weights, PER_LAYER_PROJECTION, hidden.contiguous())
        return forward.per_layer_inputs(Modules([weights], [len(rows)]), projected, embeddings)

    @abstractmethod
    def embed(self, weights: Weights, ids: Sequence[int]) -> Tensor:
        """The first layer's input `[n, hidden]` for ids that are in range."""

    @abstractmethod
    def head(self, weights: Weights, hidden: Tensor) -> Tensor:
        """The logits `[n, vocab]` for the last layer's output `[n, hidden]`."""

    @no_autocast()
    def _project(self, weights: Weights, path: str, x: Tensor) -> Tensor:
        """One linear layer's output for `x` `[n, in]`."""
        return Modules([weights], [len(x)]).linear(path, x)

    @abstractmethod
    def _run(self, segments: Sequence[Segment], inputs: StepInputs, layers: range, wanted: Wanted) -> Tensor:
        """One chunk of `step`. It writes to the states, which have room, but leaves their positions alone."""
