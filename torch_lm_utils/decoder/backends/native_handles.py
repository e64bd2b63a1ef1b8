"""Weights and states in the native module's terms. A handle checks its tensors once, and keeps them alive."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils import native
from torch_lm_utils.decoder.rotary import RotaryTable
from torch_lm_utils.decoder.state import State
from torch_lm_utils.models.blocks import Attention, Dense, Experts, FeedForward, Mixer, Residual, Rope
from torch_lm_utils.models.weights import EMBEDDING, FINAL_NORM, HEAD, Weights, layer_prefix
from torch_lm_utils.quant.matrix import Quantized, native_matrix


def decoder_handle(weights: Weights, layers: range, tables: Mapping[Rope, RotaryTable]) -> Any:
    """The embedding, these layers and the head. No matrix is read."""
    config, model = weights.config, _Handles(weights, tables)
    return native.module.decoder(
        embedding=native_matrix(weights.linears[EMBEDDING].weight),
        embedding_scale=config.embedding_scale,
        layers=[tuple(map(model.under(layer_prefix(i)).residual, config.layers[i])) for i in layers],
        epsilon=config.rms_norm_eps,
        norm=model.norm(FINAL_NORM),
        head=model.linear(HEAD),
        logit_scale=config.logit_scale,
        logit_softcap=config.logit_softcap or 0.0,
    )


def caches_handle(state: State, layers: range) -> Any:
    """These layers' state, for as long as its memory does not move."""
    caches = map(state.caches.__getitem__, layers)
    return native.module.caches([(cache.buffer, cache.start, cache.window) for cache in caches])


@dataclass(frozen=True)
class _Handles:
    """Makes handles on the modules whose paths start with `prefix`."""

    weights: Weights
    tables: Mapping[Rope, RotaryTable]
    prefix: str = ""

    def under(self, prefix: str) -> "_Handles":
        return replace(self, prefix=self.prefix + prefix)

    def residual(self, residual: Residual[Mixer | FeedForward]) -> Any:
        before, after = self.norm(residual.norm_before), self.norm(residual.norm_after)
        return native.module.residual(self.block(residual.block), before, after, residual.scale)

    def block(self, block: Mixer | FeedForward) -> Any:
        own = self.under(f"{block.name}.")
        match block:
            case Attention():
                table = self.tables[block.rope] if block.rope else None
                beta, period = block.query_growth or (0.0, 1)
                return native.module.attention(
                    [own.linear(name) for name in ("q_proj", "k_proj", "v_proj", "o_proj")],
                    head_dim=block.head_dim,
                    scale=block.scale,
                    softcap=block.softcap or 0.0,
                    query_norm=own.norm(block.qk_norm and "q_norm"),
                    key_norm=own.norm(block.qk_norm and "k_norm"),
                    frequencies=table.frequencies if table else None,
                    amplitude=table.amplitude if table else 1.0,
                    growth=beta,
                    growth_period=period,
                )
            case Dense():
                linears = [own.linear(name) for name in ("gate_proj", "up_proj", "down_proj")]
                return native.module.dense(linears, native.module.Activation[block.activation])
            case Experts():
                experts = [own.block(block.expert(index)) for index in range(block.count)]
                return native.module.experts(
                    own.linear(block.router), experts, block.chosen, block.renormalize
                )

    def norm(self, name: str | None) -> Tensor | None:
        return (
            self.weights.norms[self.prefix + name].float() + self.weights.config.norm_offset if name else None
        )

    def linear(self, name: str) -> Any:
        linear = self.weights.linears[self.prefix + name]
        a, b = linear.a, linear.b
        if a is not None and b is not None:
            if isinstance(linear.weight, Quantized) and a.dtype == torch.float32:
                # Beside 8-bit activations, 16 bits are plenty, and halve what the adapter adds to each step.
                a, b = a.bfloat16(), b.bfloat16()
            # Rows of whole vectors load several times faster.
            a, b = a.contiguous(), F.pad(b, (0, -b.shape[1] % 16)) if b.shape[1] % 16 else b.contiguous()
        gain, bias = (
            None if part is None else part.float().contiguous() for part in (linear.gain, linear.bias)
        )
        return native.module.linear(native_matrix(linear.weight), a, b, linear.scale, gain, bias)
