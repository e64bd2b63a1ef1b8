"""The blocks that work on each token alone."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from torch_lm_utils.models.blocks.base import Block, Branch, Fusion, Shapes

Activation: TypeAlias = Literal["silu", "gelu_tanh"]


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
