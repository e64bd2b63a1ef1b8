"""`new_adapter`: untrained factors for each linear layer, under the names that PEFT gives them."""

import math
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn

from torch_lm_utils.arguments import count_of
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.adapter import Adapter
from torch_lm_utils.lora.base_facts import BaseFacts
from torch_lm_utils.lora.module_paths import Layers, select
from torch_lm_utils.lora.update import MAX_RANK, Update
from torch_lm_utils.models.blocks import Shapes
from torch_lm_utils.models.families import FAMILIES
from torch_lm_utils.models.readers.names import in_layer_order
from torch_lm_utils.models.weights import HEAD, PER_LAYER_PROJECTION, TABLES, blocks_of
from torch_lm_utils.nn.layers import locate, targets_of
from torch_lm_utils.sequence.engine import Engine
from torch_lm_utils.storage.patterns import Patterns


@runtime_checkable
class LoadedModel(Protocol):
    """A `Model`, which is defined in a later package."""

    _engine: Engine
    _name: str


@torch.inference_mode(False)
def new_adapter(
    target: LoadedModel | nn.Module,
    *,
    rank: int = 16,
    alpha: float | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    layers: Layers = None,
    seed: int | None = None,
) -> Adapter:
    """Make a LoRA adapter to train, on every linear layer but the head. It changes nothing yet.

    As in PEFT, each `a` starts random and each `b` at zero. Experts and their routers are covered too.

    Args:
        target: A `Model`, or any `nn.Module` to `attach` it to.
        rank: The rank of each update.
        alpha: Each update is multiplied by `alpha / rank`. By default it is `rank`.
        include, exclude, layers: Choose among the modules, as in `Adapter.filter`.
        seed: For the random factors. By default they follow `torch.manual_seed`.

    Returns:
        An `Adapter` on the target's device, whose `parameters()` require gradients.

    Raises:
        AdapterError: A filter matches nothing, or the target has no linear layer or an adapter of its own.
        ValueError: `rank` or `alpha` is out of range.
    """
    rank = count_of("rank", rank, 1, MAX_RANK)
    if alpha is not None and not 0 < alpha < math.inf:
        raise ValueError(f"alpha must be a positive number, not {alpha}.")
    if isinstance(target, nn.Module):
        module = getattr(target, "_orig_mod", target)  # From torch.compile.
        shapes, base = _module_shapes(module), _module_facts(module)
        devices = {path: locate(module, path)[2].device for path in shapes}
    elif isinstance(target, LoadedModel):
        shapes, base = _model_shapes(target._engine), _model_facts(target)
        devices = dict.fromkeys(shapes, target._engine.weights.device)
    else:
        raise TypeError(f"target must be a Model or an nn.Module, not {type(target).__name__}.")

    generator = None if seed is None else torch.Generator().manual_seed(count_of("seed", seed))
    updates = {}
    for path in select(shapes, include, exclude, layers):
        *experts, outputs, inputs = shapes[path]
        a = torch.empty(*experts, rank, inputs, dtype=torch.float32, device="cpu")
        a.uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
        update = Update(a, a.new_zeros(*experts, outputs, rank), 1.0 if alpha is None else alpha / rank)
        is_offloaded = devices[path].type == "meta"
        updates[path] = update if is_offloaded else update.to(devices[path])
    return Adapter(updates, _base=base).requires_grad_()


def portable_adapter(model: LoadedModel, **options: Any) -> Adapter:
    """What `finetune` starts from: `new_adapter`, without the one module on which llama.cpp ignores LoRA."""
    adapter = new_adapter(model, **options)
    return adapter.filter(exclude=PER_LAYER_PROJECTION) if PER_LAYER_PROJECTION in adapter else adapter


def _model_shapes(engine: Engine) -> Shapes:
    """`[(experts,) out, in]` by path, with the projections fused that transformers has fused."""
    if engine.adapter is not None:
        raise AdapterError(
            "This model has an adapter in its folder, and a new one would take its place. Train that one on, "
            "from load_adapter(folder), or make a new one for model.merged(that_adapter)."
        )
    config, linears = engine.weights.config, engine.weights.linears
    shapes: Shapes = {
        path: tuple(linears[path].weight.shape) for path in linears if path not in (*TABLES, HEAD)
    }
    for prefix, block in blocks_of(config):
        for name, (members, experts) in block.fusions().items():
            if experts or name in FAMILIES[config.model_type].fused:
                parts = [shapes.pop(prefix + member) for member in members]
                rows = sum(part[0] for part in parts) // math.prod(experts)
                shapes[prefix + name.removesuffix(".weight")] = *experts, rows, parts[0][1]
    return dict(sorted(shapes.items(), key=lambda item: in_layer_order(item[0])))


def _model_facts(model: LoadedModel) -> BaseFacts:
    return replace(BaseFacts.read(model._engine.weights.config.stored_fields), name=model._name)


def _module_shapes(module: nn.Module) -> Shapes:
    shapes: Shapes = {
        path: tuple(target.shape[::-1] if target.kind == "conv1d" else target.shape)
        for path, target in targets_of(module).items()
        if target.kind in ("linear", "conv1d", "parameter") and not target.vocabulary and path != HEAD
    }
    if not shapes:
        raise AdapterError(f"This {type(module).__name__} has no linear layer for an adapter to go on.")
    return shapes


def _module_facts(module: nn.Module) -> BaseFacts:
    """What a transformers model says of itself. Its adapter's paths are its own already."""
    config = getattr(module, "config", None)
    if not hasattr(config, "model_type"):
        return BaseFacts()
    return replace(BaseFacts.read(config), architecture=type(module).__name__, decoder_path=None)
