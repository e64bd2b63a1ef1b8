"""Tiny models as mlx-lm stores them, written without mlx. The release tests have the real thing."""

import json
import re
from copy import deepcopy

import numpy as np
import torch
from safetensors.torch import save, save_file

from support.parity import edit_json
from support.tiny import save_tiny, tiny_model

_WIDTHS = {"vocab_size": 280, "hidden_size": 128, "intermediate_size": 128, "head_dim": 32}
_RENAMED = {
    r"^model\.language_model": "language_model.model",
    r"^model\.visual": "vision_tower",
    r"feed_forward\.w1": "feed_forward.gate_proj",
    r"feed_forward\.w2": "feed_forward.down_proj",
    r"feed_forward\.w3": "feed_forward.up_proj",
    r"block_sparse_moe\.router": "block_sparse_moe.router.layer",
    r"(mlp|moe|forward)\.experts\.(\w+)": r"\1.switch_mlp.\2.weight",
    r"experts\.(\w+)": r"experts.switch_glu.\1.weight",
}


def mlx_model(family="llama", **overrides):
    """A tiny model whose widths suit mlx's groups. Some families keep one or two that do not."""
    own = {"num_attention_heads": 4}
    if family in ("qwen3_moe", "qwen3_5_moe", "lfm2_moe"):
        own["moe_intermediate_size"] = 64
    if family.startswith("qwen3_5"):
        own |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
        own["rope_parameters"] = {"rope_type": "default", "rope_theta": 700.0, "partial_rotary_factor": 0.25}
    if family in ("gemma4", "gemma4_text"):
        own |= {"hidden_size_per_layer_input": 32, "enable_moe_block": True, "moe_intermediate_size": 64}
        own |= {"num_experts": 3, "top_k_experts": 2}
    return tiny_model(family, **_WIDTHS | own | overrides)


def write_mlx(model, folder, quantization=None, dtype=torch.float32):
    """Save `model`, and return `folder`. Its weights are rounded in place, so that it stays the oracle."""
    save_tiny(model, folder, dtype=dtype)
    if quantization:
        edit_json(folder / "config.json", quantization=quantization, quantization_config=quantization)
    tensors = {}
    for name, weight in _as_in_mlx(model).items():
        path, tensors[name] = name.removesuffix(".weight"), weight.to(dtype)
        own = quantization and quantization.get(path, quantization)
        if own and weight.ndim > 1 and path != name and weight.shape[-1] % (own["group_size"] or 64) == 0:
            parts = _quantize(weight, own["bits"], own["group_size"] or 64, dtype)
            tensors |= {f"{path}.{part}": value for part, value in parts.items()}

    # mlx does not pad its header, so a tensor can start at any address.
    data = save({name: own.contiguous().clone() for name, own in tensors.items()}, {"format": "mlx"})
    end = 8 + int.from_bytes(data[:8], "little")
    (folder / "model.safetensors").write_bytes(
        (end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:]
    )
    return folder


@torch.no_grad()
def write_mlx_adapter(model, folder, *, rank=2, scale=1.5):
    """LoRA on every matrix in the layers, as mlx-lm does by default. Returns `model` with it fused in."""
    model, generator, tensors = deepcopy(model), torch.Generator().manual_seed(0), {}
    for name, weight in _as_in_mlx(model).items():
        if "model.layers." not in name or weight.ndim < 2 or name.endswith(("conv.weight", "conv1d.weight")):
            continue
        *experts, outputs, inputs = weight.shape
        a = 0.05 * torch.randn(*experts, rank, inputs, generator=generator)
        b = 0.05 * torch.randn(*experts, outputs, rank, generator=generator)
        weight += scale * b @ a
        for ending, factor in (("lora_a", a), ("lora_b", b)):
            tensors[name.removesuffix("weight") + ending] = factor if experts else factor.T.contiguous()
    folder.mkdir()
    save_file(tensors, folder / "adapters.safetensors")
    config = {"fine_tune_type": "lora", "lora_parameters": {"rank": rank, "scale": scale}}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return model


def _as_in_mlx(model):
    """Matrices stay views of the model's own."""
    family, tensors = model.config.model_type, {}
    for name, weight in model.state_dict().items():
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        for old, new in _RENAMED.items():
            name = name if family == "lfm2" and "feed_forward" in old else re.sub(old, new, name)
        if name.endswith(("conv.weight", "conv1d.weight")):
            weight = weight.transpose(1, 2)
        if family.startswith("qwen3_5") and re.search(r"(layernorm|model\.norm|[qk]_norm)\.weight", name):
            weight = weight + 1
        if ".gate_up_proj" in name and weight.ndim == 3:
            tensors[name.replace("gate_up", "gate")], tensors[name.replace("gate_up", "up")] = weight.chunk(
                2, 1
            )
        else:
            tensors[name] = weight
    return tensors


def _quantize(weight, bits, group, dtype):
    """The three tensors of a module. `weight` gets the values that they stand for."""
    groups = weight.unflatten(-1, (-1, group))
    biases = groups.amin(-1, keepdim=True).to(dtype)
    scales = ((groups.amax(-1, keepdim=True) - biases) / (2**bits - 1)).to(dtype)
    codes = ((groups - biases) / scales).round().clamp(0, 2**bits - 1)
    groups.copy_(codes * scales + biases)
    stream = np.unpackbits(codes.byte().numpy()[..., None], axis=-1, count=bits, bitorder="little")
    words = np.packbits(stream.reshape(*weight.shape[:-1], -1), axis=-1, bitorder="little").view(np.uint32)
    return {"weight": torch.from_numpy(words), "scales": scales[..., 0], "biases": biases[..., 0]}
