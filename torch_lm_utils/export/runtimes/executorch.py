"""ExecuTorch, with all products delegated to XNNPACK."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_lm_utils.errors import FormatError
from torch_lm_utils.export.input_history import FusedAttention
from torch_lm_utils.export.packing import Packed
from torch_lm_utils.export.program import Function
from torch_lm_utils.export.runtimes.base import Location, Runtime, Traced, quietly
from torch_lm_utils.export.signature import Spec
from torch_lm_utils.extras import import_extra
from torch_lm_utils.models.blocks import Attention
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.quant.layout import GROUP_COLUMNS, POSITIVE_INT4

_DTYPES = {4: torch.int64, 6: torch.float32}
_SMALLEST_SCALE = 1e-20
# XNNPACK has one thread pool and one workspace for all programs.
_running = Lock()


class _DynamicallyQuantized(Packed):
    """XNNPACK's products of int8 activations, one scale a token, with int4 in groups or int8 by rows."""

    int4 = POSITIVE_INT4

    _offsets: Tensor | None = None
    """What each group's zero point adds to its weights, times 32: `[rows, groups]`, if any is not 0."""

    def _pack(self, levels: Tensor, scales: Tensor) -> dict[str, Tensor]:
        if self.bits == 8:
            weights = (levels * scales).flatten(1)
            scales = weights.abs().amax(1, keepdim=True).clamp_(min=_SMALLEST_SCALE) / 127
            levels = weights.div_(scales).round_()
            zeros = torch.zeros_like(scales)
        else:
            # XNNPACK needs positive scales. Flipped, a group runs from -7 to 8, and fits a zero point of -1.
            zeros = scales.sign().clamp_(max=0)
            levels = levels.mul_(scales.sign()).add_(zeros)
        scales, zeros = scales.abs().clamp_(min=_SMALLEST_SCALE).flatten(1), zeros.flatten(1).to(torch.int8)
        if zeros.any():
            self._offsets, self._no_zeros = -zeros * scales * GROUP_COLUMNS, torch.zeros_like(zeros)
        return {"codes": levels.flatten(1).to(torch.int8), "scales": scales, "zeros": zeros}

    def multiply(self, x: Tensor, named: Mapping[str, Tensor]) -> Tensor:
        # XNNPACK's partitioner takes this pattern, which is what torchao's quantiser writes, as one operator.
        ao, row, int8 = torch.ops.torchao, [1, x.shape[1]], torch.int8
        rounding = ao.choose_qparams_affine(x, "ASYMMETRIC", row, int8, -128, 127, zero_point_dtype=int8)
        codes = ao.quantize_affine(x, row, *rounding, int8, -128, 127)
        rounded = ao.dequantize_affine(codes, row, *rounding, int8, -128, 127)
        codes, scales = self.part("codes", named), self.part("scales", named)
        zeros = self.part("zeros", named) if self._offsets is None else self._no_zeros
        half, group = 2 ** (self.bits - 1), row if self.bits == 8 else [1, GROUP_COLUMNS]
        weight = ao.dequantize_affine(codes, group, scales, zeros, int8, -half, half - 1)
        y = F.linear(rounded, weight)
        if self._offsets is None:
            return y
        # XNNPACK's int4 has no zero points. Ours become a small float product with each group's mean input.
        return y + F.linear(_mean(x.reshape(-1, GROUP_COLUMNS)).view(len(x), -1), self._offsets)

    def look_up(self, ids: Tensor, named: Mapping[str, Tensor]) -> Tensor:
        codes, scales = (self.part(part, named).index_select(0, ids) for part in ("codes", "scales"))
        return (codes.float() * scales)[:, : self.columns]


class ExecuTorch(Runtime):
    """A `.pte` file has a method for each token batch."""

    name = "executorch"
    suffixes = (".pte", ".ptd")
    packed = _DynamicallyQuantized

    @quietly()
    def __init__(self) -> None:
        self._library = import_extra("executorch.extension.pybindings.portable_lib")
        import_extra("executorch.extension.llm.custom_ops.custom_ops")
        self._modules: dict[Path, Any] = {}
        self.threads = self._library._threadpool_get_thread_count()

    @quietly()
    def check_exporter(self) -> None:
        import_extra("executorch.exir")
        import_extra("torchao.quantization")

    def fused_attention(self, config: DecoderConfig) -> FusedAttention | None:
        return None if any(block.softcap for block in config.attention_layers.values()) else _attend

    def write(
        self, folder: Path, stem: str, programs: Mapping[str, Traced], tied: bool
    ) -> dict[str, Location]:
        exir = import_extra("executorch.exir")
        xnnpack = import_extra("executorch.backends.xnnpack.partition.xnnpack_partitioner")
        decompositions: Any = {torch.ops.aten.rms_norm.default: _rms_norm, torch.ops.aten.gelu.default: _gelu}
        graphs = {name: program.run_decompositions(decompositions) for name, (program, _) in programs.items()}
        # Delegates and other operators can share a weight only through a data file.
        data = f"{stem}.ptd" if tied else None
        if tied:
            for program in graphs.values():
                for node in program.graph.find_nodes(op="placeholder"):
                    node.meta["custom"] = {"delegate_constant_tag": data}
        edge = exir.to_edge_transform_and_lower(
            graphs,
            partitioner=[xnnpack.XnnpackPartitioner()],
            compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
        )
        config = exir.ExecutorchBackendConfig(
            passes=[_use_attention_operator],
            # Inputs are then read where they are, and not copied.
            memory_planning_pass=exir.passes.MemoryPlanningPass(alloc_graph_input=False),
            external_constants=tied and (lambda _: data),
        )
        lowered = edge.to_executorch(config)
        with (folder / f"{stem}.pte").open("wb") as file:
            lowered.write_to_file(file)
        lowered.write_tensor_data_to_file(folder)
        return {name: Location(f"{stem}.pte", data, name) for name in programs}

    def load(
        self, file: Path, data: Path | None, method: str | None
    ) -> tuple[Function, list[Spec], list[Spec]]:
        if file not in self._modules:
            self._modules[file] = self._library._load_for_executorch(str(file), data and str(data))
        module = self._modules[file]
        meta = module.method_meta(method)

        def run(inputs: Sequence[Tensor]) -> Any:
            try:
                with _running:
                    return module.run_method(method, inputs)
            except RuntimeError as error:  # A method is loaded when it first runs.
                raise FormatError(f"executorch cannot run {method} of {file}: {error}") from error

        inputs = map(meta.input_tensor_meta, range(meta.num_inputs()))
        outputs = map(meta.output_tensor_meta, range(meta.num_outputs()))
        return run, list(map(_spec, inputs)), list(map(_spec, outputs))


def _spec(info: Any) -> Spec:
    return Spec("", tuple(info.sizes()), _DTYPES.get(info.dtype(), torch.uint8))


def _mean(x: Tensor) -> Tensor:
    """The mean over the last axis, written as image pooling. Any other would split the XNNPACK delegate."""
    return x.reshape(1, -1, x.shape[-1], 1).mean([-1, -2], keepdim=True).view(*x.shape[:-1], 1)


def _rms_norm(x: Tensor, shape: Sequence[int], gain: Tensor | None, epsilon: float) -> Tensor:
    normed = x * (_mean(x * x) + epsilon).rsqrt()
    return normed if gain is None else normed * gain


def _gelu(x: Tensor, approximate: str = "none") -> Any:
    """Spell out GELU's tanh approximation, which XNNPACK would otherwise replace with the exact GELU."""
    if approximate == "none":
        return NotImplemented
    return x * (x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi)).sigmoid()


def _attend(
    block: Attention,
    query: Tensor,
    new: Sequence[Tensor],
    caches: Sequence[Tensor],
    position: int,
    mask: Tensor,
) -> Tensor:
    """ExecuTorch's attention, which reads only as much of a cache as is filled, unless it has a mask.

    Its caches are `[batch, capacity, heads, head_dim]`. So each of our KV heads is one of its batch.
    """
    tokens, size = query.shape[1:]
    grouped = query.reshape(block.kv_heads, -1, tokens, size).transpose(1, 2).contiguous()
    entries = [rows.contiguous().view(block.kv_heads, tokens, 1, size) for rows in new]
    window = mask if block.window else None
    mixed = _stand_in()(
        grouped, *entries, *caches, position, tokens, window, 0.0, window is None, block.scale
    )
    return mixed.transpose(0, 1).reshape(tokens, -1)  # type: ignore[no-any-return]


@cache
def _stand_in() -> Any:
    """A placeholder for `sdpa_with_kv_cache` while a program is traced and lowered.

    The real operator declares that it writes to its caches, so export would make them outputs and copy them.
    """
    name = "torch_lm_export::attention"
    torch.library.define(
        name,
        "(Tensor query, Tensor key, Tensor value, Tensor key_cache, Tensor value_cache, SymInt start_pos, "
        "SymInt seq_len, Tensor? attn_mask, float drpout_p, bool is_causal, float? scale) -> Tensor",
    )
    torch.library.register_fake(name, lambda query, *_: torch.empty_like(query))
    return torch.ops.torch_lm_export.attention.default


def _use_attention_operator(module: torch.fx.GraphModule) -> Any:
    edge = import_extra("executorch.exir.dialects._ops").ops.edge
    for node in module.graph.nodes:
        if getattr(node.target, "_op", node.target) is _stand_in():
            node.target = edge.llama.sdpa_with_kv_cache.default
    module.recompile()
    return import_extra("executorch.exir.pass_base").PassResult(module, True)
