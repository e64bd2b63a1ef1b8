"""Adapters that PEFT itself makes and saves, and the same adapter in other producers' layouts.

Nothing here uses the package under test.
"""

import json
import re
import warnings
from copy import deepcopy

import flatbuffers
import gguf
import numpy as np
import peft
import tflite
import torch
from safetensors.torch import save_file

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def peft_adapter(model, folder, *, seed=0, vocab_size=None, strength=0.1, **settings):
    """Save a "trained" LoRA of a copy of `model` in `folder`, and return its oracle, the `PeftModel`.

    `settings` go to `LoraConfig`. `vocab_size` resizes the vocabulary first.
    """
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    model = deepcopy(model)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        if vocab_size:
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        adapted = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
        with torch.no_grad():
            for parameter in adapted.parameters():
                if parameter.requires_grad:
                    parameter += strength * torch.randn_like(parameter)
        adapted.save_pretrained(folder, save_embedding_layers=True if vocab_size else "auto")
    return adapted


def factors(adapted):
    """`(A, B, scale)` by module path, from a `PeftModel`'s own layers."""
    return {
        path: (layer.lora_A.default.weight.data, layer.lora_B.default.weight.data, layer.scaling["default"])
        for path, layer in adapted.base_model.model.named_modules()
        if isinstance(layer, peft.tuners.lora.Linear)
    }


def save_mlx(adapted, folder):
    tensors = {}
    for path, (a, b, _) in factors(adapted).items():
        tensors |= {f"{path}.lora_a": a.T.contiguous(), f"{path}.lora_b": b.T.contiguous()}
        if magnitudes := adapted.base_model.model.get_submodule(path).lora_magnitude_vector:
            tensors[f"{path}.m"] = magnitudes.default.weight.data
    a, _, scale = next(iter(factors(adapted).values()))
    kind = "dora" if adapted.peft_config["default"].use_dora else "lora"
    config = {"fine_tune_type": kind, "iters": 600, "lora_parameters": {"rank": len(a), "scale": scale}}
    folder.mkdir()
    save_file(tensors, folder / "adapters.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def save_torchtune(adapted, file):
    renames = {"model.": "", "self_attn": "attn", "o_proj": "output_proj", "lm_head": "output"}
    renames |= {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    tensors = {}
    for path, (a, b, _) in factors(adapted).items():
        name = _renamed(path, renames)
        tensors |= {f"{name}.lora_a.weight": a, f"{name}.lora_b.weight": _meta_order(adapted, path, b)}
        if magnitudes := adapted.base_model.model.get_submodule(path).lora_magnitude_vector:
            tensors[f"{name}.magnitude"] = _meta_order(adapted, path, magnitudes.default.weight.data)
    torch.save(tensors, file)
    return file


def save_gguf(adapted, file, *, alpha=None, dtype=np.float32, kind="adapter"):
    """As llama.cpp's converter writes it: with no head counts. With `alpha=0`, the scale goes into B."""
    config = adapted.config
    architecture = {
        "llama": gguf.MODEL_ARCH.LLAMA,
        "qwen2": gguf.MODEL_ARCH.QWEN2,
        "phi3": gguf.MODEL_ARCH.PHI3,
    }
    names = gguf.get_tensor_name_map(architecture[config.model_type], config.num_hidden_layers)
    writer = gguf.GGUFWriter(file, config.model_type)
    writer.add_type(kind)
    writer.add_string("adapter.type", "lora")
    writer.add_float32(
        "adapter.lora.alpha", adapted.peft_config["default"].lora_alpha if alpha is None else alpha
    )
    for path, (a, b, scale) in factors(adapted).items():
        b = _meta_order(adapted, path, b) * (scale if alpha == 0 else 1)
        writer.add_tensor(f"{names.get_name(path)}.weight.lora_a", a.numpy().astype(dtype))
        writer.add_tensor(f"{names.get_name(path)}.weight.lora_b", b.numpy().astype(dtype))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def litert_tensors(adapted, family):
    """The attention factors under the names of "torch", "mediapipe" or "dotted"."""
    tensors = {}
    for path, (a, b, scale) in factors(adapted).items():
        layer, part = re.search(r"(\d+)\.self_attn\.(.)_proj", path).groups()
        if family == "torch":
            tensors[f"lora_atten_{part}_a_prime_weight_{layer}"] = scale * a.T
            tensors[f"lora_atten_{part}_b_prime_weight_{layer}"] = b.T
            continue
        left, right = (scale * b.T, a) if part == "o" else (a, scale * b.T)
        if family == "mediapipe":
            name = {"q": "query", "k": "key", "v": "value", "o": "post"}[part] + "_w_prime_{}_" + layer
        else:
            name = f"transformer.layer_{layer}.attn.{'attn_vec_einsum' if part == 'o' else part}.w_prime_{{}}"
            right = right.reshape(len(a), -1, adapted.config.head_dim)
        tensors |= {name.format("left"): left, name.format("right"): right}
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def save_tflite(tensors, file, *, inline=True, identifier=b"TFL3", signature=False):
    """With `signature`, a base model that takes the tensors as inputs and stores none."""
    builder, tail, tail_start = flatbuffers.Builder(1024), b"", 2**16

    def listed(offsets):
        builder.StartVector(4, len(offsets), 4)
        for offset in offsets[::-1]:
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    tflite.BufferStart(builder)
    buffers, entries, inputs = [tflite.BufferEnd(builder)], [], []
    for name, tensor in tensors.items():
        raw = b"" if signature else tensor.numpy().tobytes()
        data, label = builder.CreateByteVector(raw if inline else b""), builder.CreateString(name)
        shape = builder.CreateNumpyVector(np.int32(tensor.shape))
        tflite.BufferStart(builder)
        if inline:
            tflite.BufferAddData(builder, data)
        else:
            tail += b"\0"  # So that the data is misaligned.
            tflite.BufferAddOffset(builder, tail_start + len(tail))
            tflite.BufferAddSize(builder, len(raw))
            tail += raw
        buffers.append(tflite.BufferEnd(builder))
        tflite.TensorMapStart(builder)
        tflite.TensorMapAddName(builder, label)
        tflite.TensorMapAddTensorIndex(builder, len(entries))
        inputs.append(tflite.TensorMapEnd(builder))
        tflite.TensorStart(builder)
        tflite.TensorAddName(builder, label)
        tflite.TensorAddShape(builder, shape)
        tflite.TensorAddType(builder, getattr(tflite.TensorType, str(tensor.numpy().dtype).upper()))
        tflite.TensorAddBuffer(builder, len(buffers) - 1)
        entries.append(tflite.TensorEnd(builder))
    entries, inputs, key = listed(entries), listed(inputs), builder.CreateString("decode")
    tflite.SubGraphStart(builder)
    tflite.SubGraphAddTensors(builder, entries)
    graphs, buffers = listed([tflite.SubGraphEnd(builder)]), listed(buffers)
    tflite.SignatureDefStart(builder)
    tflite.SignatureDefAddSignatureKey(builder, key)
    tflite.SignatureDefAddInputs(builder, inputs)
    signatures = listed([tflite.SignatureDefEnd(builder)] * signature)
    tflite.ModelStart(builder)
    tflite.ModelAddSubgraphs(builder, graphs)
    tflite.ModelAddBuffers(builder, buffers)
    tflite.ModelAddSignatureDefs(builder, signatures)
    builder.Finish(tflite.ModelEnd(builder), identifier)
    head = bytes(builder.Output())
    file.write_bytes(head if inline else head.ljust(tail_start, b"\0") + tail)
    return file


def _renamed(path, renames):
    for old, new in renames.items():
        path = path.replace(old, new)
    return path


def _meta_order(adapted, path, rows):
    """Llama's q and k rows with each rotary pair side by side."""
    if adapted.config.model_type != "llama" or not path.endswith(("q_proj", "k_proj")):
        return rows
    size = adapted.config.head_dim
    starts = range(0, len(rows), size)
    return rows[[start + i + half for start in starts for i in range(size // 2) for half in (0, size // 2)]]
