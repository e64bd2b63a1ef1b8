"""The feed-forward blocks: one MLP, or a mixture of them."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.decoder.modules import Modules
from torch_lm_utils.models.blocks import Activation, Dense, Experts, PerLayerGate

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def run_dense(block: Dense, modules: Modules, x: Tensor) -> Tensor:
    """The block's output `[tokens, hidden]`."""
    gate, up, down = block.names
    y = modules.linear(down, _ACTIVATIONS[block.activation](modules.linear(gate, x)) * modules.linear(up, x))
    return y * modules.linear(block.output_gate, x).sigmoid() if block.output_gate else y


def run_per_layer_gate(block: PerLayerGate, modules: Modules, inputs: Tensor, x: Tensor) -> Tensor:
    """The block's output `[tokens, hidden]`, given the tokens' `inputs` to this layer."""
    gate = _ACTIVATIONS[block.activation](modules.linear("per_layer_input_gate", x))
    return modules.linear("per_layer_projection", gate * inputs)


def run_experts(block: Experts, modules: Modules, x: Tensor) -> Tensor:
    """The block's output `[tokens, hidden]`. Each expert runs once, on the tokens that chose it."""
    router_weights, choices = _route(block, modules, x)
    x = modules.norm(block.input_norm, x)
    picks: dict[int, list[int]] = {index: [] for index in range(block.count)}
    for pick, index in enumerate(choices.flatten().tolist()):
        picks[index].append(pick)
    # All experts' rows are gathered at once, so that the gradient of `x` is also made only once.
    order = torch.tensor([pick for chosen in picks.values() for pick in chosen], device=x.device)
    tokens, sizes = order // block.chosen, [len(chosen) for chosen in picks.values()]
    gathered = tokens, x.index_select(0, tokens), router_weights.view(-1, 1).index_select(0, order)
    out = torch.zeros_like(x)
    for index, rows, inputs, weights in zip(picks, *(part.split(sizes) for part in gathered), strict=True):
        if picks[index]:
            expert = block.expert(index)
            in_expert = modules.under(expert.prefix).for_rows([pick // block.chosen for pick in picks[index]])
            out.index_add_(0, rows, run_dense(expert, in_expert, inputs) * weights)
    return out


def _route(block: Experts, modules: Modules, x: Tensor) -> tuple[Tensor, Tensor]:
    """The router weights and the numbers of each token's experts, both `[tokens, chosen]`."""
    if block.router_gain:
        gain = modules.parameter(block.router_gain) * x.shape[1] ** -0.5
        x = F.rms_norm(x, x.shape[1:], gain, modules.config.rms_norm_eps)
    logits = modules.linear(block.router, x)
    weights = logits.softmax(-1) if block.scoring == "softmax" else logits.sigmoid()
    scores = weights + modules.parameter(block.choice_bias) if block.choice_bias else weights
    choices = scores.topk(block.chosen).indices
    weights = weights.gather(1, choices)
    if block.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + (1e-6 if block.scoring == "sigmoid" else 0))
    if block.expert_scales:
        weights = weights * modules.parameter(block.expert_scales)[choices]
    return weights * block.scale, choices
