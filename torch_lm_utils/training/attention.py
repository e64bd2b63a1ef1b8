"""Causal attention over a whole sequence, with a backward pass. Its memory grows linearly with the length."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from torch_lm_utils import native as compiled
from torch_lm_utils.decoder.attention import masked_scores
from torch_lm_utils.decoder.mask import visible
from torch_lm_utils.models.blocks import Attention

_BLOCK_TOKENS = 256
_MOST_PARTS = 8


def causal_attention(
    block: Attention, query: Tensor, keys: Tensor, values: Tensor, *, native: bool
) -> Tensor:
    """From `[heads or kv_heads, tokens, head_dim]` to `[tokens, heads * head_dim]`."""
    tokens = query.shape[1]
    window = min(block.window or tokens, tokens)
    if native:
        grouped = torch.unflatten(query, 0, (block.kv_heads, -1)).transpose(1, 2).contiguous() * block.scale
        arguments = grouped, keys.contiguous(), values.contiguous(), window, block.softcap or 0.0
        attended: Tensor = _Attention.apply(*arguments)  # type: ignore[no-untyped-call]
        return attended.transpose(0, 1).flatten(1)
    parts = []
    for first in range(0, tokens, _BLOCK_TOKENS):
        end = first + _BLOCK_TOKENS
        seen = slice(max(first + 1 - window, 0), end)
        inputs = block, query[:, first:end], keys[:, seen], values[:, seen]
        parts.append(checkpoint(_attend_last, *inputs, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(parts, dim=1).transpose(0, 1).flatten(1)


class _Attention(torch.autograd.Function):
    """The native kernels, for scaled queries `[kv_heads, tokens, heads that share one, head_dim]`."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, window: int, softcap: float
    ) -> Tensor:
        out, log_totals = torch.empty_like(queries), queries.new_empty(queries.shape[:-1])
        inputs, results = map(to_dlpack, (queries, keys, values)), map(to_dlpack, (out, log_totals))
        compiled.kernels().attend(compiled.threads(), *inputs, window, softcap, *results)
        ctx.save_for_backward(queries, keys, values, out, log_totals)
        ctx.settings = window, softcap
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, out_gradients: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, out, log_totals = ctx.saved_tensors
        threads = compiled.threads()
        parts = min(threads // math.gcd(threads, len(keys)), _MOST_PARTS)  # So that all threads get as many.
        query_gradients, entry_gradients = torch.empty_like(queries), keys.new_empty(2, parts, *keys.shape)
        inputs = map(to_dlpack, (queries, keys, values))
        others = map(
            to_dlpack, (out, log_totals, out_gradients.contiguous(), query_gradients, entry_gradients)
        )
        compiled.kernels().attend_backward(threads, *inputs, *ctx.settings, *others)
        return query_gradients, *entry_gradients.sum(1), None, None


def _attend_last(block: Attention, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attention of the last tokens of those that have these keys."""
    positions = torch.arange(keys.shape[1], device=keys.device)
    mask = visible(positions[-query.shape[1] :], positions, block.window)
    weights = masked_scores(block, query, keys, mask).softmax(-1)
    return weights.view(block.kv_heads, -1, len(positions)).bmm(values).view(query.shape)
