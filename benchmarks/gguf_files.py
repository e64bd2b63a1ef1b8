"""GGUF files for llama.cpp, written from the same Hugging Face llama checkpoint that we load."""

import ctypes
import hashlib
import json
import os
from pathlib import Path

import gguf
import llama_cpp
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from benchmarks import llama_cpp_peer  # noqa: F401  (importing it quietens llama.cpp's log)
from benchmarks.checkpoints import CACHE


def gguf_file(folder: Path, kind: str = "F16") -> Path:
    """The checkpoint as a cached GGUF file. `kind` is "F16", "Q8_0" or "Q4_0"."""
    stamps = [(str(path.resolve()), path.stat().st_mtime_ns) for path in sorted(folder.glob("*.safetensors"))]
    path = CACHE / f"{hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]}-{kind}.gguf"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        if kind == "F16":
            write_gguf(folder, partial)
        else:
            _quantize(gguf_file(folder), partial, kind)
        partial.replace(path)
    return path


def write_gguf(folder: Path, path: Path) -> None:
    """Write the llama checkpoint in `folder` with float16 matrices and float32 vectors."""
    config = LlamaConfig.from_pretrained(folder)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_rope(writer, config)
    _add_vocabulary(writer, folder, config)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for shard in sorted(folder.glob("*.safetensors")):
        for name, tensor in load_file(shard).items():
            if ".q_proj." in name or ".k_proj." in name:
                # llama.cpp rotates neighbouring rows of a head; transformers pairs its two halves.
                halves = tensor.unflatten(0, (-1, 2, config.head_dim // 2))
                tensor = halves.transpose(1, 2).reshape(tensor.shape)
            stored = tensor.to(torch.float16 if tensor.ndim == 2 else torch.float32)
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_rope(writer: gguf.GGUFWriter, config: LlamaConfig) -> None:
    kind, base = config.rope_parameters["rope_type"], config.rope_parameters["rope_theta"]
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(base)
    if kind in ("linear", "llama3"):
        # llama.cpp divides each plain frequency by a stored factor.
        plain = base ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        scaled, _ = ROPE_INIT_FUNCTIONS[kind](config)
        writer.add_tensor("rope_freqs.weight", (plain / scaled).numpy())
    elif kind != "default":
        raise ValueError(f"cannot write rope_type {kind!r} to GGUF")


def _add_vocabulary(writer: gguf.GGUFWriter, folder: Path, config: LlamaConfig) -> None:
    """A byte-level vocabulary is stored, since it is part of llama.cpp's load time and file size."""
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_bytes()) if path.exists() else {}
    if (tokenizer.get("decoder") or {}).get("type") != "ByteLevel":
        writer.add_tokenizer_model("none")
        return
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    texts = {i: text for text, i in tokenizer["model"]["vocab"].items()} | added
    ids = range(config.vocab_size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([texts.get(i, f"[PAD{i}]") for i in ids])
    writer.add_token_types([gguf.TokenType.CONTROL if i in added else gguf.TokenType.NORMAL for i in ids])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])


def _quantize(source: Path, target: Path, kind: str) -> None:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantise {source} to {kind}")
