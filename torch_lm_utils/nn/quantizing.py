"""Quantising the linear layers of any `nn.Module`."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor, nn

from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.lora.fusion import EXPERT_WEIGHTS
from torch_lm_utils.nn import layers
from torch_lm_utils.nn.adapted_layer import limit_nested_tensors
from torch_lm_utils.nn.adapted_tensor import holds_codes
from torch_lm_utils.nn.packed_storage import PackedStorage
from torch_lm_utils.nn.packed_tensor import PackedTensor, packed_parameter
from torch_lm_utils.progress import progress
from torch_lm_utils.quant import quantizer
from torch_lm_utils.quant.layout import INT3, INT8, PLAIN_LAYOUTS, Layout
from torch_lm_utils.quant.quantized import Quantized, allocate
from torch_lm_utils.quant.stack import Stack
from torch_lm_utils.storage.patterns import Patterns, select

AnyModule = TypeVar("AnyModule", bound=nn.Module)

_LAYOUTS = {name: layout for name, layout in PLAIN_LAYOUTS.items() if layout != INT3}
_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
_TRAINED_BY_PEFT = re.compile(r"(^|\.)(lora_[AB]|modules_to_save)\.")


@dataclass
class _Job:
    """One weight, and each place that holds it."""

    path: str
    weight: Tensor
    layout: Layout
    transposed: bool
    places: list[tuple[nn.Module, str]] = field(default_factory=list)

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Of its matrix, or of each expert's."""
        *experts, rows, columns = self.weight.shape
        return [(columns, rows) if self.transposed else (rows, columns)] * (experts[0] if experts else 1)


@torch.inference_mode(False)
@torch.no_grad()
def quantize_module(
    module: AnyModule, quantize: str, *, include: Patterns = None, exclude: Patterns = None
) -> AnyModule:
    """Quantise the linear layers of any PyTorch module in place, so that they run on the native kernels.

    That covers `nn.Linear`, `nn.MultiheadAttention`, GPT-2's `Conv1D` and transformers' experts. The layers
    keep their classes. Each weight becomes a frozen tensor that acts as the float one did, and passes
    gradients on to its input. Routers and PEFT's own layers stay as they are.

    Args:
        module: Any module.
        quantize: `"int8"`, `"int6"`, `"int5"` or `"int4"`. A language model's head keeps 8 bits.
        include: A regular expression, or several. Only layers whose path has a match are quantised.
        exclude: Layers whose path has a match stay as they are, and so do those tied to them.

    Returns:
        `module` itself.

    Raises:
        UnsupportedError: A weight is quantised in another way, offloaded, not finite or no parameter, or
            quantising it a second time would undo what was merged into it. Nothing is changed.
        ValueError: `quantize` has a wrong value, or no linear layer is chosen.
        TypeError: `module` is no `nn.Module`. For a `Model`, use `load_model(source, quantize=...)`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"Expected an nn.Module, not {type(module).__name__}. A Model takes quantize= in load_model."
        )
    if quantize not in list(_LAYOUTS):
        raise ValueError(f"quantize must be one of {', '.join(map(repr, _LAYOUTS))}, not {quantize!r}.")
    jobs = _jobs(getattr(module, "_orig_mod", module), _LAYOUTS[quantize], include, exclude)
    jobs = [job for job in jobs if not _is_done(job)]
    parameters: dict[tuple[nn.Module, str], nn.Parameter] = {}
    for device in {job.weight.device for job in jobs}:
        on_device = [job for job in jobs if job.weight.device == device]
        empty = iter(allocate([(job.layout, shape) for job in on_device for shape in job.shapes], device))
        for job in progress(on_device, "Quantising"):
            parameter = _quantized(job, [next(empty) for _ in job.shapes])
            parameters |= dict.fromkeys(job.places, parameter)
    for (layer, name), parameter in parameters.items():
        layer._parameters[name] = parameter
    limit_nested_tensors(module)
    return module


def _jobs(module: nn.Module, layout: Layout, include: Patterns, exclude: Patterns) -> list[_Job]:
    modules = dict(module.named_modules(remove_duplicate=False))
    holders: dict[object, list[tuple[str, str]]] = defaultdict(list)
    for path, layer in modules.items():
        for name, parameter in layer._parameters.items():
            if parameter is not None:
                holders[_identity(parameter)].append((path, name))
    allowed, heads = set(select(modules, None, exclude)), layers.vocabulary_layers(module)
    jobs = {}
    for path in select(modules, include, exclude):
        layer = modules[path]
        if _TRAINED_BY_PEFT.search(path) or _is_router(path, modules):
            continue
        for name in _weight_names(layer):
            weight = _checked_weight(path or type(layer).__name__, layer, name)
            sharers = holders[_identity(weight)]
            if weight.numel() and all(sharer in allowed for sharer, _ in sharers):
                places = [(modules[sharer], its_name) for sharer, its_name in sharers]
                # A head's errors reach the logits directly.
                is_head = any(owner in heads or isinstance(owner, nn.Embedding) for owner, _ in places)
                settings = INT8 if is_head else layout, layers.is_transposed(layer)
                jobs[_identity(weight)] = _Job(f"{path}.{name}".lstrip("."), weight, *settings, places)
    if not jobs:
        chosen = "" if include is None and exclude is None else " that include and exclude choose"
        raise ValueError(f"{type(module).__name__} has no linear layer{chosen}, so nothing was quantised.")
    return list(jobs.values())


def _identity(parameter: Tensor) -> object:
    """Equal for tied weights, which `load_state_dict(assign=True)` leaves as two parameters on one memory."""
    if isinstance(parameter, PackedTensor):
        return parameter.packed_storage, parameter.storage_offset(), parameter.shape, parameter.stride()
    if type(parameter) is nn.Parameter and parameter.layout == torch.strided and parameter.data_ptr():
        return parameter.data_ptr(), parameter.dtype, parameter.shape, parameter.stride()
    return id(parameter)


def _is_router(path: str, modules: dict[str, nn.Module]) -> bool:
    """A small error in a router's scores picks another expert."""
    parent_path, _, name = path.rpartition(".")
    parent = modules[parent_path]
    is_beside_experts = name in ("gate", "router") and hasattr(parent, "experts")
    return is_beside_experts or layers.is_router(parent) or layers.is_router(modules[path])


def _weight_names(layer: nn.Module) -> list[str]:
    if isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D":
        return ["weight"]
    if isinstance(layer, nn.MultiheadAttention):
        return [name for name in _ATTENTION_WEIGHTS if getattr(layer, name) is not None]
    stacks = {name: layer._parameters.get(name) for name in EXPERT_WEIGHTS}
    return [name for name, stack in stacks.items() if stack is not None and stack.ndim == 3]


def _checked_weight(path: str, layer: nn.Module, name: str) -> Tensor:
    weight = layer._parameters.get(name)
    if weight is None:
        cause = "has a weight that is no parameter, as after pruning or weight_norm. Undo that"
    elif nn.parameter.is_lazy(weight):
        cause = "is lazy, and has no weight yet. Run it once"
    elif weight.is_meta:
        cause = "has no values, as its weight is on the meta device. Load it on the CPU"
    elif type(weight) not in (nn.Parameter, PackedTensor) or holds_codes(weight) or weight.is_sparse:
        cause = f"has a {type(weight).__name__} of {weight.dtype}, not plain floats. Use the float model"
    else:
        return weight
    raise UnsupportedError(f"{path} {cause}, or leave it out with exclude=.")


def _is_done(job: _Job) -> bool:
    """Whether it has its layout already. Another is refused, as the two errors would add up."""
    stack = job.weight.packed_storage.packed if isinstance(job.weight, PackedTensor) else None
    if stack is None or not stack.is_quantized:
        return False
    if any(isinstance(part, Tensor) or part.layout != job.layout for part in stack.parts):
        raise UnsupportedError(
            f"{job.path} is already {stack.formats}. Quantise the float model to {job.layout.name} instead, "
            "or leave it out with exclude=."
        )
    return True


def _quantized(job: _Job, results: list[Quantized]) -> nn.Parameter:
    """Fills `results`, which lie in one block for the whole module."""
    weight = job.weight.detach()
    for result, matrix in zip(results, weight if weight.ndim == 3 else [weight], strict=True):
        # A copy, because the quantiser drops a mapped matrix's pages, and any edits to the file with them.
        floats = torch.empty(result.shape, dtype=torch.float32, device=weight.device)
        floats.copy_(matrix.T if job.transposed else matrix)
        [rounded] = quantizer.quantize({job.path: (floats, job.layout)}).values()
        result.codes.copy_(rounded.codes)
        result.scales.copy_(rounded.scales)
    parameter = packed_parameter(
        PackedStorage(Stack(tuple(results)), weight.dtype, job.transposed), weight.shape
    )
    check_change_is_kept(job.path, weight, parameter)
    return parameter


def check_change_is_kept(path: str, written: Tensor, requantized: Tensor) -> None:
    """Weights that were written to after they were quantised may just round back to their old codes."""
    if not isinstance(written, PackedTensor):
        return
    storage = written.packed_storage
    if storage.stack is None or not storage.stack.is_quantized:
        return
    original = PackedTensor(PackedStorage(storage.stack, written.dtype, storage.transposed), written.shape)
    before = original.dequantize().float()
    change = written - before
    kept, size = float(((requantized - before) * change).sum()), float(change.square().sum())
    if kept < size / 2:
        raise UnsupportedError(
            f"Quantising {path} again would keep only {max(kept / size, 0):.0%} of the change to it. Make "
            "the change in the float model and quantise that, or keep the adapter unmerged."
        )
