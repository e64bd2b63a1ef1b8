"""The attention block."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.decoder.history import History
from torch_lm_utils.decoder.modules import Modules
from torch_lm_utils.models.blocks import Attention


def attend(block: Attention, modules: Modules, layer: int, histories: Sequence[History], x: Tensor) -> Tensor:
    """The block's output `[tokens, hidden]`. The projections run on the whole batch, the rest by sequence."""
    queries, gate = _project_queries(block, modules, x)
    if block.kv_source is None:
        key = modules.linear("k_proj", x)
        value = _heads(block, modules, key if block.keys_as_values else modules.linear("v_proj", x))
        if block.value_norm:
            value = F.rms_norm(value, [block.head_dim], eps=modules.config.rms_norm_eps)
        keys = _by_sequence(modules, _heads(block, modules, key, block.norm_names[1]))
        values = _by_sequence(modules, value)
        for history, key, value in zip(histories, keys, values, strict=True):
            history.extend_cache(layer, _rotate(block, history, key), value)

    owner = block.cache_owner(layer)
    attended = modules.join(list(map(partial(_attend_one, block, owner), histories, queries)))
    return modules.linear(block.output_name, attended if gate is None else attended * gate.sigmoid())


def attention_weights(block: Attention, modules: Modules, layer: int, history: History, x: Tensor) -> Tensor:
    """The weights `[heads, tokens, keys]` of one sequence, whose cache already has the keys of `x`.

    The keys are those of each of the history's `views` in turn.
    """
    (query,), _ = _project_queries(block, modules, x)
    owner = block.cache_owner(layer)
    queries = {view: _positioned(block, view, query) for view in history.views(owner)}
    return torch.cat([scores for scores, _ in _scored_blocks(block, owner, queries)], dim=2).softmax(-1)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """`x`, squeezed smoothly into the range from `-cap` to `cap`."""
    return x if cap is None else torch.tanh(x / cap) * cap


def _project_queries(block: Attention, modules: Modules, x: Tensor) -> tuple[list[Tensor], Tensor | None]:
    """Each sequence's queries `[heads, tokens, head_dim]`, and any gate `[tokens, heads * head_dim]`."""
    query, gate = modules.linear("q_proj", x), None
    if block.gate == "channel":
        query, gate = (half.flatten(1) for half in torch.unflatten(query, 1, (block.heads, 2, -1)).unbind(2))
    elif block.gate == "head":
        gate = modules.linear("g_proj", x).repeat_interleave(block.head_dim, dim=1)
    return _by_sequence(modules, _heads(block, modules, query, block.norm_names[0])), gate


def _heads(block: Attention, modules: Modules, rows: Tensor, norm: str | None = None) -> Tensor:
    rows = modules.norm(norm, rows) if block.qk_norm == "projection" else rows
    rows = torch.unflatten(rows, 1, (-1, block.head_dim))
    return modules.norm(norm, rows) if block.qk_norm == "head" else rows


def _by_sequence(modules: Modules, heads: Tensor) -> list[Tensor]:
    return [rows.transpose(0, 1) for rows in modules.split(heads)]


def _attend_one(block: Attention, owner: int, history: History, query: Tensor) -> Tensor:
    """From one sequence's queries `[heads, tokens, head_dim]` to `[tokens, heads * head_dim]`."""
    queries = {view: _positioned(block, view, query) for view in history.views(owner)}
    fused = history.fused_attention(block, owner, queries[history])
    if fused is not None:
        return fused
    all_scores, results = [], []
    for scores, values in _scored_blocks(block, owner, queries):
        weights = scores.softmax(-1).view(block.kv_heads, -1, scores.shape[-1])
        all_scores.append(scores)
        results.append(weights.bmm(values.float()).view(query.shape))
    return _joined(all_scores, results).transpose(0, 1).flatten(1)


def _scored_blocks(
    block: Attention, owner: int, queries: Mapping[History, Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each block of `n` entries, its scores `[heads, tokens, n]` and values `[kv_heads, n, head_dim]`."""
    for view, query in queries.items():
        for keys, values, mask in view.read_blocks(owner):
            yield masked_scores(block, query, keys, mask), values


def _joined(scores: Sequence[Tensor], results: Sequence[Tensor]) -> Tensor:
    """The result of one softmax over all blocks, from that of a softmax over each."""
    if len(results) == 1:
        return results[0]
    shares = torch.stack([part.logsumexp(-1, keepdim=True) for part in scores]).softmax(0)
    return (shares * torch.stack(list(results))).sum(0)


def masked_scores(block: Attention, query: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    """`[heads, tokens, n]`, for queries `[heads, tokens, head_dim]` and keys `[kv_heads, n, head_dim]`."""
    # The query heads that share a KV head become rows of one product, so that keys are never repeated.
    grouped = (query * block.scale).reshape(block.kv_heads, -1, block.head_dim)
    scores = soft_cap(grouped.bmm(keys.float().mT), block.softcap).view(-1, *mask.shape)
    if mask.dtype == torch.bool:
        return torch.where(mask, scores, torch.finfo(scores.dtype).min)
    return scores + mask


def _positioned(block: Attention, history: History, query: Tensor) -> Tensor:
    query = _rotate(block, history, query)
    return query * history.query_scale(block.query_growth) if block.query_growth else query


def _rotate(block: Attention, history: History, x: Tensor) -> Tensor:
    """Rope on the first `dim` channels of each head, where channel `i` pairs with channel `i + dim / 2`."""
    if not block.rope:
        return x
    (cos, sin), dim = history.rotary(block.rope), block.rope.dim
    swapped = torch.cat([-x[..., dim // 2 : dim], x[..., : dim // 2]], dim=-1)
    if dim == x.shape[-1]:
        return x * cos + swapped * sin
    return torch.cat([x[..., :dim] * cos + swapped * sin, x[..., dim:]], dim=-1)
