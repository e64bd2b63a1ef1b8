"""llama.cpp's adapters: a GGUF file with one alpha, and q and k rows in interleaved order for Llama."""

import re
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import torch

from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError, FormatError, UnsupportedError
from torch_lm_utils.extras import import_extra
from torch_lm_utils.lora.base_facts import BaseFacts
from torch_lm_utils.lora.formats.conversions import with_one_alpha
from torch_lm_utils.lora.formats.peft_config import is_number
from torch_lm_utils.lora.module_paths import bare
from torch_lm_utils.lora.raw_adapter import RawAdapter, interleave_rows
from torch_lm_utils.lora.saving import MARK, adapter_file
from torch_lm_utils.lora.update import Update, refuse_parts
from torch_lm_utils.models.gguf.architectures import ARCHITECTURES
from torch_lm_utils.models.gguf.names import OUTER_NAMES, PROJECTION_NAMES
from torch_lm_utils.storage.gguf_file import open_gguf
from torch_lm_utils.storage.overwriting import Target

# Those whose adapters can be read and written, by transformers' model_type.
_ARCHITECTURES = {
    **{name: name for name in ("llama", "smollm3", "qwen2", "qwen3", "gemma", "gemma2", "phi3")},
    **{name: name for name in ("granite", "granitemoe", "olmo2")},
    "mistral": "llama",
    "ministral": "llama",
    "ministral3": "mistral3",
    "gemma3_text": "gemma3",
    "olmo3": "olmo2",
    "qwen3_moe": "qwen3moe",
}
_INTERLEAVED = [name for name, architecture in ARCHITECTURES.items() if architecture.interleaved]
_NAME = re.compile(r"(?:blk\.([0-9]+)\.)?(\w+)\.weight\.lora_([ab])")
_OUTER = {name: module for module, name in OUTER_NAMES.items()}
_INNER = {name: module for module, name in PROJECTION_NAMES.items()} | {"attn_qkv": "self_attn.qkv_proj"}
# By projection: the head count's name in a config, and in a GGUF header. llama.cpp's converter omits it.
_HEADS = {
    "q_proj": ("num_attention_heads", "attention.head_count"),
    "k_proj": ("num_key_value_heads", "attention.head_count_kv"),
}


def read(path: Path, base: BaseFacts) -> RawAdapter:
    file = open_gguf(path)
    fields = file.fields
    if (kind := fields.get("general.type")) != "adapter":
        raise AdapterError(f"{path} is a model, not an adapter: its general.type is {kind!r}.")
    architecture, alpha = fields.get("general.architecture"), fields.get("adapter.lora.alpha", 0.0)
    if fields.get("adapter.type") != "lora":
        raise UnsupportedError(f"{path} has adapter.type={fields.get('adapter.type')!r}; expected lora.")
    if fields.get("adapter.alora.invocation_tokens"):
        raise UnsupportedError(f"{path} has adapter.alora.invocation_tokens, which is not supported.")
    if architecture not in _ARCHITECTURES.values():
        raise UnsupportedError(
            f"{path} has general.architecture={architecture!r}, whose layout is not known."
        )
    if not is_number(alpha):
        raise FormatError(f"{path} has adapter.lora.alpha={alpha!r}; expected a number.")

    def interleaved_heads(module: str) -> int | None:
        names = _HEADS.get(module.rpartition(".")[2])
        if names is None or architecture not in _INTERLEAVED:
            return None
        stored = fields.get(f"{architecture}.{names[1]}")
        if type(stored) is int and stored > 0:
            return stored
        return base.size(names[0], f"Ordering the q and k rows of {path}")

    raw = RawAdapter("gguf", str(path), interleaved_heads=interleaved_heads)
    # llama.cpp takes an alpha of 0 for an absent one.
    raw.scale, raw.scale_is_default = lambda _, rank: alpha / rank if alpha else 1.0, not alpha
    inner = _inner_names(str(architecture))
    for name, stored in file.tensors.items():
        found = _NAME.fullmatch(name)
        if not found or found[2] not in (inner if found[1] else _OUTER) or len(stored.shape) != 2:
            raw.stray(name)
            continue
        module = f"model.layers.{found[1]}.{inner[found[2]]}" if found[1] else _OUTER[found[2]]
        if found[2] == "token_embd":
            raw.embeddings.add(module)
        tensor = stored.floats().to(torch.float32, copy=True)
        raw.put(module, found[3], tensor.T if module in raw.embeddings and found[3] == "a" else tensor)
    return raw


def write(updates: Mapping[str, Update], target: Target, base: BaseFacts) -> None:
    refuse_parts(
        updates, "be written as GGUF", "magnitude", "b_bias", "weight", "base_weight", "bias", "token_rows"
    )
    model_type = base.need("model_type", "Writing GGUF")
    if model_type not in list(_ARCHITECTURES):
        raise UnsupportedError(f"GGUF's layout is not known for model_type {model_type!r}.")
    architecture = _ARCHITECTURES[model_type]
    names = _gguf_names(updates, architecture, base)
    heads = {name: base.size(field, "Writing GGUF") for name, (field, _) in _HEADS.items()}
    alpha, updates = with_one_alpha(updates)

    arrays = {}
    for module, update in updates.items():
        a, b = update.factors
        if architecture in _INTERLEAVED and (count := heads.get(module.rpartition(".")[2])):
            b = interleave_rows(b, count, module)
        arrays[f"{names[module]}.weight.lora_a"] = (a.T if update.embedding else a).numpy()
        arrays[f"{names[module]}.weight.lora_b"] = b.numpy()

    with adapter_file(target) as staged:
        with closing(import_extra("gguf").GGUFWriter(staged, architecture)) as writer:
            writer.add_type("adapter")
            writer.add_bool(MARK, True)
            writer.add_string("adapter.type", "lora")
            writer.add_float32("adapter.lora.alpha", alpha)
            for projection, (_, key) in _HEADS.items():
                writer.add_uint32(f"{architecture}.{key}", heads[projection])
            for name, array in arrays.items():
                writer.add_tensor_info(name, array.shape, array.dtype, array.nbytes)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        # The library would write the data with numpy's `tofile`, which can miss that the disk is full.
        with staged.open("ab") as file:
            writer.write_padding(file, file.tell())
            for array in arrays.values():
                file.write(array.tobytes())
                writer.write_padding(file, file.tell())


def _inner_names(architecture: str) -> dict[str, str]:
    return _INNER | {"ffn_up": "mlp.gate_up_proj"} if architecture == "phi3" else _INNER


def _gguf_names(updates: Mapping[str, Update], architecture: str, base: BaseFacts) -> dict[str, str]:
    layers = range(base.size("num_hidden_layers", "Writing GGUF"))
    inner = _inner_names(architecture).items()
    known = {f"layers.{index}.{module}": f"blk.{index}.{name}" for index in layers for name, module in inner}
    # llama.cpp keeps a tied pair under one name, so it cannot give each its own update.
    if base.get("tie_word_embeddings") is False:
        known |= {bare(module): name for name, module in _OUTER.items()}
    if unknown := [module for module in updates if bare(module) not in known]:
        raise AdapterError(
            f"GGUF cannot express {listing(unknown)}: it takes the attention and dense MLP projections, "
            "and the embedding and head if tie_word_embeddings is false. Filter the rest out."
        )
    return {module: known[bare(module)] for module in updates}
