"""The model from token ids to logits: `embed`, then `run_layers`, then `head`.

Activations are float32 `[tokens, features]`. A batch is the tokens of several sequences, one after another,
with no padding. `modules` gives each sequence's rows its own adapter.
"""

from collections.abc import Sequence

from torch import Tensor

from torch_lm_utils.decoder.attention import History, attend, soft_cap
from torch_lm_utils.decoder.feed_forward import run_dense, run_experts
from torch_lm_utils.decoder.modules import Modules
from torch_lm_utils.models.blocks import Attention, Dense, Experts, FeedForward, Mixer
from torch_lm_utils.models.weights import EMBEDDING, FINAL_NORM, HEAD, layer_prefix
from torch_lm_utils.precision import no_autocast


@no_autocast()
def embed(modules: Modules, ids: Tensor) -> Tensor:
    """The first layer's input `[tokens, hidden]` for `ids` `[tokens]`."""
    return modules.look_up(EMBEDDING, ids) * modules.config.embedding_scale


@no_autocast()
def run_layers(modules: Modules, layers: range, histories: Sequence[History], hidden: Tensor) -> Tensor:
    """Run `hidden` `[tokens, hidden]` through these layers. Each sequence's history gains its new tokens."""
    for index in layers:
        layer = modules.under(layer_prefix(index))
        for residual in modules.config.layers[index]:
            x = layer.norm(residual.norm_before, hidden)
            x = _run_block(residual.block, layer.under(f"{residual.block.name}."), index, histories, x)
            x = layer.norm(residual.norm_after, x)
            hidden = hidden + (x if residual.scale == 1 else x * residual.scale)
    return hidden


@no_autocast()
def head(modules: Modules, hidden: Tensor) -> Tensor:
    """The logits `[tokens, vocab]` for the last layer's output `[tokens, hidden]`."""
    logits, scale = modules.linear(HEAD, modules.norm(FINAL_NORM, hidden)), modules.config.logit_scale
    return soft_cap(logits if scale == 1 else logits * scale, modules.config.logit_softcap)


def _run_block(
    block: Mixer | FeedForward, modules: Modules, layer: int, histories: Sequence[History], x: Tensor
) -> Tensor:
    match block:
        case Attention():
            return attend(block, modules, layer, histories, x)
        case Dense():
            return run_dense(block, modules, x)
        case Experts():
            return run_experts(block, modules, x)
