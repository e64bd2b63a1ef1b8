"""The attention block."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from torch_lm_utils.decoder.modules import Modules
from torch_lm_utils.models.blocks import Attention, QueryGrowth, Rope


class History(Protocol):
    """One sequence as its mixers see it: where its new tokens are, and what came before them.

    A backend reads that from a `State`, and an exported program from its inputs.
    """

    def rotary(self, rope: Rope) -> Tensor:
        """The new tokens' cosines and sines, `[2, tokens, dim]`."""

    def query_scale(self, growth: QueryGrowth) -> Tensor:
        """What each new token's query is multiplied by, `[tokens, 1]`."""

    def extend_cache(self, layer: int, new: Tensor) -> tuple[Tensor, Tensor]:
        """Add keys and values `[2, kv_heads, tokens, head_dim]` to a layer's KV cache.

        Gives the `n` entries to attend over, and a mask `[tokens, n]`: true where one is visible, or else a
        number to add to its score.
        """


def attend(block: Attention, modules: Modules, layer: int, histories: Sequence[History], x: Tensor) -> Tensor:
    """The block's output `[tokens, hidden]`. The projections run on the whole batch, the rest by sequence."""

    def heads(name: str, norm: str | None = None) -> list[Tensor]:
        rows = modules.linear(name, x)
        rows = modules.norm(norm, rows) if block.qk_norm == "projection" else rows
        rows = torch.unflatten(rows, 1, (-1, block.head_dim))
        rows = modules.norm(norm, rows) if block.qk_norm == "head" else rows
        return [own.transpose(0, 1) for own in modules.split(rows)]

    sequences = zip(
        histories, heads("q_proj", "q_norm"), heads("k_proj", "k_norm"), heads("v_proj"), strict=True
    )
    return modules.linear("o_proj", modules.join([_attend_one(block, layer, *own) for own in sequences]))


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """`x`, squeezed smoothly into the range from `-cap` to `cap`."""
    return x if cap is None else torch.tanh(x / cap) * cap


def _attend_one(
    block: Attention, layer: int, history: History, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """From one sequence's heads, each `[heads, tokens, head_dim]`, to `[tokens, heads * head_dim]`."""
    if block.rope:
        query, key = _rotate(query, history.rotary(block.rope)), _rotate(key, history.rotary(block.rope))
    if block.query_growth:
        query = query * history.query_scale(block.query_growth)
    entries, mask = history.extend_cache(layer, torch.stack([key, value]))
    keys, values = entries.float().unbind()

    # The query heads that share a KV head become rows of one product, so that keys are never repeated.
    grouped = (query * block.scale).reshape(block.kv_heads, -1, block.head_dim)
    scores = soft_cap(grouped @ keys.mT, block.softcap).view(-1, *mask.shape)
    if mask.dtype == torch.bool:
        scores = torch.where(mask, scores, torch.finfo(scores.dtype).min)
    else:
        scores = scores + mask
    attended = scores.softmax(-1).view(*grouped.shape[:2], -1) @ values
    return attended.view(query.shape).transpose(0, 1).flatten(1)


def _rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """Rope on the first `dim` channels of each head, where channel `i` pairs with channel `i + dim / 2`."""
    dim = rotary.shape[-1]
    swapped = torch.cat([-x[..., dim // 2 : dim], x[..., : dim // 2]], dim=-1)
    turned = x[..., :dim] * rotary[0] + swapped * rotary[1]
    return turned if dim == x.shape[-1] else torch.cat([turned, x[..., dim:]], dim=-1)
