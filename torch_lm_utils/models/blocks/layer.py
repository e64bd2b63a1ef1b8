"""How blocks make up a layer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch_lm_utils.models.blocks.base import Branch
from torch_lm_utils.models.blocks.feed_forward import FeedForward, Parallel, PerLayerGate
from torch_lm_utils.models.blocks.mixers import Mixer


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
