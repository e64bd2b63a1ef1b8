"""The feed-forward blocks: one MLP, or a mixture of them."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.decoder.modules import Modules
from torch_lm_utils.models.blocks import Activation, Dense, Experts

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def run_dense(block: Dense, modules: Modules, x: Tensor) -> Tensor:
    """The block's output `[tokens, hidden]`."""
    gate = _ACTIVATIONS[block.activation](modules.linear("gate_proj", x))
    return modules.linear("down_proj", gate * modules.linear("up_proj", x))


def run_experts(block: Experts, modules: Modules, x: Tensor) -> Tensor:
    """The block's output `[tokens, hidden]`. Each expert runs once, on the tokens that chose it."""
    shares, choices = modules.linear(block.router, x).softmax(-1).topk(block.chosen)
    if block.renormalize:
        shares = shares / shares.sum(-1, keepdim=True)

    picks: dict[int, list[int]] = defaultdict(list)
    for pick, index in enumerate(choices.flatten().tolist()):
        picks[index].append(pick)
    out = torch.zeros_like(x)
    for index, own in sorted(picks.items()):
        expert, tokens = block.expert(index), [pick // block.chosen for pick in own]
        outputs = run_dense(expert, modules.under(f"{expert.name}.").for_rows(tokens), x[tokens])
        out[tokens] += outputs * shares.view(-1, 1)[own]
    return out
