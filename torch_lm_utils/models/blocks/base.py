"""What all blocks have in common."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeAlias, TypeVar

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
