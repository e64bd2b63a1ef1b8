"""Torch's layers as an adapter's targets. transformers' classes are known by name, to avoid importing it."""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.adapter import Adapter
from torch_lm_utils.lora.fusion import EXPERT_WEIGHTS
from torch_lm_utils.lora.matching import Kind, Target
from torch_lm_utils.lora.module_paths import bare
from torch_lm_utils.nn.adapted_tensor import holds_codes, stored


def checked_module(module: object, adapter: object) -> nn.Module:
    """`module`, or the one that it wraps if it comes from `torch.compile`."""
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"Expected an nn.Module, not {type(module).__name__}. A Model takes its adapter in "
            "session(adapter=...) or merged(...)."
        )
    if not isinstance(adapter, Adapter):
        raise TypeError(f"Expected an Adapter, as load_adapter gives, not {type(adapter).__name__}.")
    wrapped = {bare(path) for path, layer in module.named_modules() if layer.__module__.startswith("peft.")}
    if wrapped and not wrapped.isdisjoint(map(bare, adapter)):
        raise AdapterError("PEFT has wrapped this adapter's layers. First unload() or merge_and_unload() it.")
    return getattr(module, "_orig_mod", module)


def targets_of(module: nn.Module) -> dict[str, Target]:
    """The layers of `module` that have a weight, and its stacks of experts."""
    vocabulary = vocabulary_layers(module)
    targets = {}
    for path, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            continue
        weight, bias = parameter_of(layer, "weight"), parameter_of(layer, "bias")
        if weight is not None:
            # An attached adapter may have resized the vocabulary.
            shape: tuple[int, ...] = (layer.weight if layer in vocabulary else weight).shape
            if isinstance(layer, nn.Linear) and holds_codes(weight):
                shape = layer.out_features, layer.in_features  # Codes may be packed.
            tie = id(weight) if isinstance(weight, nn.Parameter) else None
            bias_shape = None if bias is None else bias.shape
            targets[path] = Target(_kind_of(layer, weight), shape, bias_shape, tie, layer in vocabulary)
        for name in EXPERT_WEIGHTS:
            stack = parameter_of(layer, name)
            if stack is not None and stack.ndim == 3 and not getattr(layer, "is_transposed", False):
                targets[f"{path}.{name}"] = Target("parameter", stack.shape)
    return targets


def parameter_of(layer: nn.Module, name: str) -> Tensor | None:
    """The layer's tensor of this name, without any adapter."""
    value = layer._parameters[name] if name in layer._parameters else stored(getattr(layer, name, None))
    return value if isinstance(value, Tensor) else None


def locate(module: nn.Module, path: str) -> tuple[nn.Module, str, Tensor]:
    """The layer that has the weight of the target at `path`, that weight's name, and the weight."""
    owner, _, name = path.rpartition(".")
    if name not in EXPERT_WEIGHTS or parameter_of(module.get_submodule(owner), name) is None:
        owner, name = path, "weight"
    layer = module.get_submodule(owner)
    weight = parameter_of(layer, name)
    assert weight is not None
    return layer, name, weight


def is_router(layer: nn.Module) -> bool:
    """A router's output is not linear in its weight, even where it is a subclass of `Linear`."""
    return type(layer).__name__.endswith("Router")


def is_transposed(layer: nn.Module) -> bool:
    """Whether the layer's weight is `[in, out]`."""
    return isinstance(layer, nn.Embedding) or type(layer).__name__ == "Conv1D"


def vocabulary_layers(module: nn.Module) -> list[Any]:
    """A transformers model's embedding and head."""
    layers = []
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        with suppress(AttributeError, NotImplementedError):
            layers.append(getattr(module, getter)())
    return [layer for layer in layers if isinstance(layer, nn.Embedding | nn.Linear)]


def record_vocabulary_size(module: nn.Module) -> None:
    """Make the layers' sizes and a transformers config follow an adapter that resizes the vocabulary."""
    for layer in vocabulary_layers(module):
        size = "out_features" if isinstance(layer, nn.Linear) else "num_embeddings"
        if not holds_codes(layer.weight) and getattr(layer, size) != len(layer.weight):
            setattr(layer, size, len(layer.weight))
            set_config(module, "vocab_size", len(layer.weight))
            if isinstance(vars(module).get("save_pretrained"), _BaseModelSaver):
                del module.save_pretrained
            base_size = len(stored(layer.weight))
            if base_size != len(layer.weight) and hasattr(module, "save_pretrained"):
                vars(module).setdefault("save_pretrained", _BaseModelSaver(module, base_size))


class _BaseModelSaver(NamedTuple):
    """`save_pretrained` under an adapter that resizes the vocabulary. The config must fit the weights."""

    module: Any
    vocab_size: int

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        set_config(self.module, "vocab_size", self.vocab_size)
        try:
            return type(self.module).save_pretrained(self.module, *args, **kwargs)
        finally:
            set_config(self.module, "vocab_size", len(vocabulary_layers(self.module)[0].weight))


def set_config(module: nn.Module, field: str, value: object) -> None:
    """Set a field of a transformers model's config, if it has one."""
    config = getattr(module, "config", None)
    for owner in (config, getattr(config, "text_config", None)):
        if hasattr(owner, field):
            setattr(owner, field, value)


def _kind_of(layer: nn.Module, weight: Tensor) -> Kind:
    if isinstance(layer, nn.Linear):
        return "linear"
    if isinstance(layer, nn.Embedding) and layer.max_norm is None:
        return "embedding"
    if is_router(layer) and weight.ndim == 2:
        return "parameter"
    return "conv1d" if type(layer).__name__ == "Conv1D" else "other"
