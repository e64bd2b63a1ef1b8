"""llama.cpp's adapters: a GGUF file with one alpha, and rows in the order of llama.cpp's models."""

import re
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError, UnsupportedError
from torch_lm_utils.extras import import_extra
from torch_lm_utils.lora.base_facts import BaseFacts
from torch_lm_utils.lora.formats import gguf_fusion
from torch_lm_utils.lora.formats.conversions import HEAD_COUNTS, rotary_rows, with_one_alpha, with_rows
from torch_lm_utils.lora.formats.peft_config import is_number
from torch_lm_utils.lora.fusion import member_paths
from torch_lm_utils.lora.module_paths import bare
from torch_lm_utils.lora.raw_adapter import RawAdapter
from torch_lm_utils.lora.saving import MARK, has_mark
from torch_lm_utils.lora.update import PART_NAMES, Update, refuse_parts
from torch_lm_utils.models.config.fields import MAX_EXPERTS, Fields
from torch_lm_utils.models.families.family import FULL
from torch_lm_utils.models.readers.gguf.architectures import ARCHITECTURES, Architecture
from torch_lm_utils.models.readers.gguf.conversions import value_head_order
from torch_lm_utils.models.readers.gguf.names import FUSIONS, OUTER_NAMES, PROJECTION_NAMES
from torch_lm_utils.storage.formats.gguf_file import open_gguf
from torch_lm_utils.storage.overwriting import Target

# The first Gemma's adapters can be converted, although its models are not run.
_ARCHITECTURES = {**ARCHITECTURES, "gemma": Architecture("gemma")}
_BY_MODEL_TYPE = {
    model_type: name
    for name, architecture in _ARCHITECTURES.items()
    for model_type in (architecture.model_type, *architecture.other_types)
}
_NAME = re.compile(r"(?:blk\.([0-9]+)\.)?([\w.]+)\.weight\.lora_([ab])")
_OUTER = {name: module for module, name in OUTER_NAMES.items()}
# llama.cpp's converter omits these.
_HEADER_KEYS = {
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
}
_DELTA_RULE_SIZES = ("linear_num_key_heads", "linear_num_value_heads", "linear_value_head_dim")


def read(path: Path, base: BaseFacts) -> RawAdapter:
    file = open_gguf(path)
    fields, header = file.fields, Fields(file.fields, str(path))
    kind = fields.get("general.type")
    if kind != "adapter":
        raise AdapterError(f"{path} is a model, not an adapter: its general.type is {kind!r}.")
    if fields.get("adapter.type") != "lora":
        raise header.unsupported("adapter.type", "Only lora is.")
    if fields.get("adapter.alora.invocation_tokens"):
        raise header.unsupported("adapter.alora.invocation_tokens", "It acts only after certain tokens.")
    architecture = header.choice("general.architecture", _ARCHITECTURES)
    alpha = fields.get("adapter.lora.alpha", 0.0)
    if not is_number(alpha):
        raise header.invalid("adapter.lora.alpha", "a number")

    def size(field: str) -> int:
        stored = fields.get(f"{architecture}.{_HEADER_KEYS.get(field)}")
        if type(stored) is int and stored > 0:
            return stored
        return base.size(field, f"Ordering the rows of {path}")

    # llama.cpp takes an alpha of 0 for an absent one.
    raw = RawAdapter("gguf", str(path), scale_is_default=not alpha)
    raw.reordered = lambda module, update: _reordered(module, update, architecture, size, to_file=False)
    raw.scale = lambda _, rank: alpha / rank if alpha else 1.0
    inner = _layer_modules(architecture)
    heights = cache(partial(gguf_fusion.projection_heights, _ARCHITECTURES[architecture], base))
    # Qwen3.5 has one name for a delta rule's projection and for an attention layer's fused ones.
    layer_types = enumerate(base.get("layer_types") or ())
    is_ambiguous = "linear_attn" in inner.get("attn_qkv", "")
    fusions = {f"blk.{index}.attn_qkv" for index, kind in layer_types if is_ambiguous and kind == FULL}
    for name, stored in file.tensors.items():
        match = _NAME.fullmatch(name)
        if not match or len(stored.shape) != (3 if "_exps." in name else 2):
            raw.stray(name)
            continue
        layer, kind, side = match.groups()
        if len(stored.shape) == 3 and stored.shape[0] > MAX_EXPERTS:
            raw.stray(name, f"it has more than {MAX_EXPERTS:,} experts")
        elif layer is None and kind in _OUTER:
            _put(raw, _OUTER[kind], side, stored.floats())
        elif layer is None or kind not in {*inner, *FUSIONS}:
            raw.stray(name)
        elif kind in inner and f"blk.{layer}.{kind}" not in fusions:
            _put(raw, f"model.layers.{layer}.{inner[kind]}", side, stored.floats())
        elif not base.given:
            raw.stray(name, "it is fused, so cutting it needs the base model as config=")
        else:
            factors = gguf_fusion.cut(f"blk.{layer}.{kind}", side, stored.floats(), heights())
            for part, factor in factors.items():
                _put(raw, f"model.layers.{layer}.{inner[part.rpartition('.')[2]]}", side, factor)
    return raw


def _put(raw: RawAdapter, module: str, side: str, factor: Tensor) -> None:
    """A `*` in `module` stands for each of the experts that `factor` stacks."""
    factor = factor.to(torch.float32, copy=True)
    if module == _OUTER["token_embd"]:
        raw.embeddings.add(module)
        factor = factor.T if side == "a" else factor
    for expert, matrix in enumerate(factor if "*" in module else [factor]):
        raw.put(module.replace("*", str(expert)), side, matrix)


def write(updates: Mapping[str, Update], target: Target, base: BaseFacts) -> None:
    refuse_parts(updates, "be written as GGUF", *PART_NAMES)
    model_type = str(base.need("model_type", "Writing GGUF"))
    if model_type not in _BY_MODEL_TYPE:
        raise UnsupportedError(f"GGUF's layout is not known for model_type {model_type!r}.")
    architecture, size = _BY_MODEL_TYPE[model_type], partial(base.size, purpose="Writing GGUF")
    _refuse_misapplied(updates, architecture)
    updates = {path: _reordered(path, u, architecture, size, to_file=True) for path, u in updates.items()}
    updates = _by_stored_name(updates, architecture, base)
    alpha, updates = with_one_alpha(gguf_fusion.fused(updates, _ARCHITECTURES[architecture], base))

    arrays = {}
    for name, update in updates.items():
        a, b = update.factors
        arrays[f"{name}.weight.lora_a"] = (a.T if update.embedding else a).numpy(force=True)
        arrays[f"{name}.weight.lora_b"] = b.numpy(force=True)

    with target.file(has_mark) as staged:
        with closing(import_extra("gguf").GGUFWriter(staged, architecture)) as writer:
            writer.add_type("adapter")
            writer.add_bool(MARK, True)
            writer.add_string("adapter.type", "lora")
            writer.add_float32("adapter.lora.alpha", alpha)
            for field, key in _HEADER_KEYS.items():
                writer.add_uint32(f"{architecture}.{key}", size(field))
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


def _layer_modules(architecture: str) -> dict[str, str]:
    """transformers' modules in a layer, by llama.cpp's names."""
    names = {**PROJECTION_NAMES, **_ARCHITECTURES[architecture].names}
    return {name: module for module, name in names.items()}


def _reordered(
    module: str, update: Update, architecture: str, size: Callable[[str], int], *, to_file: bool
) -> Update:
    """`update` from the file's order of rows and columns to transformers', or the reverse."""
    name, (rows, columns) = module.rpartition(".")[2], update.shape[-2:]
    by_columns = name == "out_proj"
    if name in HEAD_COUNTS and _ARCHITECTURES[architecture].interleaved:
        order = rotary_rows(module, update, size(HEAD_COUNTS[name]))
    elif ".linear_attn." in module:
        try:
            order = value_head_order(columns if by_columns else rows, *map(size, _DELTA_RULE_SIZES))
        except RuntimeError:
            raise AdapterError(f"{module} does not have the heads that config= gives it.") from None
    else:
        return update
    order = order.argsort() if to_file else order
    return replace(update, a=update.factors[0][:, order]) if by_columns else with_rows(update, order)


def _by_stored_name(updates: Mapping[str, Update], architecture: str, base: BaseFacts) -> dict[str, Update]:
    """Each update under the name of its tensor in the base model's file."""
    layers = range(base.size("num_hidden_layers", "Writing GGUF"))
    inner = _layer_modules(architecture).items()
    known = {f"layers.{index}.{module}": f"blk.{index}.{name}" for index in layers for name, module in inner}
    # llama.cpp keeps a tied pair under one name, so it cannot give each its own update.
    if base.get("tie_word_embeddings") is False:
        known |= {bare(module): name for name, module in _OUTER.items()}
    stored: dict[str, Update] = {}
    unknown = []
    for module, update in updates.items():
        parts = {bare(module): update}
        if update.experts and bare(module) not in known:
            parts = _unfused(bare(module), update)
        if parts.keys() <= known.keys():
            stored |= {known[name]: part for name, part in parts.items()}
        else:
            unknown.append(module)
    if unknown:
        raise AdapterError(
            f"GGUF cannot express {listing(unknown)}: it takes the layers' projections, and the embedding "
            "and head if tie_word_embeddings is false. Leave the rest out with exclude=."
        )
    return stored


def _unfused(module: str, update: Update) -> dict[str, Update]:
    """Stacked experts, with the gate and up projections as a stack each."""
    (paths,) = member_paths(module.replace(".experts.", ".experts.*."), None)
    rows = update.factors[1].chunk(len(paths), dim=1)
    return {path: replace(update, b=b) for path, b in zip(paths, rows, strict=True)}


def _refuse_misapplied(updates: Mapping[str, Update], architecture: str) -> None:
    endings = _ARCHITECTURES[architecture].without_lora
    if modules := [module for module in updates if module.endswith(endings)]:
        pattern = "|".join(ending for ending in endings if any(name.endswith(ending) for name in modules))
        raise AdapterError(
            f"llama.cpp does not apply LoRA to {listing(modules)} as it was trained. Train without them, "
            f"merge the adapter into the model, or do without their part with exclude={pattern!r}."
        )
