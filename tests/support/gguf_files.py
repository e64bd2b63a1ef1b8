"""Tiny models as GGUF files, laid out as llama.cpp's converter does it. It shares no code with the reader."""

import json
from contextlib import closing
from copy import deepcopy
from functools import cache
from tempfile import TemporaryDirectory

import gguf
import numpy as np
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from support.tiny import tiny_model
from support.tokenizers import CHATML, SPECIAL_TOKENS, add_tokenizer

# Rows are whole blocks of 32, and the vocabulary is that of `add_tokenizer`.
_SIZES = {
    "vocab_size": 280,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "head_dim": 24,
}
_NO_WINDOW = {"use_sliding_window": False, "sliding_window": None}
_EXPERTS = {"moe_intermediate_size": 32}
_LFM = {"conv_bias": False}
_DELTA = {"head_dim": 40, "linear_key_head_dim": 16, "linear_value_head_dim": 32}
_YARN = {"rope_type": "yarn", "rope_theta": 600.0, "factor": 32.0, "original_max_position_embeddings": 8}
# Each family's architecture, and what keeps its tiny model to the settings that the converter writes down.
_FAMILIES = {
    "llama": ("llama", {}),
    "mistral": ("llama", {"sliding_window": None}),
    "ministral3": (
        "mistral3",
        {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.4}},
    ),
    "smollm3": ("smollm3", _NO_WINDOW),
    "qwen2": ("qwen2", _NO_WINDOW),
    "qwen3": ("qwen3", _NO_WINDOW),
    "qwen3_moe": ("qwen3moe", _NO_WINDOW | _EXPERTS | {"mlp_only_layers": [], "norm_topk_prob": True}),
    "qwen3_vl": ("qwen3vl", {"head_dim": 20, "num_attention_heads": 8}),
    "qwen3_5_text": ("qwen35", _DELTA),
    "qwen3_5_moe_text": ("qwen35moe", _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 64}),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 24, "rope_theta": 1e4}),
    "gemma3_text": (
        "gemma3",
        {
            "query_pre_attn_scalar": 24,
            "attn_logit_softcapping": None,
            "sliding_window_pattern": 6,
            "num_hidden_layers": 7,
        },
    ),
    "gemma4_text": ("gemma4", {"global_head_dim": 40, "hidden_size_per_layer_input": 32}),
    "gemma4_unified_text": ("gemma4", {"global_head_dim": 40}),
    "granite": ("granite", {"head_dim": 16}),
    "granitemoe": ("granitemoe", {"head_dim": 16}),
    "lfm2": ("lfm2", _LFM | {"block_multiple_of": 32}),
    "lfm2_moe": ("lfm2moe", _LFM | _EXPERTS | {"routed_scaling_factor": 1.0}),
    "lfm3": ("lfm3", _LFM),
    "olmo3": ("olmo2", {}),
    "phi3": ("phi3", {"head_dim": 16}),
}
GGUF_FAMILIES = tuple(_FAMILIES)

# The keys that are copies of a field, in whatever family has it.
_COPIED = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "norm_eps rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "leading_dense_block_count": "num_dense_layers",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_COPIED_ROPE = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
    "attention.temperature_scale": "llama_4_scaling_beta",
}
# What the package's name map lacks, by the part of a name after the layer's number.
_NAMES = {
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "post_operator_norm.weight": "post_attention_norm.weight",
    "post_ffn_norm.weight": "post_ffw_norm.weight",
    "self_attn.g_proj.weight": "attn_gate.weight",
}


def gguf_model(family="llama", *, wrapper=None, **overrides):
    """`tiny_model`, with only such sizes and settings as a GGUF file can hold, or that in a `wrapper`."""
    return tiny_model(wrapper or family, **_SIZES | _FAMILIES[family][1] | overrides)


def write_gguf(model, path, kind="F32", *, fields=None, tensors=None, **options):
    """Write a `gguf_model` with matrices of the type `kind`, and return `path`.

    `kind` may be a function of a tensor's name. `fields` and `tensors` add or replace entries by their
    full names, or remove them with None. `options` go to `GGUFWriter`, such as `split_max_tensors`.
    """
    fields, tensors = gguf_fields(model) | (fields or {}), gguf_tensors(model) | (tensors or {})
    with closing(gguf.GGUFWriter(path, fields.pop("general.architecture"), **options)) as writer:
        for key, value in fields.items():
            if value is not None:
                is_count = type(value) is int and value >= 0
                form = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(key, value, form)
        for name, tensor in tensors.items():
            if tensor is not None:
                own = kind(name) if callable(kind) else kind
                form = gguf.GGMLQuantizationType[own if is_matrix(name, tensor) else "F32"]
                writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(tensor), form), raw_dtype=form)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return path


def is_matrix(name, tensor):
    """Whether llama.cpp quantises it. Routers and convolutions stay in float32."""
    return tensor.ndim > 1 and "gate_inp" not in name and not name.endswith(("conv.weight", "conv1d.weight"))


def with_weights_of(path, model):
    """A copy of `model` with the matrices of its file at `path`, as the gguf package decodes them."""
    model = deepcopy(model)
    values = parameters_to_vector(model.parameters()).detach()
    # With each weight replaced by its own index, the converter's steps show where it goes.
    vector_to_parameters(torch.arange(len(values), dtype=torch.float32), model.parameters())
    indices = gguf_tensors(model)
    for tensor in gguf.GGUFReader(path).tensors:
        if tensor.tensor_type.name != "F32":
            decoded = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
            values[indices[tensor.name].long().flatten()] = decoded.flatten()
    vector_to_parameters(values, model.parameters())
    return model


def gguf_fields(model):
    """The metadata of `write_gguf`'s file."""
    name, config = _architecture(model), model.config.get_text_config().to_dict()
    keys = {
        key: next((config[field] for field in fields.split() if field in config), None)
        for key, fields in _COPIED.items()
    }
    types, layers = config.get("layer_types"), _layers(model)
    if name in ("gemma4", "lfm3", "olmo2"):
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in types]
    if name == "smollm3":
        keys["attention.rope_pattern"] = list(map(bool, config["no_rope_layers"]))
    if name.startswith("lfm"):
        keys["attention.head_count_kv"] = [config["num_key_value_heads"] * (kind != "conv") for kind in types]
        keys["feed_forward_length"] = layers[0].feed_forward.w1.out_features
        keys["expert_gating_func"] = 2 if name == "lfm2moe" else None
    if name.startswith("qwen35"):
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        keys["rope.dimension_sections"] = [11, 11, 10, 0]
        keys["full_attention_interval"] = types.index("full_attention") + 1
    if name == "gemma4":
        sizes = [layer.self_attn.head_dim for layer in layers]
        keys |= {f"attention.{part}_length": sizes[-1] for part in ("key", "value")}
        keys |= {f"attention.{part}_length_swa": sizes[0] for part in ("key", "value")}
        groups = [layer.self_attn.num_key_value_groups for layer in layers]
        keys["attention.head_count_kv"] = [config["num_attention_heads"] // group for group in groups]
        keys["feed_forward_length"] = [layer.mlp.up_proj.out_features for layer in layers]
    keys |= _rope_keys(config["rope_parameters"], keys["attention.key_length"])
    own = {f"{name}.{key}": value for key, value in keys.items()}
    return {"general.architecture": name, "general.type": "model", **own, **_vocabulary(config["vocab_size"])}


def gguf_tensors(model):
    """The float32 tensors of `write_gguf`'s file, by name."""
    name, config = _architecture(model), model.config.get_text_config()
    known = {text: member for member, text in gguf.MODEL_ARCH_NAMES.items()}
    name_map = gguf.get_tensor_name_map(known.get(name, gguf.MODEL_ARCH.LFM2), config.num_hidden_layers)
    tensors = _rope_tensors(model, name)
    for path, tensor in model.state_dict().items():
        if "visual." in path or (path == "lm_head.weight" and model.config.tie_word_embeddings):
            continue
        path = path.replace("language_model.", "")
        tensor = _converted(tensor, path, name, config)
        *start, inner = path.split(".", 3)
        block = f"blk.{start[-1]}."
        if inner.endswith("experts.gate_up_proj") and name != "gemma4":
            gate, up = tensor.chunk(2, dim=1)
            tensors |= {f"{block}ffn_gate_exps.weight": gate, f"{block}ffn_up_exps.weight": up}
        elif "experts." in inner:
            tensors[f"{block}ffn_{inner.rpartition('.')[2].removesuffix('_proj')}_exps.weight"] = tensor
        elif inner in _NAMES:
            tensors[block + _NAMES[inner]] = tensor
        elif name == "lfm3" and "embedding_norm" in path:
            tensors["output_norm.weight"] = tensor
        else:
            tensors[name_map.get_name(path, try_suffixes=(".weight", ".bias"))] = tensor
    return tensors


def _architecture(model):
    return _FAMILIES[model.config.model_type][0]


def _layers(model):
    return getattr(model.model, "language_model", model.model).layers


def _rope_keys(ropes, head_dim):
    rope = ropes.get("full_attention", ropes)
    kind = rope["rope_type"]
    keys = {key: rope.get(field) for key, field in _COPIED_ROPE.items()}
    keys["rope.freq_base_swa"] = ropes.get("sliding_attention", {}).get("rope_theta")
    turned = 1 if kind == "proportional" else rope.get("partial_rotary_factor", 1)
    keys["rope.dimension_count"] = int(head_dim * turned)
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
    if kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if kind == "longrope":
        keys["rope.scaling.attn_factor"] = keys.pop("rope.scaling.yarn_attn_factor")
    return keys


def _rope_tensors(model, name):
    """Scaling that has no keys is stored as a divisor for each frequency."""
    ropes = model.config.get_text_config().rope_parameters
    rope = ropes.get("full_attention", ropes)
    if rope["rope_type"] == "longrope":
        return {f"rope_factors_{n}.weight": torch.tensor(rope[f"{n}_factor"]) for n in ("long", "short")}
    if rope["rope_type"] not in ("llama3", "proportional"):
        return {}
    scaled = getattr(model.model.rotary_emb, "inv_freq" if rope is ropes else "full_attention_inv_freq")
    plain = 1 / rope["rope_theta"] ** (torch.arange(len(scaled)) / len(scaled))
    return {"rope_freqs.weight": torch.where(scaled > 0, plain / scaled, 1e30)}


def _converted(tensor, path, name, config):
    """A tensor's values in llama.cpp's order and form."""
    module = path.split(".")[-2]
    if name in ("llama", "mistral3", "smollm3", "granite", "granitemoe") and module in ("q_proj", "k_proj"):
        return tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).reshape(tensor.shape)
    if "linear_attn" in path and module != "norm":
        rows = tensor.T if module == "out_proj" else -tensor.exp() if "A_log" in path else tensor.squeeze()
        keys, values = config.linear_num_key_heads, config.linear_num_value_heads
        start = 2 * keys * config.linear_key_head_dim if module in ("in_proj_qkv", "conv1d") else 0
        tiled = rows[start:].unflatten(0, (keys, values // keys, -1)).transpose(0, 1).flatten(0, 2)
        return tiled.T if module == "out_proj" else torch.cat([rows[:start], tiled])
    if name in ("gemma2", "gemma3", "qwen35", "qwen35moe") and "norm" in module and "linear" not in path:
        return tensor + 1
    return tensor.squeeze(1) if path.endswith("conv.weight") else tensor


@cache
def _vocabulary(size):
    with TemporaryDirectory() as folder:
        bpe = json.loads((add_tokenizer(folder) / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    tokens = sorted(bpe["vocab"], key=bpe["vocab"].get)
    types = [3 if token in SPECIAL_TOKENS else 1 for token in tokens]
    keys = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": tokens + [f"[PAD{index}]" for index in range(len(tokens), size)],
        "token_type": types + [5] * (size - len(tokens)),
        "merges": [" ".join(pair) for pair in bpe["merges"]],
        "bos_token_id": 1,
        "eos_token_id": 2,
        "add_bos_token": True,
    }
    own = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return own | {"tokenizer.chat_template": CHATML}
