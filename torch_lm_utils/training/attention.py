"""Causal attention over a whole sequence, with a backward pass. Its memory grows linearly with the length."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_lm_utils.decoder.attention import soft_cap
from torch_lm_utils.decoder.mask import visible
from torch_lm_utils.models.blocks import Attention

_BLOCK_TOKENS = 256


def causal_attention(
    block: Attention, query: Tensor, keys: Tensor, values: Tensor, *, native: bool
) -> Tensor:
    """From `[heads or kv_heads, tokens, head_dim]` to `[tokens, heads * head_dim]`."""
    tokens = query.shape[1]
    window = min(block.window or tokens, tokens)
    parts = []
    for first in range(0, tokens, _BLOCK_TOKENS):
        rows, seen = (
            slice(first, first + _BLOCK_TOKENS),
            slice(max(first + 1 - window, 0), first + _BLOCK_TOKENS),
        )
        arguments = block, query[:, rows], keys[:, seen], values[:, seen]
        parts.append(checkpoint(_attend_last, *arguments, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(parts, dim=1).transpose(0, 1).flatten(1)


def _attend_last(block: Attention, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attention of the last tokens of those that have these keys."""
    positions = torch.arange(keys.shape[1], device=keys.device)
    mask = visible(positions[-query.shape[1] :], positions, block.window)
    grouped = (query * block.scale).reshape(block.kv_heads, -1, block.head_dim)
    scores = soft_cap(grouped.bmm(keys.mT), block.softcap).view(-1, *mask.shape)
    weights = torch.where(mask, scores, -torch.inf).softmax(-1)
    return weights.view(block.kv_heads, -1, len(positions)).bmm(values).view(query.shape)
