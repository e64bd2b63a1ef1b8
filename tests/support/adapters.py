"""Adapters that PEFT itself makes and saves, and the same adapter in other producers' layouts.

Nothing here uses the package under test.
"""

import json
import re
import warnings
from copy import deepcopy

import numpy as np
import peft
import torch
from packaging.version import Version
from safetensors.torch import save_file

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS_AND_ROUTERS = ["gate_up_proj", "down_proj", "gate.weight", "router.weight"]
"""`target_parameters` for either of qwen3_moe and granitemoe."""


def peft_adapter(model, folder, *, seed=0, vocab_size=None, strength=0.1, **settings):
    """Save a "trained" LoRA of a copy of `model` in `folder`, and return its oracle, the `PeftModel`.

    `settings` go to `LoraConfig`. `vocab_size` resizes the vocabulary first. The default, "all-linear", takes
    in qwen3_moe's experts and routers; granitemoe's need `target_parameters=EXPERTS_AND_ROUTERS`.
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


@torch.no_grad()
def older_expert_adapter(model, folder, *, seed=0, strength=0.1, rank=4, alpha=6, peft_version="0.17.1"):
    """Save a LoRA on `model`'s experts, routers and `q_proj` under transformers 4's names, and return its
    oracle: a copy of `model` with the updates added to its weights.

    qwen3_moe had a Linear for each expert's projection. granitemoe had one for its router, and stacked
    weights that PEFT targeted as parameters, which before 0.19.1 it took for `[experts, in, out]`.
    """
    model, generator, tensors = deepcopy(model), torch.Generator().manual_seed(seed), {}

    def train(module, weight):
        """`weight` is `[experts, out, in]`."""
        count, outputs, inputs = weight.shape
        a = strength * torch.randn(count * rank, inputs, generator=generator)
        b = strength * torch.randn(outputs, rank * count, generator=generator)
        for expert in range(count):
            weight[expert] += alpha / rank * b[:, expert::count] @ a[expert * rank : (expert + 1) * rank]
        tensors[f"base_model.model.{module}.lora_A.weight"] = a
        tensors[f"base_model.model.{module}.lora_B.weight"] = b

    granite = model.config.model_type == "granitemoe"
    transposed = Version(peft_version) < Version("0.19.1")
    for path, module in model.named_modules():
        if path.endswith(("q_proj", ".gate", ".router", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")):
            train(path.replace(".router", ".router.layer"), module.weight[None])
        elif path.endswith(".experts") and granite:
            for name, weight in (("input_linear", module.gate_up_proj), ("output_linear", module.down_proj)):
                train(path.replace("experts", name), weight.mT if transposed else weight)
        elif path.endswith(".experts"):
            weights = (*module.gate_up_proj.chunk(2, dim=1), module.down_proj)
            for name, weight in zip(("gate_proj", "up_proj", "down_proj"), weights, strict=True):
                for expert in range(len(weight)):
                    train(f"{path}.{expert}.{name}", weight[expert][None])

    config = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "bias": "none"}
    config["target_modules"] = [
        "q_proj",
        *(["layer"] if granite else ["gate", "gate_proj", "up_proj", "down_proj"]),
    ]
    if granite:
        config["target_parameters"] = ["input_linear.weight", "output_linear.weight"]
    if Version(peft_version) >= Version("0.18"):
        config["peft_version"] = peft_version
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return model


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


def save_torchtune_folder(adapted, folder, *, original="adapter_model.pt"):
    """With the PEFT copy, which reorders the q and k rows of B in every family, and magnitudes in none."""
    folder.mkdir()
    own, copy = torch.load(save_torchtune(adapted, folder / original)), {}
    renames = {
        "attn": "self_attn",
        "output_proj": "o_proj",
        "w1": "gate_proj",
        "w2": "down_proj",
        "w3": "up_proj",
    }
    renames |= {"lora_a": "lora_A", "lora_b": "lora_B", "magnitude": "lora_magnitude_vector"}
    for name, tensor in own.items():
        if name.endswith(("q_proj.lora_b.weight", "k_proj.lora_b.weight")):
            tensor = (
                tensor.view(-1, adapted.config.head_dim // 2, 2, tensor.shape[1])
                .transpose(1, 2)
                .flatten(0, 2)
            )
        copy[f"base_model.model.model.{_renamed(name, renames)}"] = tensor
    save_file(copy, folder / "adapter_model.safetensors")
    lora = adapted.peft_config["default"]
    config = {"r": lora.r, "lora_alpha": lora.lora_alpha, "target_modules": ATTENTION, "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def save_gguf(adapted, file, *, alpha=None, dtype=np.float32, kind="adapter"):
    """As llama.cpp's converter writes it: with no head counts. With `alpha=0`, the scale goes into B."""
    import gguf  # An extra, which most tests that use this file do without.

    config = adapted.config
    name = {"ministral": "llama", "ministral3": "mistral3", "olmo3": "olmo2"}.get(
        config.model_type, config.model_type
    )
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[name.upper()], config.num_hidden_layers)
    writer = gguf.GGUFWriter(file, name)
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
    """The attention factors under the names of "torch", "mediapipe", "dotted" or "converter"."""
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
        elif family == "converter":  # It leaves PEFT's tensors as they are, but for transposing o_proj's.
            module = f"x_layers_{layer}.self_attention.{part.replace('o', 'post')}"
            name = f"params.lm.transformer.{module}.w_prime_{{}}"
            right = right.T
        else:
            name = f"transformer.layer_{layer}.attn.{'attn_vec_einsum' if part == 'o' else part}.w_prime_{{}}"
            right = right.reshape(len(a), -1, adapted.config.head_dim)
        tensors |= {name.format("left"): left, name.format("right"): right}
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def save_tflite(tensors, file, *, inline=True, identifier=b"TFL3", signature=False):
    """With `signature`, a base model that takes the tensors as inputs and stores none."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as tflite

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
    interleaved = adapted.config.model_type in ("llama", "granite", "ministral", "ministral3")
    if not interleaved or not path.endswith(("q_proj", "k_proj")):
        return rows
    size = adapted.config.head_dim
    starts = range(0, len(rows), size)
    return rows[[start + i + half for start in starts for i in range(size // 2) for half in (0, size // 2)]]
