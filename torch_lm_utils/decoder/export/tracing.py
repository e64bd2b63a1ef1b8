"""The torch layer and head, traced into `torch.export` programs."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from torch_lm_utils.decoder.engine import Engine
from torch_lm_utils.decoder.export.constants import flatten, layer_paths, unflatten
from torch_lm_utils.decoder.export.lora_inputs import lora_slots, lora_values, replaced_constant
from torch_lm_utils.decoder.export.signature import Signature, Slot
from torch_lm_utils.decoder.layer import Part, run_head, run_layer
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.models.weights import FINAL_NORM, HEAD, Weights
from torch_lm_utils.precision import no_autocast
from torch_lm_utils.quant.matrix import Quantized

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def export_layers(engine: Engine, signature: Signature, lora_rank: int | None) -> "ExportedProgram":
    """With `lora_rank`, the base weights and LoRA inputs. Without it, the adapter is built in."""
    config, layers, length = engine.config, signature.layers, signature.cache_length
    signature.check()
    lora = lora_slots(config, layers, lora_rank)
    lora_values(engine, layers, lora)  # Refuses an adapter that the inputs cannot hold.
    source = engine.base if lora else engine.weights
    paths, slots = layer_paths(source, layers), signature.inputs()

    def forward(constants: Mapping[str, Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        factors = {
            replaced_constant(slot): value.T for slot, value in zip(lora, inputs[len(slots) :], strict=True)
        }
        weights = unflatten(source, paths, {**constants, **factors})
        values = (value[0] for value in inputs[: len(slots)])
        hidden = next(values)
        masks = {window: next(values)[0] for window in signature.windows}
        rotary = {
            rope: torch.cat([next(values), next(values)]) if signature.split_rotary else next(values)
            for rope in signature.ropes
        }
        caches = list(values)

        def remember(index: int, new: Tensor) -> Tensor:
            old = torch.stack(caches[index :: len(layers)])
            entries = torch.cat([old, new.to(old.dtype)], dim=2)
            caches[index :: len(layers)] = entries[:, :, -length:].unbind()
            return entries

        for index, layer in enumerate(layers):
            rope, mask = config.ropes[layer], masks[config.windows[layer]]
            part = Part(weights.layer(layer), rotary[rope] if rope else None, mask, partial(remember, index))
            hidden = run_layer(config, [part], hidden)
        return tuple(value[None].contiguous() for value in (hidden, *caches))

    return _export(forward, source, paths, [*slots, *lora])


def export_head(engine: Engine, token_batch: int) -> "ExportedProgram":
    paths = [FINAL_NORM, HEAD]

    def forward(constants: Mapping[str, Tensor], hidden: Tensor) -> Tensor:
        return run_head([unflatten(engine.weights, paths, constants)], [token_batch], hidden[0])[None]

    hidden = Slot("hidden", (1, token_batch, engine.config.hidden_size), torch.float32)
    return _export(forward, engine.weights, paths, [hidden])


@no_autocast()
def _export(
    function: Callable[..., Any], weights: Weights, paths: list[str], slots: list[Slot]
) -> "ExportedProgram":
    """Trace `function(constants, *inputs)`, with these modules' tensors as buffers and the slots' names."""
    if any(isinstance(weights.linears[path].weight, Quantized) for path in paths if path in weights.linears):
        raise UnsupportedError(
            "Export needs float weights, and these are quantised. Load the model without quantize=."
        )
    module = torch.nn.Module()
    constants = flatten(weights, paths)
    for name, tensor in constants.items():
        # The same memory as a storage of its own: torch cannot reliably save a slice, such as a fused q_proj.
        module.register_buffer(name, from_dlpack(tensor.contiguous()))

    def forward(*inputs: Tensor) -> Any:
        return function({name: getattr(module, name) for name in constants}, *inputs)

    # torch.export names a program's inputs after the parameters of `forward`.
    parameters = [inspect.Parameter(slot.name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for slot in slots]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    module.forward = forward
    examples = tuple(torch.empty(slot.shape, dtype=slot.dtype, device=weights.device) for slot in slots)
    program = torch.export.export(module, examples, strict=False)
    program.example_inputs = None  # They would put a whole cache into the saved file.
    return program
