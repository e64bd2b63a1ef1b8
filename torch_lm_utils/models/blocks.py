"""The parts of a layer, as data: their sizes, their settings and the names of their modules.

A layer is a mixer, which lets tokens see each other, and a feed-forward block, which works on each token
alone. `decoder/` defines what each block computes. Names are transformers' own, relative to the layer.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

Activation: TypeAlias = Literal["silu", "gelu_tanh"]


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


class Fusion(NamedTuple):
    """A tensor in which a checkpoint may store several projections, one below the other."""

    members: list[str]
    leading: tuple[int, ...] = ()
    """The sizes of its axes before the rows and columns."""


@dataclass(frozen=True)
class Block:
    """What every block can tell about its weights. The names that it gives are relative to its own."""

    name: str

    def projections(self, hidden: int) -> dict[str, tuple[int, int]]:
        """`(out, in)` of each linear layer, in a model of this hidden size."""
        raise NotImplementedError

    def norms(self) -> dict[str, int]:
        """The size of each norm inside the block."""
        return {}

    def fusions(self) -> dict[str, Fusion]:
        """The fused tensors that it may be stored as, by tensor name."""
        return {}

    def kept_in_float(self) -> tuple[str, ...]:
        """The projections that are never quantised."""
        return ()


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

    def projections(self, hidden: int) -> dict[str, tuple[int, int]]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            "q_proj": (queries, hidden),
            "k_proj": (keys, hidden),
            "v_proj": (keys, hidden),
            "o_proj": (hidden, queries),
        }

    def norms(self) -> dict[str, int]:
        if self.qk_norm == "projection":
            return {"q_norm": self.heads * self.head_dim, "k_norm": self.kv_heads * self.head_dim}
        return {"q_norm": self.head_dim, "k_norm": self.head_dim} if self.qk_norm else {}

    def fusions(self) -> dict[str, Fusion]:
        return {"qkv_proj.weight": Fusion(["q_proj", "k_proj", "v_proj"])}


@dataclass(frozen=True)
class Dense(Block):
    """A gated MLP: `down_proj(activation(gate_proj(x)) * up_proj(x))`."""

    width: int
    activation: Activation

    def projections(self, hidden: int) -> dict[str, tuple[int, int]]:
        inner = (self.width, hidden)
        return {"gate_proj": inner, "up_proj": inner, "down_proj": (hidden, self.width)}

    def fusions(self) -> dict[str, Fusion]:
        return {"gate_up_proj.weight": Fusion(["gate_proj", "up_proj"])}


@dataclass(frozen=True)
class Experts(Block):
    """A mixture of `count` gated MLPs, of which a router picks `chosen` for each token.

    Each chosen expert's output is weighted by its share of a softmax over the router's scores.
    """

    router: str
    count: int
    chosen: int
    width: int
    activation: Activation
    renormalize: bool
    """The softmax is over the chosen experts alone, so that their weights add up to 1."""

    def expert(self, index: int) -> Dense:
        return Dense(f"experts.{index}", self.width, self.activation)

    def projections(self, hidden: int) -> dict[str, tuple[int, int]]:
        shapes = {self.router: (self.count, hidden)}
        for expert in map(self.expert, range(self.count)):
            shapes |= {f"{expert.name}.{name}": shape for name, shape in expert.projections(hidden).items()}
        return shapes

    def fusions(self) -> dict[str, Fusion]:
        def of_each_expert(*names: str) -> Fusion:
            return Fusion([f"experts.{i}.{name}" for i in range(self.count) for name in names], (self.count,))

        return {
            "experts.gate_up_proj": of_each_expert("gate_proj", "up_proj"),
            "experts.down_proj": of_each_expert("down_proj"),
        }

    def kept_in_float(self) -> tuple[str, ...]:
        return (self.router,)  # A small error in its scores picks another expert.


Mixer: TypeAlias = Attention
FeedForward: TypeAlias = Dense | Experts
AnyBlock = TypeVar("AnyBlock", bound=Block, covariant=True)


@dataclass(frozen=True)
class Residual(Generic[AnyBlock]):
    """A block on the residual stream: `hidden + scale * norm_after(block(norm_before(hidden)))`."""

    block: AnyBlock
    norm_before: str | None
    norm_after: str | None = None
    scale: float = 1.0


class Layer(NamedTuple):
    mixer: Residual[Mixer]
    feed_forward: Residual[FeedForward]
