"""The whole decoder under the signatures and names that LiteRT-LM's runner looks for."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.export.litert.flatbuffer import ModelWriter
from torch_lm_utils.export.litert.lowering import LiteRtPacked, lower, transposed
from torch_lm_utils.export.litert.nodes import Graph, Node
from torch_lm_utils.export.lora_inputs import lora_inputs
from torch_lm_utils.export.packing import pack
from torch_lm_utils.export.runtimes.base import quietly
from torch_lm_utils.export.stages import Stage
from torch_lm_utils.export.tracing import trace
from torch_lm_utils.export.whole_decoder import whole_decoder
from torch_lm_utils.lora.formats.litert import RANKS, SidecarInput
from torch_lm_utils.lora.litert_names import input_name
from torch_lm_utils.models.weights import HEAD, TABLES, Weights, unused_modules
from torch_lm_utils.progress import progress

if TYPE_CHECKING:
    from torch.export import ExportedProgram

_SMALL_PREFILL = 16
_NAMES = {"token_ids": "tokens", "positions": "input_pos"}
_STATE_KINDS = {"k_cache": "k", "v_cache": "v", "state": "c"}


@dataclass(frozen=True)
class LiteRtPlan:
    prefill_batches: tuple[int, ...]
    cache_length: int
    lora_rank: int | None

    @classmethod
    def of(cls, token_batches: Collection[int], cache_length: int, lora_rank: int | None) -> Self:
        """The runner takes the rest of a prompt in its smallest prefill batch, so that is small but not 1."""
        sizes = {size for size in token_batches if size > 1}
        if min(sizes, default=_SMALL_PREFILL) >= _SMALL_PREFILL:
            sizes.add(_SMALL_PREFILL)
        if lora_rank and lora_rank > max(RANKS):
            raise UnsupportedError(
                f"LiteRT-LM swaps adapters up to rank {max(RANKS)}, not {lora_rank}. "
                "Lower lora_rank, or merge the adapter in with adapter=."
            )
        rank = lora_rank and min(rank for rank in RANKS if rank >= lora_rank)
        return cls(tuple(sorted(sizes, reverse=True)), cache_length, rank)

    @property
    def capacity(self) -> int:
        """The entries in a cache. Only the smallest batch is ever padded beyond `cache_length`."""
        return self.cache_length + min(self.prefill_batches)


@quietly()
def write_model(plan: LiteRtPlan, weights: Weights, path: Path) -> list[str]:
    """Write the `.tflite` file, and return the names of its caches and recurrent states."""
    packed, writer = pack(LiteRtPacked, weights, weights.linears), ModelWriter()
    signatures = {f"prefill_{size}": size for size in plan.prefill_batches} | {"decode": 1}
    for name, tokens in progress(signatures.items(), "Exporting", unit="graph"):
        stage = _with_lora(whole_decoder(weights, tokens, plan.capacity), weights, plan.lora_rank)
        graph = _graph(stage, trace(stage, weights, packed))
        states = {key: node for key, node in graph.outputs.items() if key != "logits"}
        writer.add(name, graph if name == "decode" else graph._replace(outputs=states))
    writer.write(path)
    return list(states)


def sidecar_inputs(weights: Weights) -> dict[str, SidecarInput]:
    """By the path of each projection, what a sidecar calls its factors.

    LiteRT-LM has names only for attention's, so the others go as `q_proj` of layers that the model lacks.
    """
    shapes = {path: tuple(linear.weight.shape) for path, linear in weights.linears.items()}
    # An adapter may have factors for these too. The runner ignores those that the graph does not take.
    shapes |= {path: shape for path, shape in unused_modules(weights.config).items() if len(shape) == 2}
    attention = lora_inputs(weights, list(weights.linears), 1, attention_only=True)
    names = {(path, side): spec.name for spec, path, side in attention}
    paths = [path for path in shapes if path not in (*TABLES, HEAD)]
    return {
        path: SidecarInput(
            names.get((path, "a"), input_name(spare, "q_proj", "a")),
            names.get((path, "b"), input_name(spare, "q_proj", "b")),
            *shapes[path],
        )
        for spare, path in enumerate(paths, weights.config.num_hidden_layers)
    }


def _graph(stage: Stage, program: "ExportedProgram") -> Graph:
    """Values are cached with their positions last, which XNNPACK multiplies by faster."""

    def swapped(name: str, node: Node) -> Any:
        return transposed(node) if name.startswith("kv_cache_v") else node

    inputs = {}
    for spec in stage.all_inputs:
        name = _runner_name(spec.name)
        inputs[name] = Node(swapped(name, Node(spec.shape, spec.dtype)).shape, spec.dtype)
    results = lower(program, [swapped(name, node) for name, node in inputs.items()])
    names = [_runner_name(spec.name) for spec in stage.outputs]
    return Graph(inputs, {name: swapped(name, node) for name, node in zip(names, results, strict=True)})


def _with_lora(stage: Stage, weights: Weights, rank: int | None) -> Stage:
    names = sidecar_inputs(weights)
    factors = [
        factor._replace(spec=factor.spec._replace(name=getattr(names[factor.path], factor.side)))
        for factor in lora_inputs(weights, list(names), rank)
    ]
    return replace(stage, lora=factors)


def _runner_name(name: str) -> str:
    """A cache or a state has the same name as an input and as an output."""
    kind, _, layer = name.removeprefix("next_").rpartition("_")
    return f"kv_cache_{_STATE_KINDS[kind]}_{layer}" if kind in _STATE_KINDS else _NAMES.get(name, name)
