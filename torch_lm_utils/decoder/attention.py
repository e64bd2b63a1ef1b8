"""The attention block."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.decoder.history import History
from torch_lm_utils.decoder.modules import Modules
from torch_lm_utils.models.blocks import Attention


def attend(block: Attention, modules: Modules, layer: int, histories: Sequence[History], x: Tensor) -> Tensor:
    """The block's output `[tokens, hidden]`. The projections run on the whole batch, the rest by sequence."""

    def heads(rows: Tensor, norm: str | None = None) -> Tensor:
        rows = modules.norm(norm, rows) if block.qk_norm == "projection" else rows
        rows = torch.unflatten(rows, 1, (-1, block.head_dim))
        return modules.norm(norm, rows) if block.qk_norm == "head" else rows

    def by_sequence(rows: Tensor) -> list[Tensor]:
        return [own.transpose(0, 1) for own in modules.split(rows)]

    query, gate = modules.linear("q_proj", x), None
    if block.gate == "channel":
        query, gate = (half.flatten(1) for half in torch.unflatten(query, 1, (block.heads, 2, -1)).unbind(2))
    elif block.gate == "head":
        gate = modules.linear("g_proj", x).repeat_interleave(block.head_dim, dim=1)

    if block.lender is None:
        key = modules.linear("k_proj", x)
        value = heads(key if block.keys_as_values else modules.linear("v_proj", x))
        if block.value_norm:
            value = F.rms_norm(value, [block.head_dim], eps=modules.config.rms_norm_eps)
        keys = by_sequence(heads(key, block.norm_names[1]))
        for history, own_key, own_value in zip(histories, keys, by_sequence(value), strict=True):
            history.extend_cache(layer, _rotate(block, history, own_key), own_value)

    sequences = zip(histories, by_sequence(heads(query, block.norm_names[0])), strict=True)
    owner = layer if block.lender is None else block.lender
    attended = modules.join([_attend_one(block, owner, *own) for own in sequences])
    return modules.linear(block.output_name, attended if gate is None else attended * gate.sigmoid())


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """`x`, squeezed smoothly into the range from `-cap` to `cap`."""
    return x if cap is None else torch.tanh(x / cap) * cap


def _attend_one(block: Attention, owner: int, history: History, query: Tensor) -> Tensor:
    """From one sequence's queries `[heads, tokens, head_dim]` to `[tokens, heads * head_dim]`."""
    query = _rotate(block, history, query)
    if block.query_growth:
        query = query * history.query_scale(block.query_growth)
    if (fused := history.fused_attention(block, owner, query)) is not None:
        return fused
    keys, values, mask = history.read_cache(owner)

    # The query heads that share a KV head become rows of one product, so that keys are never repeated.
    grouped = (query * block.scale).reshape(block.kv_heads, -1, block.head_dim)
    scores = soft_cap(grouped.bmm(keys.float().mT), block.softcap).view(-1, *mask.shape)
    if mask.dtype == torch.bool:
        scores = torch.where(mask, scores, torch.finfo(scores.dtype).min)
    else:
        scores = scores + mask
    attended = scores.softmax(-1).view(*grouped.shape[:2], -1).bmm(values.float())
    return attended.view(query.shape).transpose(0, 1).flatten(1)


def _rotate(block: Attention, history: History, x: Tensor) -> Tensor:
    """Rope on the first `dim` channels of each head, where channel `i` pairs with channel `i + dim / 2`."""
    if not block.rope:
        return x
    (cos, sin), dim = history.rotary(block.rope), block.rope.dim
    swapped = torch.cat([-x[..., dim // 2 : dim], x[..., : dim // 2]], dim=-1)
    if dim == x.shape[-1]:
        return x * cos + swapped * sin
    return torch.cat([x[..., :dim] * cos + swapped * sin, x[..., dim:]], dim=-1)
