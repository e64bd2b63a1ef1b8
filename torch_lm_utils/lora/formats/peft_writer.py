"""Writing a folder that PEFT's and transformers' `from_pretrained` load."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from statistics import mode
from typing import Any

import torch
from torch import Tensor

from torch_lm_utils.display import listing
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.base_facts import BaseFacts
from torch_lm_utils.lora.formats import peft_experts
from torch_lm_utils.lora.formats.conversions import with_one_alpha
from torch_lm_utils.lora.formats.peft_config import CONFIG_FILE
from torch_lm_utils.lora.module_paths import bare, current_name, is_router, parents
from torch_lm_utils.lora.saving import PEFT_FOLDER, PEFT_WEIGHTS, check_peft_folder
from torch_lm_utils.lora.update import Update, add_update, refuse_parts
from torch_lm_utils.storage.formats.safetensors_file import folder_metadata, write_safetensors
from torch_lm_utils.storage.overwriting import Target
from torch_lm_utils.storage.sources.tokenizer_files import write_files

# For these, PEFT insists on finding the task's head in the file.
_TASKS_WITH_HEADS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")


def write(
    updates: Mapping[str, Update],
    target: Target,
    base: BaseFacts,
    carried: Mapping[str, Any],
    tokenizer_files: Mapping[str, bytes],
) -> None:
    """`carried` are the fields of the adapter's original config that say what it is for."""
    updates = {current_name(path) if is_router(path) else path: update for path, update in updates.items()}
    prefixes = {parents(path) for path in updates if bare(path).startswith(("embed_tokens", "layers."))}
    # An adapter that names its own task may be for another class than the base model's config does.
    if base.decoder_path and (len(prefixes) > 1 or not _names_its_task(carried)):
        updates = _under(base.decoder_path, updates)
    elif len(prefixes) > 1:
        raise AdapterError(
            f"The adapter's modules lie under {listing(sorted(map(repr, prefixes)))}, and PEFT would skip "
            "those that are not its model's. To rename them, pass the base model's folder or id as config=."
        )
    alpha, updates = with_one_alpha({path: _wrapped(update) for path, update in updates.items()})
    fields = _lora_fields(updates, alpha) | _base_fields(updates, base, carried)
    tensors = {}
    for path, update in updates.items():
        module, flat = peft_experts.flatten(path, update, updates) if update.experts else (path, update)
        for ending, tensor in _named_tensors(flat, lora_bias=fields["lora_bias"]):
            tensors[f"base_model.model.{module}.{ending}"] = tensor
    check_peft_folder(target)
    with target.folder(PEFT_FOLDER) as staged:
        (staged / CONFIG_FILE).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
        write_files(tokenizer_files, staged)
        write_safetensors(tensors, staged / PEFT_WEIGHTS, folder_metadata(staged / PEFT_WEIGHTS))


def _wrapped(update: Update) -> Update:
    """PEFT loads a base weight only into a module that it wraps, so a whole embedding gets a zero LoRA."""
    if not update.embedding or update.base_weight is None or update.rank or update.token_ids:
        return update
    tokens, width = update.base_weight.shape
    return replace(update, a=torch.ones(1, tokens), b=torch.zeros(width, 1))


def _names_its_task(carried: Mapping[str, Any]) -> bool:
    return "task_type" in carried or "auto_mapping" in carried


def _under(decoder_path: str, updates: Mapping[str, Update]) -> dict[str, Update]:
    """The updates by the base model's own paths. PEFT skips a tensor with another prefix."""
    renamed: dict[str, Update] = {}
    for path, update in updates.items():
        name = bare(path)
        if name == "lm_head":
            path = name
        elif name.partition(".")[0] in ("embed_tokens", "layers", "norm"):
            path = f"{decoder_path}.{name}"
        add_update(renamed, path, update)
    return renamed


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


def _base_fields(
    updates: Mapping[str, Update], base: BaseFacts, carried: Mapping[str, Any]
) -> dict[str, Any]:
    """What lets `AutoPeftModel` and transformers find the base model, and choose its class."""
    fields = {"base_model_name_or_path": base.name, **carried}
    if fields.get("task_type") in _TASKS_WITH_HEADS and all(u.weight is None for u in updates.values()):
        del fields["task_type"]
    elif (base.given or fields["base_model_name_or_path"]) and not _names_its_task(carried):
        if base.architecture is None or base.architecture.endswith(("ForCausalLM", "LMHeadModel")):
            fields["task_type"] = "CAUSAL_LM"
        else:
            fields["auto_mapping"] = {"base_model_class": base.architecture, "parent_library": "transformers"}
    return fields


def _lora_fields(updates: Mapping[str, Update], alpha: float) -> dict[str, Any]:
    """What makes PEFT build modules that take exactly these updates."""
    low_rank = {path: update for path, update in updates.items() if update.rank}
    dora = any(update.magnitude is not None for update in low_rank.values())
    lora_bias = any(update.b_bias is not None for update in low_rank.values())
    # transformers' routers are not Linear modules, so PEFT reaches them, like experts, by their weight.
    targets = {f"{path}.weight" if is_router(path) else path: update for path, update in low_rank.items()}
    modules = [path for path, update in low_rank.items() if not is_router(path) and not update.experts]
    parameters = sorted(targets.keys() - modules)
    if not low_rank:
        raise AdapterError("PEFT cannot express an adapter that has no LoRA module.")
    if any(update.magnitude is None or update.magnitude.isnan().any() for update in low_rank.values()):
        refuse_parts(updates, "be written for PEFT, where all projections have DoRA or none", "magnitude")
    if any(update.embedding for update in low_rank.values()):
        refuse_parts(updates, "be written for PEFT along with LoRA on an embedding", "b_bias")
    if parameters:
        refuse_parts(
            updates, "be written for PEFT along with LoRA on experts or routers", "magnitude", "b_bias"
        )

    ranks = {name: update.rank for name, update in targets.items()}
    usual_rank = mode(ranks.values())
    fields = {
        "peft_type": "LORA",
        "inference_mode": True,
        "target_modules": modules,
        "r": usual_rank,
        "lora_alpha": alpha,
        "rank_pattern": {f"^{re.escape(name)}": rank for name, rank in ranks.items() if rank != usual_rank},
        "use_dora": dora,
        "lora_bias": lora_bias,
        "bias": "all" if any(u.bias is not None and u.weight is None for u in updates.values()) else "none",
        "modules_to_save": [path for path, u in updates.items() if u.weight is not None] or None,
        "trainable_token_indices": {path: u.token_ids for path, u in updates.items() if u.token_ids} or None,
    }
    if parameters:
        fields["target_parameters"] = parameters
        fields["peft_version"] = ".".join(map(str, peft_experts.LAYOUT_VERSION))
    return fields
