"""What the blocks need to know of a sequence, beyond the hidden rows of its new tokens."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from torch import Tensor

from torch_lm_utils.decoder.rotary import RotaryTable, query_scale
from torch_lm_utils.models.blocks import Attention, QueryGrowth, Rope


class History:
    """One sequence as its blocks see it: where its new tokens are, and what came before them.

    A backend reads that from a `State`, and an exported program from its inputs.
    """

    def rotary(self, rope: Rope) -> tuple[Tensor, ...]:
        """The new tokens' cosines and their sines, each `[tokens, dim]`."""
        raise NotImplementedError

    def query_scale(self, growth: QueryGrowth) -> Tensor:
        """What each new token's query is multiplied by, `[tokens, 1]`."""
        raise NotImplementedError

    def extend_cache(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Add keys and values, each `[kv_heads, tokens, head_dim]`, to a layer's KV cache."""
        raise NotImplementedError

    def read_cache(self, layer: int) -> tuple[Tensor, Tensor, Tensor]:
        """The `n` keys and values of a layer's extended cache to attend over, and a mask `[tokens, n]`.

        The mask is true where an entry is visible, or else a number to add to its score.
        """
        raise NotImplementedError

    def read_blocks(self, layer: int) -> Iterable[tuple[Tensor, Tensor, Tensor]]:
        """The same, in parts that are small enough to convert to float32."""
        return [self.read_cache(layer)]

    def views(self, layer: int) -> Sequence["History"]:
        """The histories whose caches a layer attends over together. Each has its own rotary rows."""
        return [self]

    def fused_attention(self, block: Attention, layer: int, query: Tensor) -> Tensor | None:
        """Attention over a layer's extended cache in one operator, if there is one that can do it."""
        return None

    def token_mask(self) -> Tensor | None:
        """1 for each real row and 0 for padding, `[tokens, 1]`. Only an exported program has padding."""
        return None

    def recall(self, layer: int) -> Tensor:
        """A recurrent layer's state before the new tokens, `[state_size]`. Do not write to it."""
        raise NotImplementedError

    def remember(self, layer: int, state: Tensor) -> None:
        """Keep its state after them."""
        raise NotImplementedError

    def per_layer_input(self, layer: int) -> Tensor:
        """The new tokens' inputs to this layer, `[tokens, size]`."""
        raise NotImplementedError


class PositionedHistory(History):
    """One that computes what depends only on its new tokens' `positions`. Layers share its rotary rows."""

    def __init__(
        self, positions: Tensor, tables: Mapping[Rope, RotaryTable], rotated_at: Tensor | None = None
    ) -> None:
        """`rotated_at` takes the place of `positions` in the rotary embedding."""
        self._positions = positions
        rotary_positions = positions if rotated_at is None else rotated_at
        self._rotary = cache(lambda rope: tables[rope].rows(rotary_positions).unbind())

    def rotary(self, rope: Rope) -> tuple[Tensor, ...]:
        return self._rotary(rope)

    def query_scale(self, growth: QueryGrowth) -> Tensor:
        return query_scale(growth, self._positions)
