"""PEFT's layout, as `save_pretrained`, `get_peft_model_state_dict` and a plain `state_dict` give it."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.adapter import Adapter
from torch_lm_utils.lora.base_config import BaseConfig
from torch_lm_utils.lora.draft import Draft
from torch_lm_utils.lora.formats.peft_config import CONFIG_FILE, PeftConfig
from torch_lm_utils.lora.update import Update, refuse_parts
from torch_lm_utils.models.names import strip_wrappers
from torch_lm_utils.storage.atomic import atomic_folder
from torch_lm_utils.storage.safetensors_file import write_safetensors
from torch_lm_utils.storage.source import StrPath, local_path
from torch_lm_utils.storage.tokenizer_files import write_files

_PREFIX = "base_model.model."
_FILE_SUFFIXES = (".gguf", ".safetensors", ".tflite")
# A raw state dict has the adapter's name after each of these.
_NAMED = re.compile(
    r"\.(lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|trainable_tokens_delta|modules_to_save)"
    r"\.(?!(?:weight|bias)$)([^.]+)"
)
# Longer endings first.
_PARTS = {
    ".lora_A.weight": "a",
    ".lora_B.weight": "b",
    ".lora_B.bias": "b_bias",
    ".lora_embedding_A": "a",
    ".lora_embedding_B": "b",
    ".lora_magnitude_vector.weight": "magnitude",
    ".lora_magnitude_vector": "magnitude",
    ".trainable_tokens_delta": "token_rows",
    ".base_layer.weight": "base_weight",
    ".base_layer.bias": "bias",
    ".weight": "weight",
    ".bias": "bias",
}


def read(tensors: Mapping[str, Tensor], origin: str, fields: Mapping[str, Any] | None, where: str) -> Draft:
    """`fields` are those of the config file `where`, if there is one."""
    config = PeftConfig(fields or {}, where)
    draft = Draft("peft", origin, config.scale if config.has_scale else None)
    names = {found[2] for key in tensors if (found := _NAMED.search(key))}
    if len(names) > 1:
        raise AdapterError(f"{origin} holds several adapters, {listing(sorted(names))}; keep one's tensors.")

    for key, tensor in tensors.items():
        if ".original_module." in key:
            continue  # The frozen twin of a module in modules_to_save: PEFT does not use it either.
        name = _NAMED.sub(r".\1", strip_wrappers(key))
        name = name.replace(".modules_to_save.", ".").replace(".token_adapter.", ".")
        ending = next((ending for ending in _PARTS if name.endswith(ending)), "")
        path = name.removesuffix(ending)
        if not ending or not path or ".lora_" in path:
            draft.stray(name)
        elif _PARTS[ending] == "token_rows":
            _put_token_rows(draft, path, tensor, config.token_ids(path))
        else:
            draft.put(path, _PARTS[ending], tensor)
            if "embedding" in ending:
                draft.embeddings.add(path)

    for flag, part in (("use_dora", "magnitude"), ("lora_bias", "b_bias")):
        odd = [
            p for p, parts in draft.modules.items() if "a" in parts and (part in parts) != config.flag(flag)
        ]
        if fields and odd:
            state = "lacks" if config.flag(flag) else "has"
            raise AdapterError(
                f"{where} has {flag}={config.flag(flag)}, but {origin} {state} it in {listing(odd)}."
            )
    return draft


def write(adapter: Adapter, folder: StrPath, base: BaseConfig) -> None:
    if (target := local_path(folder)).suffix.lower() in _FILE_SUFFIXES and not target.is_dir():
        raise ValueError(
            f"{target} is named like a file, but a PEFT adapter is a folder. "
            "Name a folder, or pass format='gguf' or format='litert'."
        )
    fields = _config(adapter)
    tensors = {
        f"{_PREFIX}{path}.{ending}": tensor
        for path, update in adapter.items()
        for ending, tensor in _named_tensors(update, lora_bias=fields["lora_bias"])
    }
    with atomic_folder(folder) as staged:
        write_safetensors(tensors, staged / "adapter_model.safetensors", {"format": "pt"})
        (staged / CONFIG_FILE).write_text(json.dumps(fields, indent=2) + "\n")
        write_files(adapter.tokenizer_files, staged)


def _put_token_rows(draft: Draft, path: str, rows: Tensor, ids: tuple[int, ...] | None) -> None:
    name = f"{path}.trainable_tokens_delta"
    if ids is None:
        draft.stray(name, f"its token ids belong in trainable_token_indices of {CONFIG_FILE}")
    elif rows.ndim != 2 or len(rows) != len(ids):
        draft.stray(name, f"it is {list(rows.shape)}, and trainable_token_indices has {len(ids)} ids")
    else:
        draft.put(path, "token_rows", rows)
        draft.token_ids[path] = ids


def _named_tensors(update: Update, *, lora_bias: bool) -> Iterator[tuple[str, Tensor]]:
    inner = "base_layer" if update.rank else "token_adapter.base_layer"
    endings = {
        "a": "lora_embedding_A" if update.embedding else "lora_A.weight",
        "b": "lora_embedding_B" if update.embedding else "lora_B.weight",
        "b_bias": "lora_B.bias",
        "magnitude": "lora_magnitude_vector",
        "weight": "weight",
        "base_weight": f"{inner}.weight",
        "bias": f"{inner}.bias" if update.rank or update.token_ids else "bias",
        "token_rows": "token_adapter.trainable_tokens_delta",
    }
    yield from ((endings[part], tensor) for part, tensor in update.tensors().items())
    if lora_bias and update.b is not None and update.b_bias is None:
        yield endings["b_bias"], torch.zeros(len(update.b))


def _config(adapter: Adapter) -> dict[str, Any]:
    low_rank = {path: update for path, update in adapter.items() if update.rank}
    dora = {update.magnitude is not None for update in low_rank.values()}
    lora_bias = any(update.b_bias is not None for update in low_rank.values())
    if not low_rank:
        raise AdapterError("PEFT cannot express an adapter that has no LoRA module.")
    if len(dora) > 1:
        refuse_parts(adapter, "be written for PEFT, where all modules have DoRA or none", "magnitude")
    if any(update.embedding for update in low_rank.values()):
        refuse_parts(adapter, "be written for PEFT along with LoRA on an embedding", "b_bias")
    ranks = {path: update.rank for path, update in low_rank.items()}
    alphas = {path: update.scale * update.rank for path, update in low_rank.items()}
    rank, alpha = (Counter(values.values()).most_common(1)[0][0] for values in (ranks, alphas))
    return {
        "peft_type": "LORA",
        "target_modules": list(low_rank),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {f"^{re.escape(path)}": own for path, own in ranks.items() if own != rank},
        "alpha_pattern": {f"^{re.escape(path)}": own for path, own in alphas.items() if own != alpha},
        "use_dora": True in dora,
        "lora_bias": lora_bias,
        "bias": "all" if any(u.bias is not None and u.weight is None for u in adapter.values()) else "none",
        "modules_to_save": [path for path, u in adapter.items() if u.weight is not None] or None,
        "trainable_token_indices": {path: u.token_ids for path, u in adapter.items() if u.token_ids} or None,
    }
