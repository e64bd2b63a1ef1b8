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
from torch_lm_utils.export.packing import XnnpackPacked, pooled_mean
from torch_lm_utils.export.program import Function
from torch_lm_utils.export.runtimes.base import Location, Runtime, Traced, quietly
from torch_lm_utils.export.signature import Spec
from torch_lm_utils.extras import import_extra
from torch_lm_utils.models.blocks import Attention
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.quant.layout import GROUP_COLUMNS

_DTYPES = {4: torch.int64, 6: torch.float32}
# XNNPACK has one thread pool and one workspace for all programs.
_running = Lock()


class _DynamicallyQuantized(XnnpackPacked):
    def _product(self, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        # XNNPACK's partitioner takes this pattern, which is what torchao's quantiser writes, as one operator.
        ao, row, int8 = torch.ops.torchao, [1, x.shape[1]], torch.int8
        rounding = ao.choose_qparams_affine(x, "ASYMMETRIC", row, int8, -128, 127, zero_point_dtype=int8)
        rounded = ao.quantize_affine(x, row, *rounding, int8, -128, 127)
        rounded = ao.dequantize_affine(rounded, row, *rounding, int8, -128, 127)
        half, group = 2 ** (self.bits - 1), row if self.bits == 8 else [1, GROUP_COLUMNS]
        weight = ao.dequantize_affine(codes, group, scales, self._zero_points, int8, -half, half - 1)
        return F.linear(rounded, weight)

    def _pack(self, levels: Tensor, scales: Tensor) -> dict[str, Tensor]:
        parts = super()._pack(levels, scales)
        self._zero_points = torch.zeros_like(parts["scales"], dtype=torch.int8)
        return parts


class ExecuTorch(Runtime):
    """A `.pte` file has a method for each token batch."""

    name = "executorch"
    suffixes = (".pte", ".ptd")  # Older exports of tied models have the second.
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

    def write(self, folder: Path, stem: str, programs: Mapping[str, Traced]) -> dict[str, Location]:
        """A tied matrix is stored twice. Sharing it would take a `.ptd` file, which Android cannot load."""
        exir = import_extra("executorch.exir")
        xnnpack = import_extra("executorch.backends.xnnpack.partition.xnnpack_partitioner")
        decompositions: Any = {torch.ops.aten.rms_norm.default: _rms_norm, torch.ops.aten.gelu.default: _gelu}
        graphs = {name: program.run_decompositions(decompositions) for name, (program, _) in programs.items()}
        edge = exir.to_edge_transform_and_lower(
            graphs,
            partitioner=[xnnpack.XnnpackPartitioner()],
            compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
        )
        config = exir.ExecutorchBackendConfig(
            passes=[_use_attention_operator],
            # Inputs are then read where they are, and not copied.
            memory_planning_pass=exir.passes.MemoryPlanningPass(alloc_graph_input=False),
        )
        lowered = edge.to_executorch(config)
        with (folder / f"{stem}.pte").open("wb") as file:
            lowered.write_to_file(file)
        return {name: Location(f"{stem}.pte", method=name) for name in programs}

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


def _rms_norm(x: Tensor, shape: Sequence[int], gain: Tensor | None, epsilon: float) -> Tensor:
    normed = x * (pooled_mean(x * x) + epsilon).rsqrt()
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
