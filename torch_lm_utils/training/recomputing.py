"""Running the layers so that their backward pass needs little memory.

A layer keeps only its input, and runs again in the backward pass.

`torch.utils.checkpoint` does the same, but records a graph in the forward pass. Anything small that outlives
a layer splits up glibc's heap, which then takes twice the memory. So inputs and gradients have a block each.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from torch_lm_utils.decoder import forward
from torch_lm_utils.decoder.linear import adapt
from torch_lm_utils.decoder.modules import Modules
from torch_lm_utils.decoder.rotary import RotaryTable
from torch_lm_utils.models.blocks import Rope
from torch_lm_utils.models.weights import Linear, layer_prefix
from torch_lm_utils.precision import no_autocast
from torch_lm_utils.quant.product import multiply
from torch_lm_utils.training.history import WholeHistory, take_gradient


def run_layers(
    modules: Modules, tables: Mapping[Rope, RotaryTable], hidden: Tensor, per_layer: Tensor | None
) -> Tensor:
    """The last layer's output, for whole sequences that have one adapter."""
    layers = _Layers(modules, tables, per_layer)
    first = 0 if hidden.requires_grad else layers.first_trained()
    with torch.no_grad():
        for index in range(first):
            hidden = layers.run(index, hidden)
    if first == modules.config.num_hidden_layers:
        return hidden
    output: Tensor = _Recomputed.apply(layers, first, hidden, *layers.trained)  # type: ignore[no-untyped-call]
    return output


class _Layers:
    """The layers, with one of their own `leaves` in the place of each tensor that is `trained`."""

    def __init__(
        self, modules: Modules, tables: Mapping[Rope, RotaryTable], per_layer: Tensor | None
    ) -> None:
        self.trained: list[Tensor] = []
        self.leaves: list[Tensor] = []
        self._trained_paths: list[str] = []
        weights = modules.weights[0]
        linears = {
            path: Linear(**{name: self._leaf(path, part) for name, part in vars(linear).items()})
            for path, linear in weights.linears.items()
        }
        parameters = {name: self._leaf(name, tensor) for name, tensor in weights.parameters.items()}
        weights = replace(weights, linears=linears, parameters=parameters)
        self.modules = _InPlaceModules([weights] * len(modules.counts), modules.counts, native=modules.native)
        per_layer = self._leaf(layer_prefix(0), per_layer)
        inputs = [None] * len(modules.counts) if per_layer is None else modules.split(per_layer)
        self._histories = [
            WholeHistory(sequence, tables, rows)
            for sequence, rows in zip(modules.sequences(), inputs, strict=True)
        ]

    def first_trained(self) -> int:
        """The layer at which the backward pass can stop, or else the number of layers."""
        count = self.modules.config.num_hidden_layers
        for index in range(count):
            if any(path.startswith(layer_prefix(index)) for path in self._trained_paths):
                return index
        return count

    def run(self, index: int, hidden: Tensor) -> Tensor:
        return forward.run_layers(self.modules, range(index, index + 1), self._histories, hidden)

    def _leaf(self, path: str, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()):
            return value
        self._trained_paths.append(path)
        self.trained.append(value)
        self.leaves.append(value.detach().requires_grad_())
        return self.leaves[-1]


class _Recomputed(torch.autograd.Function):
    """The layers from `first` on."""

    @staticmethod
    def forward(ctx: Any, layers: _Layers, first: int, hidden: Tensor, *trained: Tensor) -> Tensor:
        ctx.layers, ctx.indices = layers, range(first, layers.modules.config.num_hidden_layers)
        inputs = hidden.new_empty(len(ctx.indices), *hidden.shape)
        for index, saved in zip(ctx.indices, inputs, strict=True):
            hidden = layers.run(index, saved.copy_(hidden))
        # With the trained tensors, torch refuses a backward pass that comes after an optimiser's step.
        ctx.save_for_backward(inputs, *trained)
        return hidden

    @staticmethod
    @once_differentiable
    @no_autocast()
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        leaves = ctx.layers.leaves
        sizes = [leaf.numel() for leaf in leaves]
        for leaf, zeros in zip(leaves, gradient.new_zeros(sum(sizes)).split(sizes), strict=True):
            leaf.grad = zeros.view(leaf.shape).to(leaf.dtype)
        for index, saved in reversed(list(zip(ctx.indices, ctx.saved_tensors[0], strict=True))):
            hidden = saved.detach().requires_grad_()
            with torch.enable_grad():
                ctx.layers.run(index, hidden).backward(gradient)
            gradient = hidden.grad
        return None, None, gradient, *map(take_gradient, leaves)


class _InPlaceModules(Modules):
    """Modules of one adapter, whose LoRA makes no tensor as large as a layer's input or output."""

    def linear(self, name: str, x: Tensor) -> Tensor:
        linear = self.weights[0].linears[self.prefix + name]
        if linear.a is None or getattr(linear.weight, "requires_grad", False):
            return super().linear(name, x)
        y = _LowRankProduct.apply(x, linear.a, linear.b, linear, self.native)  # type: ignore[no-untyped-call]
        return adapt(Linear(linear.weight, linear.bias, gain=linear.gain), x, y)


class _LowRankProduct(torch.autograd.Function):
    """`weight @ x + scale * b @ a @ x`. It adds in place in both directions, which autograd would not."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, b: Tensor, linear: Linear, native: bool) -> Tensor:
        reduced = F.linear(x, a).mul_(linear.scale)
        ctx.linear, ctx.native = linear, native
        ctx.save_for_backward(x, a, b, reduced)
        return multiply(x, linear.weight, native=native).addmm_(reduced, b.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, y_gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, a, b, reduced = ctx.saved_tensors
        reduced_gradient = (y_gradient @ b).mul_(ctx.linear.scale)
        x_gradient = multiply(y_gradient, ctx.linear.weight, native=ctx.native, transposed=True)
        x_gradient.addmm_(reduced_gradient, a)
        return x_gradient, reduced_gradient.T @ x, (reduced.T @ y_gradient).T, None, None
