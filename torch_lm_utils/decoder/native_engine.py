"""The engine that runs on the C++ kernels: one call for a range of layers, with the GIL released."""

import os
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from torch_lm_utils import native
from torch_lm_utils.decoder.cache import KVCache
from torch_lm_utils.decoder.engine import Engine, Segment
from torch_lm_utils.decoder.layer import run_head
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.models.fields import MAX_LENGTH
from torch_lm_utils.models.weights import EMBEDDING, FINAL_NORM, HEAD, Linear, Matrix, Weights
from torch_lm_utils.quant.matrix import Quantized

# In the order of csrc/cpu/decoder.h.
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_NORMS = ("before_attention", "after_attention", "before_mlp", "after_mlp", "query", "key")


@lru_cache(maxsize=1)
def kernels() -> Any:
    """The fastest kernels that this processor runs, or those that `TORCH_LM_ISA` names."""
    supported = {found.name: found for found in native.module.supported_kernels()}
    name = os.environ.get("TORCH_LM_ISA") or next(iter(supported))
    if name not in supported:
        raise UnsupportedError(f"TORCH_LM_ISA is {name!r}, but this processor runs {', '.join(supported)}.")
    return supported[name]


def native_matrix(matrix: Matrix) -> Any:
    if isinstance(matrix, Quantized):
        return native.module.quantized_matrix(matrix.codes, matrix.scales, *matrix.shape)
    return native.module.float_matrix(matrix.contiguous())


class NativeEngine(Engine):
    """Hands each weight to the kernels when it is first used, so unused layers are never touched.

    Each step passes its tensors through `to_dlpack`, which is several times quicker than their `__dlpack__`.
    """

    backend = "native"

    def __init__(self, weights: Weights, plain: Engine | None = None) -> None:
        super().__init__(weights, plain)
        self._kernels = kernels()
        self._vocab_size = weights.vocab_size
        self._stacks: dict[range, Any] = {}
        config = self.config
        self._architecture = native.module.architecture(
            hidden=config.hidden_size,
            inner=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            epsilon=config.rms_norm_eps,
            activation=native.module.Activation[config.activation],
            attention_scale=config.attention_scale,
            attention_softcap=config.attention_softcap or 0.0,
            logit_softcap=config.logit_softcap or 0.0,
        )

    def embed(self, ids: Sequence[int]) -> Tensor:
        if self._embedding is None:
            return super().embed(ids)
        rows = torch.empty(len(ids), self.config.hidden_size, dtype=torch.float32, device="cpu")
        self._kernels.take_rows(self._embedding, ids, to_dlpack(rows))
        return rows if self.config.embedding_scale == 1 else rows.mul_(self.config.embedding_scale)

    def decode(self, token: int, caches: Sequence[KVCache]) -> Tensor:
        # Each step sweeps Python and torch out of the processor's caches, and every call into them then costs
        # tens of times its usual price. So this, the commonest step, makes as few as it can.
        if self._embedding is None or self._token_head:
            return super().decode(token, caches)
        kernels, threads = self._kernels, torch.get_num_threads()
        hidden = np.empty((1, self.config.hidden_size), np.float32)
        logits = np.empty((1, self._vocab_size), np.float32)
        kernels.take_rows(self._embedding, (token,), hidden)
        if self.config.embedding_scale != 1:
            hidden *= self.config.embedding_scale
        for cache in caches:
            cache.reserve(1)
            kernels.run_layers(threads, (self._segment(cache, 1),), hidden, None)
            cache.end += 1
        kernels.run_head(threads, ((self._head, 1),), hidden, logits)
        return torch.from_numpy(logits)

    def _run(self, segments: Sequence[Segment], hidden: Tensor, trace: Tensor | None) -> Tensor:
        self._kernels.run_layers(
            torch.get_num_threads(), _native_segments(segments), to_dlpack(hidden), trace
        )
        return hidden

    def _run_for_last(self, segments: Sequence[Segment], hidden: Tensor) -> Tensor:
        self._kernels.run_layers(
            torch.get_num_threads(), _native_segments(segments), hidden, None, last_only=True
        )
        return hidden[: len(segments)]

    def head(self, engines: Sequence[Engine], counts: Sequence[int], hidden: Tensor) -> Tensor:
        shares = list(zip(cast("Sequence[NativeEngine]", engines), counts, strict=True))
        heads = [(engine._head, count) for engine, count in shares]
        logits = hidden.new_empty((hidden.shape[0], self._vocab_size))
        self._kernels.run_head(torch.get_num_threads(), heads, to_dlpack(hidden), to_dlpack(logits))
        end = 0
        for engine, count in shares:
            end += count
            if engine._token_head:
                rows, (ids, weights) = slice(end - count, end), engine._token_head
                logits[rows, ids] = run_head([weights], [count], hidden[rows])
        return logits

    @cached_property
    def _embedding(self) -> Any:
        """None if an adapter changes the embedding, which torch then looks up."""
        embedding = self.weights.linears[EMBEDDING]
        plain = embedding.a is None and embedding.token_rows is None
        return native_matrix(embedding.weight) if plain else None

    @cached_property
    def _head(self) -> Any:
        norm = self._gain(self.weights.norms[FINAL_NORM])
        return native.module.head(self._architecture, norm, _native_linear(self.weights.linears[HEAD]))

    @cached_property
    def _token_head(self) -> tuple[Tensor, Weights] | None:
        """The ids whose rows of the head an adapter replaces, and a head of those rows alone."""
        head = self.weights.linears[HEAD]
        if head.token_rows is None:
            return None
        ids, rows = head.token_rows
        b, gain, bias = (None if part is None else part[ids] for part in (head.b, head.gain, head.bias))
        small = Linear(rows, bias=bias, a=head.a, b=b, scale=head.scale, gain=gain)
        return ids, Weights(self.config, {HEAD: small}, self.weights.norms)

    def _segment(self, cache: KVCache, tokens: int) -> tuple[object, ...]:
        layers = cache.layers
        if layers not in self._stacks:
            self._stacks[layers] = native.module.stack([self._layer(index) for index in layers])
        return self._stacks[layers], to_dlpack(cache.data), cache.held, cache.end, cache.window(), tokens

    def _layer(self, index: int) -> Any:
        weights, rope = self.weights.layer(index), self.config.ropes[index]
        return native.module.layer(
            self._architecture,
            [_native_linear(weights.linears[name]) for name in _PROJECTIONS],
            [self._gain(weights.norms[role]) if role in weights.norms else None for role in _NORMS],
            frequencies=self.tables[rope].frequencies if rope else None,
            amplitude=self.tables[rope].amplitude if rope else 1.0,
            window=min(self.config.windows[index] or MAX_LENGTH, MAX_LENGTH),
        )

    def _gain(self, weight: Tensor) -> Tensor:
        return weight.float() + self.config.norm_offset


def _native_segments(segments: Sequence[Segment]) -> list[tuple[object, ...]]:
    return [cast("NativeEngine", engine)._segment(cache, tokens) for engine, cache, tokens in segments]


def _native_linear(linear: Linear) -> Any:
    a, b = linear.a, linear.b
    if a is not None and b is not None:
        if isinstance(linear.weight, Quantized) and a.dtype == torch.float32:
            # Beside 8-bit activations, 16 bits are plenty, and halve what the adapter adds to each step.
            a, b = a.bfloat16(), b.bfloat16()
        # Rows of whole vectors load several times faster.
        a, b = a.contiguous(), F.pad(b, (0, -b.shape[1] % 16)) if b.shape[1] % 16 else b.contiguous()
    gain, bias = (None if part is None else part.float().contiguous() for part in (linear.gain, linear.bias))
    return native.module.linear(native_matrix(linear.weight), a, b, linear.scale, gain, bias)
