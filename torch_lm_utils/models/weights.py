"""A decoder's weights, with or without an adapter bound to them. All of it is immutable."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_lm_utils.models.config import DecoderConfig
from torch_lm_utils.quant.matrix import Quantized
from torch_lm_utils.storage.transfer import to_device

Matrix = Tensor | Quantized

EMBEDDING = "model.embed_tokens"
FINAL_NORM = "model.norm"
HEAD = "lm_head"

FUSED = {
    "self_attn.qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "mlp.gate_up_proj": ("mlp.gate_proj", "mlp.up_proj"),
}
"""The fused modules of a checkpoint, and the projections whose rows they stack."""


@dataclass(frozen=True, eq=False)
class Linear:
    """`y = gain * (weight @ x + scale * b @ a @ x) + bias`, where all but `weight` may be absent.

    `weight` is `[out, in]`, `a` `[rank, in]`, `b` `[out, rank]`, and `gain` and `bias` `[out]`. The embedding
    is the same map of a one-hot `x`, except that its `weight` is stored as `[in, out]`.
    """

    weight: Matrix
    bias: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 1.0
    gain: Tensor | None = None
    token_rows: tuple[Tensor, Tensor] | None = None
    """In the embedding and the head: token ids `[n]`, and the rows `[n, hidden]` that replace theirs."""


@dataclass(frozen=True, eq=False)
class LayerWeights:
    """One layer's projections by name (`q_proj`), and its norms' stored weights by role (`before_mlp`)."""

    linears: Mapping[str, Linear]
    norms: Mapping[str, Tensor]


@dataclass(frozen=True, eq=False)
class Weights:
    """Every module by its path in a plain Llama checkpoint: no wrapper's prefix, and nothing fused.

    Tied `EMBEDDING` and `HEAD` have the same `weight` object. Norms hold their weights as stored, without
    `config.norm_offset`.
    """

    config: DecoderConfig
    linears: Mapping[str, Linear]
    norms: Mapping[str, Tensor]

    @property
    def device(self) -> torch.device:
        return self.norms[FINAL_NORM].device

    @property
    def vocab_size(self) -> int:
        """Differs from the config's when an adapter has resized the vocabulary."""
        return self.linears[EMBEDDING].weight.shape[0]

    def layer(self, index: int) -> LayerWeights:
        prefix = f"model.layers.{index}."
        return LayerWeights(
            {path.split(".")[1]: self.linears[prefix + path] for path in projection_shapes(self.config)},
            {role: self.norms[prefix + path] for role, path in norm_paths(self.config).items()},
        )


def projection_shapes(config: DecoderConfig) -> dict[str, tuple[int, int]]:
    """`(out, in)` of a layer's seven projections, by their path in the layer."""
    hidden, inner = config.hidden_size, config.intermediate_size
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    return {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }


def norm_paths(config: DecoderConfig) -> dict[str, str]:
    """A layer's norms by role. Names will not do: `post_attention_layernorm` has two meanings."""
    paths = {"before_attention": "input_layernorm", "before_mlp": "post_attention_layernorm"}
    if config.sandwich_norms:
        paths["after_attention"] = "post_attention_layernorm"
        paths["before_mlp"] = "pre_feedforward_layernorm"
        paths["after_mlp"] = "post_feedforward_layernorm"
    if config.qk_norm:
        paths |= {"query": "self_attn.q_norm", "key": "self_attn.k_norm"}
    return paths


def widen(matrix: Matrix, start: int = 0, stop: int | None = None) -> Tensor:
    """Rows `start` (a multiple of 16) to `stop` as float32. The result may be a view: do not write to it."""
    return matrix.widen(start, stop) if isinstance(matrix, Quantized) else matrix[start:stop].float()


def storage_kinds(weights: Weights) -> list[str]:
    """How the matrices are stored, such as `["int4", "int8"]`, the commonest first."""
    matrices = [linear.weight for linear in weights.linears.values()]
    kinds = (
        f"int{m.bits}" if isinstance(m, Quantized) else str(m.dtype).removeprefix("torch.") for m in matrices
    )
    return [kind for kind, _ in Counter(kinds).most_common()]


def moved(weights: Weights, device: torch.device) -> Weights:
    """The same weights on `device`. What was shared stays shared."""
    done: dict[int, Any] = {}

    def move(value: Any) -> Any:
        if id(value) not in done:
            if isinstance(value, Tensor):
                done[id(value)] = to_device(value, device)
            elif isinstance(value, Linear | Quantized):
                done[id(value)] = type(value)(**{name: move(part) for name, part in vars(value).items()})
            else:
                return value
        return done[id(value)]

    linears = {path: move(linear) for path, linear in weights.linears.items()}
    return Weights(weights.config, linears, {path: move(norm) for path, norm in weights.norms.items()})
