"""From our weights to a transformers model that shares them."""

from collections.abc import Mapping
from copy import deepcopy
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.extras import import_extra
from torch_lm_utils.models.weight_map import stacked_weights
from torch_lm_utils.models.weights import EMBEDDING, HEAD, Weights
from torch_lm_utils.nn.packed_storage import PackedStorage
from torch_lm_utils.nn.packed_tensor import packed_parameter
from torch_lm_utils.quant.repacking import Encoded, repack
from torch_lm_utils.quant.stack import Stack
from torch_lm_utils.runtime.saving import config_fields
from torch_lm_utils.text.tokenizer.assets import TextAssets, listed_eos

ASSETS = "_torch_lm_utils_assets"
"""The attribute that holds, for the way back, the `model_type`, tokenizer files and first `name_or_path`."""


@torch.inference_mode(False)
def to_transformers(weights: Weights, assets: TextAssets, origin: Mapping[str, str] | None) -> Any:
    """`weights` have no adapter bound. TRL looks for a tokenizer at the source in `origin`."""
    weights.check_files()
    transformers = import_extra("transformers")
    name_or_path = origin["source"] if origin and "subfolder" not in origin else ""
    model = _empty_model(transformers, weights, name_or_path)
    for name, tensor in _tensors(weights).items():
        path, _, attribute = name.rpartition(".")
        layer = model.get_submodule(path)
        setattr(layer, attribute, tensor.detach() if attribute in layer._buffers else tensor)
    model.generation_config = _generation_config(transformers, model, assets)
    vars(model)[ASSETS] = assets.model_type, assets.files, model.name_or_path
    return model.eval()


def _empty_model(transformers: Any, weights: Weights, name_or_path: str) -> Any:
    """Only what no checkpoint holds has values, such as the rotary frequencies."""
    model_type = weights.config.fields["model_type"]
    if int(transformers.__version__.partition(".")[0]) < 5 or model_type not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"This needs a version of transformers from 5.0 on that has {model_type}, not "
            f"{transformers.__version__}. Run: pip install --upgrade transformers"
        )
    config = transformers.AutoConfig.for_model(**deepcopy(config_fields(weights)))
    config.name_or_path = name_or_path
    # Its other kernels leave out a soft cap, and take only some widths of experts.
    is_capped = any(attention.softcap for attention in weights.config.attention_layers.values())
    kernels = {"attn_implementation": "eager" if is_capped else None, "experts_implementation": "eager"}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, trust_remote_code=False, **kernels
        )
    for layer in model.modules():
        for name in layer._non_persistent_buffers_set:
            setattr(layer, name, torch.empty_like(layer._buffers[name], device=weights.device))
    for tensor in chain(model.parameters(), model.buffers()):
        tensor._is_hf_initialized = tensor.is_meta
    model.initialize_weights()
    return model


def _tensors(weights: Weights) -> dict[str, Tensor]:
    """By the names of `state_dict()`. Matrices are shared, and the small rest is copied to float32."""
    tensors: dict[str, Tensor] = {}
    for name, (parts, shape) in stacked_weights(weights).items():
        first = parts[0]
        if isinstance(first, Tensor) and (first.ndim != 2 or name in weights.parameters):
            tensors[name] = nn.Parameter(first.to(torch.float32, copy=True))
            continue
        stack = Stack(tuple(repack([part])[0] if isinstance(part, Encoded) else part for part in parts))
        # Gemma 4's per-layer table is on the CPU, wherever the rest is.
        storage = PackedStorage(stack, torch.float32).copy(torch.float32, weights.device)
        tensors[name] = packed_parameter(storage, shape)
    if weights.is_tied:
        tensors[f"{HEAD}.weight"] = tensors[f"{EMBEDDING}.weight"]
    return tensors


def _generation_config(transformers: Any, model: Any, assets: TextAssets) -> Any:
    """It stops at the tokens at which the `Model` does, some of which only the tokenizer may name."""
    file = assets.generation_config
    fields = file.json() or model.generation_config.to_diff_dict()
    listed = listed_eos(fields, file.origin)
    if missing := sorted(assets.eos_token_ids.difference(listed)):
        fields["eos_token_id"] = listed + missing
    return transformers.GenerationConfig.from_dict(fields)
