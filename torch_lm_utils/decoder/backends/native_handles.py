"""Weights and states in the native module's terms. A handle checks its tensors once, and keeps them alive."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils import native
from torch_lm_utils.decoder.rotary import RotaryTable
from torch_lm_utils.decoder.state import State
from torch_lm_utils.garbage import collector_paused
from torch_lm_utils.models import blocks
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.weights import EMBEDDING, HEAD, Linear, Weights, layer_prefix
from torch_lm_utils.quant.matrix import native_matrix
from torch_lm_utils.quant.quantized import Quantized, empty_together

_linear_handles: WeakKeyDictionary[Linear, Any] = WeakKeyDictionary()


@collector_paused()
def decoder_handle(weights: Weights, layers: range, tables: Mapping[blocks.Rope, RotaryTable]) -> Any:
    """The embedding, these layers and the head. No matrix is read."""
    config, model = weights.config, _Handles(weights, tables)
    prefixes = tuple(map(layer_prefix, layers))
    linears = [linear for path, linear in weights.linears.items() if path.startswith(prefixes)]
    _make_linear_handles([linear for linear in linears if linear not in _linear_handles])
    return native.module.decoder(
        embedding=native_matrix(weights.linears[EMBEDDING].weight),
        embedding_scale=config.embedding_scale,
        layers=[model.under(layer_prefix(i)).layer(config.layers[i]) for i in layers],
        epsilon=config.rms_norm_eps,
        norm=model.norm(config.final_norm),
        head=model.linear(HEAD),
        logit_scale=config.logit_scale,
        logit_softcap=config.logit_softcap or 0.0,
    )


def states_handle(config: DecoderConfig, state: State, layers: range) -> Any:
    """These layers' state, for as long as its memory does not move."""
    attention = config.attention_layers
    parts: list[tuple[Tensor, int, int, Tensor | None, int]] = []
    for index in layers:
        if index in attention:
            parts.append(state.caches[attention[index].cache_owner(index)].kernel_arguments())
        else:
            parts.append((state.snapshots.buffers[index], 0, 0, None, 0))
    return native.module.states(parts)


def linear_handle(linear: Linear) -> Any:
    """It is made once, as it may hold a copy of the adapter, and many ranges of layers can share it."""
    if linear not in _linear_handles:
        _make_linear_handles([linear])
    return _linear_handles[linear]


def _make_linear_handles(linears: Sequence[Linear]) -> None:
    factors = _packed_factors(linears)
    for linear in linears:
        a, b = factors.get(linear, (None, None))
        gain = None if linear.gain is None else linear.gain.float().contiguous()
        bias = None if linear.bias is None else linear.bias.float().contiguous()
        handle = native.module.linear(native_matrix(linear.weight), a, b, linear.scale, gain, bias)
        _linear_handles.setdefault(linear, handle)


@torch.no_grad()
def _packed_factors(linears: Sequence[Linear]) -> dict[Linear, tuple[Tensor, Tensor]]:
    """Copies of the adapter's factors as the kernels read them, with `b` as `[strips, rank, strip_rows]`.

    Each `a` is followed in memory by the next layer's `a`, and likewise each `b`, so prefetches can run on.
    """
    strip_rows, adapted, a_specs, b_specs = native.module.strip_rows, [], [], []
    for linear in linears:
        if linear.a is None or linear.b is None:
            continue
        # Beside 8-bit activations, 16 bits are plenty, and halve what the adapter adds to each step.
        is_narrowed = isinstance(linear.weight, Quantized) and linear.a.dtype == torch.float32
        a_dtype, b_dtype = (torch.bfloat16,) * 2 if is_narrowed else (linear.a.dtype, linear.b.dtype)
        rows, rank = linear.b.shape
        adapted.append((linear, linear.a, linear.b))
        a_specs.append((a_dtype, linear.a.shape))
        b_specs.append((b_dtype, (-(-rows // strip_rows), rank, strip_rows)))
    if not adapted:
        return {}
    copies = empty_together([*a_specs, *b_specs], torch.device("cpu"))
    packed = {}
    for (linear, a, b), a_copy, b_copy in zip(adapted, copies, copies[len(adapted) :], strict=False):
        strips = F.pad(b, (0, 0, 0, -len(b) % strip_rows)).unflatten(0, (-1, strip_rows))
        packed[linear] = a_copy.copy_(a), b_copy.copy_(strips.mT)
    return packed


@dataclass(frozen=True)
class _Handles:
    """Makes handles on the modules whose paths start with `prefix`."""

    weights: Weights
    tables: Mapping[blocks.Rope, RotaryTable]
    prefix: str = ""

    def under(self, prefix: str) -> "_Handles":
        return replace(self, prefix=self.prefix + prefix)

    def layer(self, layer: blocks.Layer) -> tuple[list[Any], float]:
        scale = float(self.floats(layer.output_scale)) if layer.output_scale else 1.0
        return list(map(self.branch, layer.branches)), scale

    def branch(self, branch: blocks.Branch[blocks.Mixer | blocks.FeedForward]) -> Any:
        before, after = self.norm(branch.norm_before), self.norm(branch.norm_after)
        block = self.under(branch.block.prefix).block(branch.block)
        return native.module.branch(block, before, after, branch.scale)

    def block(self, block: blocks.Mixer | blocks.FeedForward) -> Any:
        """`prefix` has to end with the block's."""
        make = native.module
        match block:
            case blocks.Attention():
                return self.attention(block)
            case blocks.ShortConvolution():
                bias = self.floats("conv.bias") if block.has_bias else None
                return make.convolution(self.linears(block), self.kernel("conv.weight"), bias)
            case blocks.DeltaRule():
                vectors = -self.floats("A_log").exp(), self.floats("dt_bias"), self.floats("norm.weight")
                kernel = self.kernel("conv1d.weight")
                return make.delta_rule(self.linears(block), kernel, block.key_dim, *vectors)
            case blocks.Dense():
                gate = self.linear(block.output_gate) if block.output_gate else None
                projections = list(map(self.linear, block.names))
                return make.dense(projections, gate, make.Activation[block.activation])
            case blocks.Experts():
                return self.experts(block)
            case blocks.Parallel():
                return make.parallel(list(map(self.branch, block.branches)))
            case blocks.PerLayerGate():
                return make.per_layer_gate(self.linears(block), make.Activation[block.activation])

    def attention(self, block: blocks.Attention) -> Any:
        table = self.tables[block.rope] if block.rope else None
        beta, period = block.query_growth or (0.0, 1)
        present = block.projections(self.weights.config.hidden_size)
        names = ("q_proj", "k_proj", "v_proj", "g_proj", block.output_name)
        query_norm, key_norm = block.norm_names if block.qk_norm else (None, None)
        unit_gain = torch.ones(block.head_dim, dtype=torch.float32, device="cpu")
        return native.module.attention(
            [self.linear(name) if name in present else None for name in names],
            kv_heads=block.kv_heads,
            head_dim=block.head_dim,
            scale=block.scale,
            softcap=block.softcap or 0.0,
            query_norm=self.norm(query_norm),
            key_norm=self.norm(key_norm if block.kv_source is None else None),
            value_norm=unit_gain if block.value_norm else None,
            frequencies=table.frequencies if table else None,
            amplitude=table.amplitude if table else 1.0,
            growth=beta,
            growth_period=period,
        )

    def experts(self, block: blocks.Experts) -> Any:
        scales = torch.full((block.count,), block.scale, dtype=torch.float32, device="cpu")
        length = self.weights.config.hidden_size**0.5
        experts = map(block.expert, range(block.count))
        return native.module.experts(
            self.linear(block.router),
            [self.under(expert.prefix).block(expert) for expert in experts],
            chosen=block.chosen,
            renormalize=block.renormalize,
            sigmoid=block.scoring == "sigmoid",
            choice_bias=self.floats(block.choice_bias) if block.choice_bias else None,
            scales=scales * self.floats(block.expert_scales) if block.expert_scales else scales,
            router_norm=self.floats(block.router_gain) / length if block.router_gain else None,
            input_norm=self.norm(block.input_norm),
        )

    def floats(self, name: str) -> Tensor:
        return self.weights.parameters[self.prefix + name].float().contiguous()

    def kernel(self, name: str) -> Tensor:
        """A convolution's weight as `[kernel_size, channels]`, so that channels are neighbours."""
        return self.floats(name)[:, 0].T.contiguous()

    def norm(self, name: str | None) -> Tensor | None:
        return self.floats(f"{name}.weight") + self.weights.config.norm_offset if name else None

    def linear(self, name: str) -> Any:
        return linear_handle(self.weights.linears[self.prefix + name])

    def linears(self, block: blocks.Block) -> list[Any]:
        return list(map(self.linear, block.projections(self.weights.config.hidden_size)))
