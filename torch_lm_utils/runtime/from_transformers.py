"""From a transformers model in memory to our weights, and to what it says about text."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.lora import Adapter, load_adapter
from torch_lm_utils.media.vision import MODEL_TYPES, TOWER_MODULES, VisionEncoder
from torch_lm_utils.models.config.decoder import DecoderConfig
from torch_lm_utils.models.readers.checkpoint import read_weights
from torch_lm_utils.models.readers.config_file import parse_config
from torch_lm_utils.models.readers.names import strip_wrappers
from torch_lm_utils.models.weight_map import WeightMap
from torch_lm_utils.models.weights import EMBEDDING, HEAD, Weights, blocks_of
from torch_lm_utils.nn.adapted_layer import AdaptedLayer
from torch_lm_utils.nn.packed_tensor import PackedTensor
from torch_lm_utils.nn.quantizing import check_change_is_kept
from torch_lm_utils.quant.matrix import Matrix
from torch_lm_utils.runtime.reading import Checkpoint
from torch_lm_utils.runtime.to_transformers import ASSETS
from torch_lm_utils.storage.formats.text_file import TextFile
from torch_lm_utils.storage.sources.source import Source
from torch_lm_utils.storage.sources.tokenizer_files import read_tokenizer_files
from torch_lm_utils.text.tokenizer.assets import TextAssets

_PEFT_TENSOR = re.compile(r"\.(lora_\w+|modules_to_save|trainable_tokens_\w+)\.")
_PEFT_WRAPPER = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_LIBRARIES = ("torch", "transformers", "accelerate", "peft", "trl")
"""Their hooks record outputs or move tensors, and leave the logits alone."""


@torch.inference_mode(False)
def from_transformers(module: nn.Module) -> Checkpoint:
    """Float tensors are copied, so that a write to the module cannot change them. Packed ones are shared."""
    model = _language_model(module)
    origin = type(model).__name__
    fields = json.loads(model.config.to_json_string())
    fields["dtype"] = str(model.dtype).removeprefix("torch.")  # A cast does not update the config.
    config = parse_config(fields, f"{origin}'s config")
    adapter = _peft_adapter(module)
    _check_layers(model.get_decoder())
    _check_hooks(model)
    weights = _weights(model, config, origin)

    files: Mapping[str, TextFile]
    model_type, files, files_origin = getattr(model, ASSETS, (fields["model_type"], {}, None))
    source = None if model.name_or_path == files_origin else _source(model)
    if source:
        files = read_tokenizer_files(source)
    generation = TextFile(model.generation_config.to_json_string().encode(), f"{origin}'s generation config")
    files = {**files, "generation_config.json": generation}
    vision = None
    if source and fields["model_type"] in MODEL_TYPES:
        towers = tuple(f"model.{name}." for name in TOWER_MODULES)
        tensors = {name: tensor for name, tensor in _base_tensors(model).items() if name.startswith(towers)}
        vision = VisionEncoder(source, fields, {name: tensor.clone() for name, tensor in tensors.items()})
    assets = TextAssets({**weights.config.fields, "model_type": model_type}, files)
    return Checkpoint(weights, assets, vision, adapter)


def check_changes_are_kept(module: nn.Module, quantized: Weights) -> None:
    """Raise if quantising has undone what was merged into the packed weights of `module`."""
    requantized = WeightMap(quantized)
    for name, tensor in _decoder_tensors(_language_model(module)).items():
        if isinstance(tensor, PackedTensor) and not tensor.packed_storage.packed and name in requantized:
            check_change_is_kept(name, tensor.detach().cpu(), requantized[name])


def _language_model(module: nn.Module) -> Any:
    """The transformers model inside any wrappers, such as PEFT's and `torch.compile`'s."""
    model: Any = next((inner for inner in module.modules() if "generation_config" in vars(inner)), None)
    if model is None or model.get_output_embeddings() is None:
        raise UnsupportedError(
            f"This {type(module).__name__} is no transformers model with a language-model head. Load it with "
            "AutoModelForCausalLM. To speed up any other module, use quantize_module."
        )
    if any(isinstance(layer, AdaptedLayer) for layer in model.modules()):
        raise UnsupportedError(
            "The model has an adapter attached. Remove it first, and pass it to the Model as adapter=."
        )
    return model


def _check_layers(decoder: Any) -> None:
    """Only the config and the weights are read, so a layer that was swapped for another would be lost."""
    with torch.device("meta"):
        stock = type(decoder)(deepcopy(decoder.config))
    layers = decoder.named_modules(prefix="model", remove_duplicate=False)
    classes = {(_base_name(f"{path}."), type(layer)) for path, layer in layers}
    for path, layer in stock.named_modules(prefix="model"):
        if (f"{path}.", type(layer)) not in classes:
            raise UnsupportedError(
                f"{path} is not the {type(layer).__name__} that the model's config describes. Put that back, "
                "or change the config. To speed up the module as it is, use quantize_module."
            )


def _check_hooks(model: nn.Module) -> None:
    for path, layer in model.named_modules(prefix=type(model).__name__):
        hooks = *layer._forward_pre_hooks.values(), *layer._forward_hooks.values(), vars(layer).get("forward")
        for hook in filter(None, hooks):
            library = str(getattr(hook, "__module__", None)).partition(".")[0]
            if library not in _LIBRARIES:
                raise UnsupportedError(
                    f"{path} has a hook or a replaced forward, which a Model would not run. Remove it, and "
                    "use session.hook. To speed up the module as it is, use quantize_module."
                )


def _peft_adapter(module: nn.Module) -> Adapter | None:
    """The adapter that PEFT applies on top of the base weights as they are now."""
    if not any(hasattr(inner, "peft_config") and inner.peft_config for inner in module.modules()):
        return None
    tuned = [layer for layer in module.modules() if "merged_adapters" in vars(layer)]
    if any(layer.merged or layer.disable_adapters for layer in tuned):
        raise UnsupportedError(
            "PEFT has merged or disabled its adapter. Pass what merge_and_unload() or unload() gives."
        )
    # PEFT's merge_and_unload may leave its config behind.
    is_wrapped = any(type(layer).__module__.startswith("peft.") for layer in module.modules())
    return load_adapter(module) if is_wrapped else None


def _weights(model: Any, config: DecoderConfig, origin: str) -> Weights:
    tensors = _decoder_tensors(model)
    is_tied = tensors[f"{HEAD}.weight"] is tensors[f"{EMBEDDING}.weight"]
    if is_tied:
        del tensors[f"{HEAD}.weight"]
    for prefix, block in blocks_of(config):
        shapes = block.projections(config.hidden_size)
        for name, (members, _) in block.fusions().items():
            if prefix + name in tensors:
                rows = tensors.pop(prefix + name).detach().flatten(0, -2)
                parts = rows.split([shapes[member][0] for member in members])
                tensors |= zip((f"{prefix}{member}.weight" for member in members), parts, strict=True)
    config = parse_config({**config.fields, "tie_word_embeddings": is_tied})
    return read_weights(config, {name: _matrix(tensor) for name, tensor in tensors.items()}, origin)


def _decoder_tensors(model: Any) -> dict[str, Tensor]:
    """By their names in a text-only model."""
    head = _base_tensors(model.get_output_embeddings(), f"{HEAD}.")
    return _base_tensors(model.get_decoder(), "model.") | head


def _base_tensors(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """The parameters and buffers of its state dict, by the names that they have without PEFT."""
    tensors = {}
    for name, tensor in module.state_dict(prefix=prefix, keep_vars=True).items():
        if tensor.is_meta:
            raise UnsupportedError(
                f"{name} is offloaded, so it has no values. Give load_model the checkpoint."
            )
        if type(tensor) not in (Tensor, nn.Parameter, PackedTensor):
            raise UnsupportedError(f"{name} is a {type(tensor).__name__}. Give load_model the float model.")
        if not _PEFT_TENSOR.search(name):
            tensors[_base_name(name)] = tensor
    return tensors


def _base_name(name: str) -> str:
    return _PEFT_WRAPPER.sub("", strip_wrappers(name))


def _matrix(tensor: Tensor) -> Matrix:
    """On the CPU, and safe from later writes to `tensor`."""
    tensor = tensor.detach().cpu()
    if isinstance(tensor, PackedTensor):
        matrices = tensor.matrices()
        if len(matrices) == 1:
            return matrices[0]
        return tensor.dequantize()
    return tensor.clone(memory_format=torch.contiguous_format)


def _source(model: Any) -> Source | None:
    """Where the model was loaded from, if that is still there."""
    with suppress(FileNotFoundError):
        return Source(model.name_or_path, revision=getattr(model.config, "_commit_hash", None))
    return None
