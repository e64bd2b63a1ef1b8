"""The torch layer and head, traced into `torch.export` programs."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from torch_lm_utils.decoder import forward
from torch_lm_utils.decoder.history import History
from torch_lm_utils.decoder.modules import Modules
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.export.constants import flatten, layer_paths, unflatten
from torch_lm_utils.export.lora_inputs import lora_slots, lora_values, replaced_constant
from torch_lm_utils.export.signature import Signature, Slot
from torch_lm_utils.models.blocks import QueryGrowth, Rope
from torch_lm_utils.models.weights import HEAD, Weights
from torch_lm_utils.precision import no_autocast

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def export_layers(weights: Weights, signature: Signature, lora_rank: int | None) -> "ExportedProgram":
    """With `lora_rank`, the base weights and LoRA inputs. Without it, the adapter is built in."""
    signature.check()
    layers, slots = signature.layers, signature.inputs()
    lora = lora_slots(weights.config, layers, lora_rank)
    lora_values(weights, layers, lora)  # Refuses an adapter that the inputs cannot hold.
    source = weights.unadapted if lora and weights.unadapted else weights
    paths = layer_paths(source, layers)

    def run(constants: Mapping[str, Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        factors = {
            replaced_constant(slot): value.T for slot, value in zip(lora, inputs[len(slots) :], strict=True)
        }
        modules = Modules([unflatten(source, paths, {**constants, **factors})], [signature.token_batch])
        hidden, *rest = (value[0] for value in inputs[: len(slots)])
        history = _InputHistory(signature, iter(rest))
        hidden = forward.run_layers(modules, layers, [history], hidden)
        return tuple(value[None].contiguous() for value in (hidden, *history.caches))

    return _export(run, source, paths, [*slots, *lora])


def export_head(weights: Weights, token_batch: int) -> "ExportedProgram":
    paths = [f"{weights.config.final_norm}.weight", HEAD]

    def run(constants: Mapping[str, Tensor], hidden: Tensor) -> Tensor:
        return forward.head(Modules([unflatten(weights, paths, constants)], [token_batch]), hidden[0])[None]

    hidden = Slot("hidden", (1, token_batch, weights.config.hidden_size), torch.float32)
    return _export(run, weights, paths, [hidden])


class _InputHistory(History):
    """The `History` that a program's inputs give: those of `Signature.inputs` after the hidden rows."""

    def __init__(self, signature: Signature, values: Iterator[Tensor]) -> None:
        self._signature = signature
        self._masks = {window: next(values)[0] for window in signature.windows}
        self._rotary = {
            rope: torch.cat([next(values), next(values)]) if signature.split_rotary else next(values)
            for rope in signature.ropes
        }
        self._query_scales = {growth: next(values) for growth in [signature.query_growth] if growth}
        self._entries: dict[int, Tensor] = {}
        self.caches = list(values)
        """Each layer's keys and then each layer's values, which become the program's outputs."""

    def rotary(self, rope: Rope) -> Tensor:
        return self._rotary[rope]

    def query_scale(self, growth: QueryGrowth) -> Tensor:
        return self._query_scales[growth]

    def extend_cache(self, layer: int, new: Tensor) -> None:
        signature = self._signature
        pair = slice(signature.layers.index(layer), None, len(signature.layers))
        old = torch.stack(self.caches[pair])
        self._entries[layer] = entries = torch.cat([old, new.to(old.dtype)], dim=2)
        self.caches[pair] = entries[:, :, -signature.cache_length :].unbind()

    def read_cache(self, layer: int) -> tuple[Tensor, Tensor]:
        return self._entries[layer], self._masks[self._signature.config.windows[layer]]


@no_autocast()
def _export(
    function: Callable[..., Any], weights: Weights, paths: list[str], slots: list[Slot]
) -> "ExportedProgram":
    """Trace `function(constants, *inputs)`, with these modules' tensors as buffers and the slots' names."""
    if not all(isinstance(weights.linears[path].weight, Tensor) for path in paths if path in weights.linears):
        raise UnsupportedError(
            "Export needs float weights, and these are quantised. Load a float checkpoint, without quantize=."
        )
    module = torch.nn.Module()
    constants = flatten(weights, paths)
    for name, tensor in constants.items():
        # The same memory as a storage of its own: torch cannot reliably save a slice, such as a fused q_proj.
        module.register_buffer(name, from_dlpack(tensor.contiguous()))

    def call(*inputs: Tensor) -> Any:
        return function({name: getattr(module, name) for name in constants}, *inputs)

    # torch.export names a program's inputs after the parameters of `forward`.
    parameters = [inspect.Parameter(slot.name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for slot in slots]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    module.forward = call
    examples = tuple(torch.empty(slot.shape, dtype=slot.dtype, device=weights.device) for slot in slots)
    program = torch.export.export(module, examples, strict=False)
    program.example_inputs = None  # They would put a whole cache into the saved file.
    return program
