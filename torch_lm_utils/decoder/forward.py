"""The model from token ids to logits: `embed`, then `run_layers`, then `head`.

Activations are float32 `[tokens, features]`. A batch is the tokens of several sequences, one after another,
with no padding. `modules` gives each sequence's rows its own adapter.
"""

import math
from collections.abc import Sequence
from functools import reduce
from operator import add

from torch import Tensor

from torch_lm_utils.decoder.attention import attend, soft_cap
from torch_lm_utils.decoder.feed_forward import run_dense, run_experts, run_per_layer_gate
from torch_lm_utils.decoder.history import History
from torch_lm_utils.decoder.modules import Modules
from torch_lm_utils.decoder.recurrent import run_convolution, run_delta_rule
from torch_lm_utils.models import blocks
from torch_lm_utils.models.weights import EMBEDDING, HEAD, PER_LAYER_NORM, PER_LAYER_TABLE, layer_prefix
from torch_lm_utils.precision import no_autocast


@no_autocast()
def embed(modules: Modules, ids: Tensor) -> Tensor:
    """The first layer's input `[tokens, hidden]` for `ids` `[tokens]`."""
    return modules.look_up(EMBEDDING, ids) * modules.config.embedding_scale


@no_autocast()
def run_layers(modules: Modules, layers: range, histories: Sequence[History], hidden: Tensor) -> Tensor:
    """Run `hidden` `[tokens, hidden]` through these layers. Each sequence's history gains its new tokens."""
    for index in layers:
        layer, in_layer = modules.config.layers[index], modules.under(layer_prefix(index))
        for branch in layer.branches:
            hidden = hidden + _run_branch(branch, in_layer, index, histories, hidden)
        if layer.output_scale:
            hidden = hidden * in_layer.parameter(layer.output_scale)
    return hidden


@no_autocast()
def head(modules: Modules, hidden: Tensor) -> Tensor:
    """The logits `[tokens, vocab]` for the last layer's output `[tokens, hidden]`."""
    config = modules.config
    logits = modules.linear(HEAD, modules.norm(config.final_norm, hidden))
    return soft_cap(logits if config.logit_scale == 1 else logits * config.logit_scale, config.logit_softcap)


@no_autocast()
def per_layer_embeddings(modules: Modules, ids: Tensor) -> Tensor:
    """Gemma 4's second embedding of `ids`, `[tokens, layers * size]`. Both are on the CPU, like the table."""
    rows = modules.look_up(PER_LAYER_TABLE, ids)
    return rows * math.sqrt(rows.shape[1] // modules.config.num_hidden_layers)


@no_autocast()
def per_layer_inputs(modules: Modules, projected: Tensor, embeddings: Tensor) -> Tensor:
    """Each layer's input `[tokens, layers, size]`, from the per-layer and the projected embeddings."""
    shape = (len(projected), modules.config.num_hidden_layers, -1)
    normed = modules.norm(PER_LAYER_NORM, projected.view(shape) / math.sqrt(modules.config.hidden_size))
    return (normed + embeddings.reshape(shape)) / math.sqrt(2)


def _run_branch(
    branch: blocks.Branch[blocks.Mixer | blocks.FeedForward],
    modules: Modules,
    layer: int,
    histories: Sequence[History],
    x: Tensor,
) -> Tensor:
    block, in_block = branch.block, modules.under(branch.block.prefix)
    x = modules.norm(branch.norm_before, x)
    match block:
        case blocks.Attention():
            y = attend(block, in_block, layer, histories, x)
        case blocks.ShortConvolution():
            y = run_convolution(block, in_block, layer, histories, x)
        case blocks.DeltaRule():
            y = run_delta_rule(block, in_block, layer, histories, x)
        case blocks.Dense():
            y = run_dense(block, in_block, x)
        case blocks.Experts():
            y = run_experts(block, in_block, x)
        case blocks.Parallel():
            y = reduce(add, (_run_branch(inner, in_block, layer, histories, x) for inner in block.branches))
        case blocks.PerLayerGate():
            inputs = in_block.join([history.per_layer_input(layer) for history in histories])
            y = run_per_layer_gate(block, in_block, inputs, x)
    y = modules.norm(branch.norm_after, y)
    return y if branch.scale == 1 else y * branch.scale
