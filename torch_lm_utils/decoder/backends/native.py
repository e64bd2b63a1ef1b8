"""The backend that runs on the C++ kernels: one call for a whole step, with the GIL released.

A step sweeps Python and torch out of the processor's caches, and each call into them then costs tens of times
its usual price. So `_run` makes few, and passes tensors by `to_dlpack`, which is quicker than `__dlpack__`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from torch_lm_utils import native
from torch_lm_utils.decoder import forward
from torch_lm_utils.decoder.backends.base import Backend, Segment, StepInputs, Wanted
from torch_lm_utils.decoder.backends.eager import id_tensor
from torch_lm_utils.decoder.backends.native_handles import decoder_handle, linear_handle, states_handle
from torch_lm_utils.decoder.kv_cache import CacheOverflowError
from torch_lm_utils.decoder.modules import Modules
from torch_lm_utils.decoder.state import State
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.weights import EMBEDDING, HEAD, Linear, Weights

_NO_LAYERS = range(0)


class _Plan(NamedTuple):
    """What the kernels need to run some layers of one sequence."""

    weights: Weights
    decoder: Any
    states: Any
    vocab_size: int
    has_plain_ends: bool
    """False if the adapter changes the embedding, or rows of the head. torch then computes those."""


class NativeBackend(Backend):
    """Hands layers to the kernels when they are first used, so the others are never touched."""

    name = "native"

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        self._kernels = native.kernels()
        self.exact_tokens, self.few_tokens = native.module.exact_tokens, native.module.few_tokens
        self._decoders: WeakKeyDictionary[Weights, dict[range, Any]] = WeakKeyDictionary()

    def embed(self, weights: Weights, ids: Sequence[int]) -> Tensor:
        weights.check_files()
        if not _is_plain(weights.linears[EMBEDDING]):
            parts = id_tensor(ids, weights.device).split(self._torch_rows(len(ids)))
            return torch.cat([forward.embed(Modules([weights], [len(part)]), part) for part in parts])
        rows = _empty(len(ids), self.config.hidden_size)
        self._kernels.embed(self._decoder(weights, _NO_LAYERS), ids, to_dlpack(rows))
        return rows

    def head(self, weights: Weights, hidden: Tensor) -> Tensor:
        weights.check_files()
        decoder, logits = self._decoder(weights, _NO_LAYERS), _empty(len(hidden), weights.vocab_size)
        self._kernels.head(native.threads(), decoder, to_dlpack(hidden), to_dlpack(logits))
        if weights.linears[HEAD].token_rows is not None:
            rows = self._torch_rows(len(hidden))
            for parts in zip(hidden.split(rows), logits.split(rows), strict=True):
                _replace_token_logits(weights, *parts)
        return logits

    def _torch_rows(self, tokens: int) -> int:
        """How many tokens torch gets at once. Its rounding depends on that, which a short step's may not."""
        return 1 if tokens <= self.exact_tokens else tokens

    def _project(self, weights: Weights, path: str, x: Tensor) -> Tensor:
        linear = weights.linears[path]
        y = _empty(len(x), linear.weight.shape[0])
        self._kernels.project(native.threads(), linear_handle(linear), to_dlpack(x), to_dlpack(y))
        return y

    def _run(self, segments: Sequence[Segment], inputs: StepInputs, layers: range, wanted: Wanted) -> Tensor:
        if backlog := segments[0].weights.backlog:
            backlog.before_step()
        arguments, needs_rows, vocab_size = [], wanted == "hidden", 0
        for weights, state, tokens, per_layer in segments:
            plan = state.plans.get(layers)
            if plan is None or plan.weights is not weights:
                plan = state.plans[layers] = self._plan(weights, state, layers)
            if per_layer is not None:
                per_layer = to_dlpack(per_layer[:, layers.start : layers.stop].contiguous())
            source, target = state.snapshots.source, state.snapshots.target
            arguments.append((plan.decoder, plan.states, state.position, tokens, source, target, per_layer))
            needs_rows, vocab_size = needs_rows or not plan.has_plain_ends, plan.vocab_size
        if needs_rows and isinstance(inputs, list):
            inputs = self._embed_each(segments, inputs)

        ids, rows = (inputs, None) if isinstance(inputs, list) else (None, to_dlpack(inputs))
        logits = _empty(len(segments) if wanted == "logits" else 0, vocab_size)
        try:
            self._kernels.step(native.threads(), arguments, ids, rows, to_dlpack(logits), wanted == "hidden")
        except OverflowError:
            raise CacheOverflowError from None
        if isinstance(inputs, list):
            return logits
        if wanted == "logits":
            for row, segment in enumerate(segments):
                _replace_token_logits(segment.weights, inputs[row : row + 1], logits[row : row + 1])
        return inputs if wanted == "hidden" else logits

    def _embed_each(self, segments: Sequence[Segment], ids: list[int]) -> Tensor:
        rows, start = [], 0
        for weights, _, tokens, _ in segments:
            rows.append(self.embed(weights, ids[start : start + tokens]))
            start += tokens
        return rows[0] if len(rows) == 1 else torch.cat(rows)

    def _plan(self, weights: Weights, state: State, layers: range) -> _Plan:
        states = states_handle(self.config, state, layers)
        is_plain = _is_plain(weights.linears[EMBEDDING]) and weights.linears[HEAD].token_rows is None
        return _Plan(weights, self._decoder(weights, layers), states, weights.vocab_size, is_plain)

    def _decoder(self, weights: Weights, layers: range) -> Any:
        by_layers = self._decoders.setdefault(weights, {})
        if layers not in by_layers:
            by_layers[layers] = decoder_handle(weights, layers, self.rotary_tables)
        return by_layers[layers]


def _empty(rows: int, columns: int) -> Tensor:
    return torch.empty((rows, columns), dtype=torch.float32, device="cpu")


def _is_plain(embedding: Linear) -> bool:
    return embedding.a is None and embedding.token_rows is None


def _replace_token_logits(weights: Weights, hidden: Tensor, logits: Tensor) -> None:
    """Where an adapter replaces rows of the head, compute their logits with a head of those rows alone."""
    head = weights.linears[HEAD]
    if head.token_rows is not None:
        ids, rows = head.token_rows
        b, gain, bias = (None if part is None else part[ids] for part in (head.b, head.gain, head.bias))
        small_head = Linear(rows, bias, head.a, b, head.scale, gain)
        small = Weights(weights.config, {HEAD: small_head}, weights.parameters)
        logits[:, ids] = forward.head(Modules([small], [len(hidden)]), hidden)
