"""The decoder layer in torch: the fallback, the GPU path, the exported graph and the kernels' oracle.

Activations are float32 `[tokens, features]`. A batch is the tokens of several sequences, one after another.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.decoder.linear import project
from torch_lm_utils.models.config import DecoderConfig
from torch_lm_utils.models.weights import FINAL_NORM, HEAD, LayerWeights, Weights
from torch_lm_utils.precision import no_autocast

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


@dataclass(frozen=True)
class Part:
    """One sequence's share of a batch."""

    weights: LayerWeights
    rotary: Tensor | None
    """Cosines and sines, `[2, tokens, dim]`."""
    mask: Tensor
    """`[tokens, keys]`: true where visible, or a number to add to the score."""
    remember: Callable[[Tensor], Tensor]
    """Caches new keys and values, and returns all those under the mask: `[2, kv_heads, n, head_dim]`."""


@no_autocast()
def run_layer(config: DecoderConfig, parts: Sequence[Part], hidden: Tensor) -> Tensor:
    counts = [part.mask.shape[0] for part in parts]

    def each(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        if len(parts) == 1:
            return function(parts[0], *tensors)
        return torch.cat(list(map(function, parts, *(tensor.split(counts) for tensor in tensors))))

    def norm(role: str, x: Tensor) -> Tensor:
        return each(lambda part, rows: _normalize(config, rows, part.weights.norms.get(role)), x)

    def linear(name: str, x: Tensor) -> Tensor:
        return project([part.weights.linears[name] for part in parts], counts, x)

    x = norm("before_attention", hidden)
    x = each(partial(_attend, config), linear("q_proj", x), linear("k_proj", x), linear("v_proj", x))
    hidden = hidden + norm("after_attention", linear("o_proj", x))

    x = norm("before_mlp", hidden)
    x = _ACTIVATIONS[config.activation](linear("gate_proj", x)) * linear("up_proj", x)
    return hidden + norm("after_mlp", linear("down_proj", x))


@no_autocast()
def run_head(weights: Sequence[Weights], counts: Sequence[int], hidden: Tensor) -> Tensor:
    """The final norm and the head, with `weights[i]` for the next `counts[i]` tokens."""
    config = weights[0].config
    pieces = zip(weights, hidden.split(list(counts)), strict=True)
    x = torch.cat([_normalize(config, rows, own.norms[FINAL_NORM]) for own, rows in pieces])
    return _soften(project([own.linears[HEAD] for own in weights], counts, x), config.logit_softcap)


def _attend(config: DecoderConfig, part: Part, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    def heads(x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (-1, config.head_dim)).transpose(0, 1)

    query = _rotate(_normalize(config, heads(query), part.weights.norms.get("query")), part.rotary)
    key = _rotate(_normalize(config, heads(key), part.weights.norms.get("key")), part.rotary)
    keys, values = part.remember(torch.stack([key, heads(value)])).float().unbind()

    # The query heads that share a KV head become rows of one product, so that keys are never repeated.
    grouped = (query * config.attention_scale).reshape(config.num_key_value_heads, -1, config.head_dim)
    scores = _soften(grouped @ keys.mT, config.attention_softcap).view(-1, *part.mask.shape)
    if part.mask.dtype == torch.bool:
        scores = torch.where(part.mask, scores, torch.finfo(scores.dtype).min)
    else:
        scores = scores + part.mask
    attended = scores.softmax(-1).view(*grouped.shape[:2], -1) @ values
    return attended.view(query.shape).transpose(0, 1).flatten(1)


def _normalize(config: DecoderConfig, x: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return x
    gain = weight.float() + config.norm_offset if config.norm_offset else weight.float()
    return F.rms_norm(x, x.shape[-1:], gain, config.rms_norm_eps)


def _rotate(x: Tensor, rotary: Tensor | None) -> Tensor:
    if rotary is None:
        return x
    dim = rotary.shape[-1]
    swapped = torch.cat([-x[..., dim // 2 : dim], x[..., : dim // 2]], dim=-1)
    turned = x[..., :dim] * rotary[0] + swapped * rotary[1]
    return turned if dim == x.shape[-1] else torch.cat([turned, x[..., dim:]], dim=-1)


def _soften(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else torch.tanh(x / cap) * cap
