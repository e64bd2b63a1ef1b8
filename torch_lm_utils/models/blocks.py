"""The parts of a layer, as data: their sizes, their settings and the names of their modules.

A layer is a mixer, which lets tokens see each other, and a feed-forward block, which works on each token
alone. `decoder/` defines what each block computes. Names are transformers' own, relative to the layer.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

Activation: TypeAlias = Literal["silu", "gelu_tanh"]
Shapes: TypeAlias = dict[str, tuple[int, ...]]


class Fusion(NamedTuple):
    """A tensor in which a checkpoint may store several projections, one below the other."""

    members: list[str]
    leading: tuple[int, ...] = ()
    """The sizes of its axes before the rows and columns."""


@dataclass(frozen=True)
class Block:
    """A block lists its weights, for a hidden size of `hidden`. Their names are relative to `prefix`."""

    name: str
    """The name of its module. It is empty if the block's modules belong to the layer itself."""

    @property
    def prefix(self) -> str:
        return f"{self.name}." if self.name else ""

    def projections(self, hidden: int) -> Shapes:
        """`(out, in)` of each linear layer."""
        return {}

    def shared_inputs(self, hidden: int) -> list[list[str]]:
        """The projections, in groups that have one input. Usually all but the last have the block's own."""
        *first, last = self.projections(hidden)
        return [first, [last]]

    def parameters(self, hidden: int) -> Shapes:
        """Its other tensors, such as `q_norm.weight`."""
        return {}

    def unused(self, hidden: int) -> Shapes:
        """Modules that a checkpoint or an adapter may have, although they take no part in the result."""
        return {}

    def fusions(self) -> dict[str, Fusion]:
        """The fused tensors that it may be stored as, by tensor name."""
        return {}

    def kept_in_float(self) -> tuple[str, ...]:
        """The projections that are never quantised."""
        return ()


AnyBlock = TypeVar("AnyBlock", bound=Block, covariant=True)


@dataclass(frozen=True)
class Branch(Generic[AnyBlock]):
    """A block between its norms: `scale * norm_after(block(norm_before(x)))`."""

    block: AnyBlock
    norm_before: str | None = None
    norm_after: str | None = None
    scale: float = 1.0


# Mixers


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


# Feed-forward blocks


@dataclass(frozen=True)
class Dense(Block):
    """A gated MLP: `down(activation(gate(x)) * up(x))`."""

    width: int
    activation: Activation
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    output_gate: str | None = None
    """A projection of `x` to one number, whose sigmoid multiplies the output."""

    def projections(self, hidden: int) -> Shapes:
        gate, up, down = self.names
        shapes: Shapes = {gate: (self.width, hidden), up: (self.width, hidden), down: (hidden, self.width)}
        return shapes | ({self.output_gate: (1, hidden)} if self.output_gate else {})

    def shared_inputs(self, hidden: int) -> list[list[str]]:
        return [list(self.names[:2]), [self.names[2]]]

    def fusions(self) -> dict[str, Fusion]:
        return {"gate_up_proj.weight": Fusion(list(self.names[:2]))}

    def kept_in_float(self) -> tuple[str, ...]:
        return (self.output_gate,) if self.output_gate else ()


@dataclass(frozen=True)
class Experts(Block):
    """A mixture of `count` gated MLPs, of which a router picks `chosen` for each token.

    The router's logits become weights, by `scoring`, which multiply the chosen experts' outputs.
    """

    router: str
    count: int
    chosen: int
    width: int
    activation: Activation
    renormalize: bool
    """The chosen experts' weights are scaled to add up to 1."""
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    scale: float = 1.0
    """Multiplies all router weights, last of all."""
    # The names of tensors that only some families have.
    choice_bias: str | None = None
    """Added to the router weights, only to choose the experts."""
    expert_scales: str | None = None
    """Multiplies each expert's router weight."""
    router_gain: str | None = None
    """The router's input is scaled to length 1, and multiplied by this."""
    input_norm: str | None = None
    """A norm that the experts' input goes through, and the router's does not."""

    def expert(self, index: int) -> Dense:
        return Dense(f"experts.{index}", self.width, self.activation)

    def projections(self, hidden: int) -> Shapes:
        shapes: Shapes = {self.router: (self.count, hidden)}
        for expert in map(self.expert, range(self.count)):
            shapes |= {expert.prefix + name: shape for name, shape in expert.projections(hidden).items()}
        return shapes

    def shared_inputs(self, hidden: int) -> list[list[str]]:
        experts = [self.expert(index).prefix for index in range(self.count)]
        first = [expert + name for expert in experts for name in ("gate_proj", "up_proj")]
        return [first, *([f"{expert}down_proj"] for expert in experts)]

    def parameters(self, hidden: int) -> Shapes:
        sizes = {self.choice_bias: self.count, self.expert_scales: self.count, self.router_gain: hidden}
        sizes[self.input_norm and f"{self.input_norm}.weight"] = hidden
        return {name: (size,) for name, size in sizes.items() if name}

    def fusions(self) -> dict[str, Fusion]:
        def of_each_expert(*names: str) -> Fusion:
            return Fusion([f"experts.{i}.{name}" for i in range(self.count) for name in names], (self.count,))

        return {
            "experts.gate_up_proj": of_each_expert("gate_proj", "up_proj"),
            "experts.down_proj": of_each_expert("down_proj"),
        }

    def kept_in_float(self) -> tuple[str, ...]:
        return (self.router,)  # A small error in its scores picks another expert.


@dataclass(frozen=True)
class Parallel(Block):
    """The sum of several branches on the same input."""

    branches: tuple[Branch[Dense | Experts], ...]

    def shared_inputs(self, hidden: int) -> list[list[str]]:
        return []


@dataclass(frozen=True)
class PerLayerGate(Block):
    """A gated MLP in which the token's per-layer input, of size `width`, takes the place of `up(x)`."""

    width: int
    activation: Activation

    def projections(self, hidden: int) -> Shapes:
        return {"per_layer_input_gate": (self.width, hidden), "per_layer_projection": (hidden, self.width)}


FeedForward: TypeAlias = Dense | Experts | Parallel | PerLayerGate


@dataclass(frozen=True)
class Layer:
    """Each of its branches in turn adds its output to the hidden rows."""

    mixer: Branch[Mixer]
    feed_forward: Branch[FeedForward]
    per_layer_gate: Branch[PerLayerGate] | None = None
    output_scale: str | None = None
    """The name of a tensor of one number, which multiplies the layer's output."""

    @property
    def branches(self) -> list[Branch[Mixer | FeedForward]]:
        return [self.mixer, self.feed_forward, *filter(None, [self.per_layer_gate])]

    def walk(self) -> Iterator[Branch[Mixer | FeedForward]]:
        """Its branches, and those inside them."""
        for branch in self.branches:
            yield branch
            if isinstance(branch.block, Parallel):
                yield from branch.block.branches

    def with_mixer(self, block: Mixer) -> "Layer":
        """This layer with another mixer between the same norms."""
        return replace(self, mixer=replace(self.mixer, block=block))

    def with_feed_forward(self, block: FeedForward) -> "Layer":
        return replace(self, feed_forward=replace(self.feed_forward, block=block))
