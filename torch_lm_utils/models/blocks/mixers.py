"""The blocks that let tokens see each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from torch_lm_utils.models.blocks.base import Block, Fusion, Shapes


@dataclass(frozen=True)
class Rope:
    """The arguments of one `RotaryTable`. `dim` is under `head_dim` for partial rotary."""

    dim: int
    base: float
    scaling: Mapping[str, Any] | None = field(default=None, hash=False)


class QueryGrowth(NamedTuple):
    """Queries are multiplied by `1 + beta * log(1 + position // period)`."""

    beta: float
    period: int


@dataclass(frozen=True)
class Attention(Block):
    """Causal attention, in which `heads` query heads share `kv_heads` heads of keys and values."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    """Multiplies each query-key product."""
    rope: Rope | None
    window: int | None
    """How many tokens a token sees, itself included. None: all before it."""
    softcap: float | None = None
    qk_norm: Literal["head", "projection"] | None = None
    """What queries and keys are normalised over, before rope."""
    query_growth: QueryGrowth | None = None
    gate: Literal["head", "channel"] | None = None
    """A sigmoid gate on the output: by head, from `g_proj`, or by channel, from a doubled `q_proj`."""
    value_norm: bool = False
    """Each value head is normalised, with no gain."""
    keys_as_values: bool = False
    """There is no `v_proj`: the values come from `k_proj` too."""
    kv_source: int | None = None
    """The earlier layer whose keys and values it attends over, if it makes none of its own."""
    output_name: str = "o_proj"
    norm_names: tuple[str, str] = ("q_norm", "k_norm")

    def cache_owner(self, layer: int) -> int:
        """The layer whose KV cache this block attends over, when it is in `layer`."""
        return layer if self.kv_source is None else self.kv_source

    def projections(self, hidden: int) -> Shapes:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes: Shapes = {"q_proj": (2 * queries if self.gate == "channel" else queries, hidden)}
        if self.kv_source is None:
            shapes["k_proj"] = keys, hidden
            if not self.keys_as_values:
                shapes["v_proj"] = keys, hidden
        if self.gate == "head":
            shapes["g_proj"] = self.heads, hidden
        return shapes | {self.output_name: (hidden, queries)}

    def parameters(self, hidden: int) -> Shapes:
        if not self.qk_norm:
            return {}
        names = self.norm_names if self.kv_source is None else self.norm_names[:1]
        heads = (self.heads, self.kv_heads) if self.qk_norm == "projection" else (1, 1)
        return {f"{name}.weight": (n * self.head_dim,) for name, n in zip(names, heads, strict=False)}

    def unused(self, hidden: int) -> Shapes:
        if self.kv_source is None:
            return {}
        keys = (self.kv_heads * self.head_dim, hidden)
        return {"k_proj": keys, "v_proj": keys, "k_norm": (self.head_dim,)}

    def fusions(self) -> dict[str, Fusion]:
        has_all = self.kv_source is None and not self.keys_as_values
        return {"qkv_proj.weight": Fusion(["q_proj", "k_proj", "v_proj"])} if has_all else {}

    def kept_in_float(self) -> tuple[str, ...]:
        return ("g_proj",)


@dataclass(frozen=True)
class ShortConvolution(Block):
    """A gated causal convolution of each channel over the last `kernel_size` tokens."""

    kernel_size: int
    has_bias: bool

    def projections(self, hidden: int) -> Shapes:
        return {"in_proj": (3 * hidden, hidden), "out_proj": (hidden, hidden)}

    def parameters(self, hidden: int) -> Shapes:
        bias: Shapes = {"conv.bias": (hidden,)} if self.has_bias else {}
        return {"conv.weight": (hidden, 1, self.kernel_size), **bias}

    def state_size(self, hidden: int) -> int:
        """The convolution's last inputs, `[kernel_size - 1, hidden]`."""
        return (self.kernel_size - 1) * hidden


@dataclass(frozen=True)
class DeltaRule(Block):
    """Linear attention: each value head has a matrix from keys to values, which each token corrects.

    Queries, keys and values first go through a causal convolution over the last `kernel_size` tokens.
    """

    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    kernel_size: int

    @property
    def widths(self) -> list[int]:
        """The widths of the queries, the keys and the values."""
        return [*[self.key_heads * self.key_dim] * 2, self.value_heads * self.value_dim]

    def projections(self, hidden: int) -> Shapes:
        return {
            "in_proj_qkv": (sum(self.widths), hidden),
            "in_proj_z": (self.widths[2], hidden),
            "in_proj_b": (self.value_heads, hidden),
            "in_proj_a": (self.value_heads, hidden),
            "out_proj": (hidden, self.widths[2]),
        }

    def parameters(self, hidden: int) -> Shapes:
        return {
            "conv1d.weight": (sum(self.widths), 1, self.kernel_size),
            "A_log": (self.value_heads,),
            "dt_bias": (self.value_heads,),
            "norm.weight": (self.value_dim,),
        }

    def kept_in_float(self) -> tuple[str, ...]:
        return ("in_proj_b", "in_proj_a")  # They are tiny, and an error in a decay compounds.

    def state_size(self, hidden: int) -> int:
        """The convolution's last inputs, and then the matrices, `[value_heads, value_dim, key_dim]`."""
        return (self.kernel_size - 1) * sum(self.widths) + self.widths[2] * self.key_dim


Recurrent: TypeAlias = ShortConvolution | DeltaRule
Mixer: TypeAlias = Attention | Recurrent
