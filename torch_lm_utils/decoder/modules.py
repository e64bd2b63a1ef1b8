"""A model's modules by name, for a batch whose sequences may each have their own adapter."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, compress, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.decoder.linear import adapt, look_up
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.weights import Weights
from torch_lm_utils.quant.product import multiply


@dataclass(frozen=True)
class Modules:
    """`weights[i]` apply to the next `counts[i]` rows. Names are looked up after `prefix`."""

    weights: Sequence[Weights]
    counts: Sequence[int]
    prefix: str = ""
    native: bool = False
    """Whether products run on the native kernels, which round the input of a quantised matrix to int8."""

    @property
    def config(self) -> DecoderConfig:
        return self.weights[0].config

    @property
    def _has_one_adapter(self) -> bool:
        return all(weights is self.weights[0] for weights in self.weights)

    def under(self, prefix: str) -> "Modules":
        """The modules whose names start with `prefix`, by the rest of their names."""
        return replace(self, prefix=self.prefix + prefix)

    def for_rows(self, rows: Sequence[int]) -> "Modules":
        """The same modules for a batch of only these rows, which are in rising order."""
        bounds = [bisect_left(rows, bound) for bound in accumulate(self.counts, initial=0)]
        counts = [stop - start for start, stop in pairwise(bounds)]
        weights = list(compress(self.weights, counts))
        return replace(self, weights=weights, counts=[count for count in counts if count])

    def sequences(self) -> list["Modules"]:
        """Each sequence's own modules."""
        pairs = zip(self.weights, self.counts, strict=True)
        return [replace(self, weights=[weights], counts=[count]) for weights, count in pairs]

    def parameter(self, name: str) -> Tensor:
        """The first sequence's tensor, in float32. An adapter can replace only a `weight` or a `bias`."""
        return self.weights[0].parameters[self.prefix + name].float()

    def linear(self, name: str, x: Tensor) -> Tensor:
        """A linear layer, from `[tokens, in]` to `[tokens, out]`. A shared base matrix is read once."""
        linears = [weights.linears[self.prefix + name] for weights in self.weights]
        product = partial(multiply, native=self.native)
        if self._has_one_adapter:
            return adapt(linears[0], x, product(x, linears[0].weight))
        matrices, inputs = [linear.weight for linear in linears], self.split(x)
        if all(matrix is matrices[0] for matrix in matrices):
            products = self.split(product(x, matrices[0]))
        else:
            products = list(map(product, inputs, matrices))
        return self.join(list(map(adapt, linears, inputs, products)))

    def norm(self, name: str | None, x: Tensor) -> Tensor:
        """An RMS norm over the last axis, or `x` itself if `name` is None."""
        if name is None:
            return x
        if not self._has_one_adapter:
            pairs = zip(self.sequences(), self.split(x), strict=True)
            return self.join([modules.norm(name, rows) for modules, rows in pairs])
        gain, offset = self.parameter(f"{name}.weight"), self.config.norm_offset
        return F.rms_norm(x, x.shape[-1:], gain + offset if offset else gain, self.config.rms_norm_eps)

    def look_up(self, name: str, ids: Tensor) -> Tensor:
        """An embedding's rows `[tokens, features]`."""
        tables = [weights.linears[self.prefix + name] for weights in self.weights]
        return self.join(list(map(look_up, tables, self.split(ids))))

    # A single sequence skips these two, which keeps them out of exported graphs.

    def split(self, x: Tensor) -> Sequence[Tensor]:
        """Each sequence's rows."""
        return [x] if len(self.counts) == 1 else x.split(list(self.counts))

    def join(self, rows: list[Tensor]) -> Tensor:
        """The inverse of `split`."""
        return rows[0] if len(rows) == 1 else torch.cat(rows)
