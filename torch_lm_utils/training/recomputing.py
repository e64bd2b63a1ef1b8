"""Running the layers so that their backward pass needs little memory.

A layer keeps its input, and runs again in the backward pass. Most of that would go to its products, so the
first layers also remember the products' results, until those fill a fixed budget.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_lm_utils.decoder import forward
from torch_lm_utils.decoder.history import History
from torch_lm_utils.decoder.linear import adapt
from torch_lm_utils.decoder.modules import Modules
from torch_lm_utils.models.weights import Linear
from torch_lm_utils.precision import no_autocast
from torch_lm_utils.quant.product import multiply

REMEMBERED_BYTES = 192 * 2**20


def run_layers(modules: Modules, histories: Sequence[History], hidden: Tensor) -> Tensor:
    """`forward.run_layers` over all layers, for sequences that have one adapter."""
    room = REMEMBERED_BYTES
    for index in range(modules.config.num_hidden_layers):
        layer = _Remembering(modules.weights, modules.counts, native=modules.native)
        arguments = range(index, index + 1), histories, hidden
        if not torch.is_grad_enabled():
            hidden = forward.run_layers(layer, *arguments)
            continue
        layer = replace(layer, remembers=room > 0)
        hidden = checkpoint(
            forward.run_layers, layer, *arguments, use_reentrant=False, preserve_rng_state=False
        )
        room -= sum(result.nbytes for result in layer.results.values())
    return hidden


@dataclass(frozen=True, kw_only=True)
class _Remembering(Modules):
    """One layer's modules. A second run takes each product's result from the first, if it `remembers`."""

    remembers: bool = False
    results: dict[str, Tensor] = field(default_factory=dict)

    def linear(self, name: str, x: Tensor) -> Tensor:
        path = self.prefix + name
        linear, remembered = self.weights[0].linears[path], self.results.get(path)
        if linear.token_rows is not None or (
            isinstance(linear.weight, Tensor) and linear.weight.requires_grad
        ):
            return super().linear(name, x)
        y: Tensor = _Product.apply(x, linear.a, linear.b, linear, self.native, remembered)
        if self.remembers and remembered is None:
            self.results[path] = y.detach().to(self._remembered_dtype(path, linear), copy=True)
        return adapt(Linear(linear.weight, linear.bias, gain=linear.gain), x, y)

    def _remembered_dtype(self, path: str, linear: Linear) -> torch.dtype:
        """16 bits lose less than a rounded input has, but a router has to choose the same experts again."""
        experts = self.config.experts
        is_router = experts is not None and path.endswith(f".{experts.router}")
        is_rounded = self.native and not isinstance(linear.weight, Tensor)
        return torch.bfloat16 if is_rounded and not is_router else torch.float32


class _Product(torch.autograd.Function):
    """`weight @ x + scale * b @ a @ x`, or what is `remembered` of it. Each sum is added up in place."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        a: Tensor | None,
        b: Tensor | None,
        linear: Linear,
        native: bool,
        remembered: Tensor | None,
    ) -> Tensor:
        ctx.linear, ctx.native = linear, native
        y = (
            multiply(x, linear.weight, native=native)
            if remembered is None
            else remembered.to(x.dtype, copy=True)
        )
        if a is None or b is None:
            return y
        reduced = F.linear(x, a).mul_(linear.scale)
        ctx.save_for_backward(x, a, b, reduced)
        return y.addmm_(reduced, b.T) if remembered is None else y

    @staticmethod
    @torch.autograd.function.once_differentiable
    @no_autocast()
    def backward(ctx: Any, y_gradient: Tensor) -> tuple[Tensor | None, ...]:
        x_gradient = a_gradient = b_gradient = None
        if ctx.needs_input_grad[0]:
            x_gradient = multiply(y_gradient, ctx.linear.weight, native=ctx.native, transposed=True)
        if ctx.linear.a is not None:
            x, a, b, reduced = ctx.saved_tensors
            reduced_gradient = (y_gradient @ b).mul_(ctx.linear.scale)
            a_gradient, b_gradient = reduced_gradient.T @ x, (reduced.T @ y_gradient).T
            if x_gradient is not None:
                x_gradient.addmm_(reduced_gradient, a)
        return x_gradient, a_gradient, b_gradient, None, None, None
