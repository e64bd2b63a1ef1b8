"""`load_adapter`: each tensor in the file is applied, filtered out on request, or named in an error."""

import math
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike

from torch import Tensor

from torch_lm_utils.display import Summary, listing
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.adapter import Adapter
from torch_lm_utils.lora.base_config import BaseConfig
from torch_lm_utils.lora.draft import Draft
from torch_lm_utils.lora.files import read_source, read_tensors, read_tokenizer
from torch_lm_utils.lora.formats.tflite import NoWeightsError
from torch_lm_utils.lora.names import Layers, select
from torch_lm_utils.storage.patterns import Patterns
from torch_lm_utils.storage.source import Source, StrPath


def load_adapter(
    source: StrPath | Mapping[str, Tensor],
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    layers: Layers = None,
    lora_scaling: float | None = None,
    config: object = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Adapter:
    """Read a PEFT, mlx-lm, torchtune, GGUF or LiteRT adapter from a folder, file, hub id or state dict.

    `include`, `exclude` and `layers` are as in `Adapter.filter`. `lora_scaling` (alpha / rank) and `config`
    (the base model's, as a mapping, path, hub id or object) are for formats that lack what they tell.
    """
    if isinstance(source, Adapter) or not isinstance(source, str | PathLike | Mapping):
        raise TypeError(
            f"source must be a path, a hub id or a state dict, not {type(source).__name__}. "
            "For a PEFT model, pass the folder that its save_pretrained wrote."
        )
    if isinstance(source, Mapping):
        draft, tokenizer = read_tensors(source, "The state dict", None, BaseConfig(config)), {}
    else:
        files = Source(source, revision=revision, subfolder=subfolder)
        draft, tokenizer = read_source(files, BaseConfig(config)), read_tokenizer(files)
    names = dict.fromkeys([*sorted(draft.modules, key=_natural_order), *draft.strays])
    kept = dict.fromkeys(select(names, include, exclude, layers))
    if strays := [f"{name}: {draft.strays[name]}" for name in kept if name in draft.strays]:
        lines = listing(strays, "\n  ", limit=12)
        raise AdapterError(
            f"{draft.origin} has tensors that cannot be applied:\n  {lines}\n"
            "To do without them, pass exclude=."
        )
    scale = _outside_scale(draft, lora_scaling)
    updates = {path: draft.update(path, scale) for path in kept}
    return Adapter(updates, draft.format, tuple(name for name in names if name not in kept), tokenizer)


def describe_adapter(source: Source) -> Summary:
    """What an adapter's file holds, even where `load_adapter` would need to be told more."""
    try:
        draft = read_source(source, BaseConfig(None))
    except NoWeightsError as error:
        return error.summary
    paths = sorted(draft.modules, key=_natural_order)
    updates = {path: draft.update(path, draft.default_scale or math.nan, reorder=False) for path in paths}
    summary = Adapter(updates, draft.format, (), read_tokenizer(source))._summary()
    facts = {"source": source, **summary.facts}
    if draft.scale is None and draft.default_scale is None:
        facts["scales"] = "unknown: the file has none, so load it with lora_scaling (alpha / rank)"
    if draft.strays:
        facts["cannot be applied"] = listing([f"{name} ({why})" for name, why in draft.strays.items()])
    return replace(summary, facts=facts)


def _outside_scale(draft: Draft, lora_scaling: float | None) -> float:
    if lora_scaling is None:
        if draft.scale is None and draft.default_scale is None:
            raise AdapterError(
                f"{draft.origin} does not say how strong the adapter is, and no adapter_config.json does. "
                "Pass lora_scaling=, which is the alpha / rank that it was trained with."
            )
        return draft.default_scale or math.nan
    if draft.scale is not None:
        raise AdapterError(
            f"{draft.origin} has its own scale, so lora_scaling= is refused. "
            "To change the strength, use adapter.scaled(...)."
        )
    if not math.isfinite(lora_scaling):
        raise ValueError(f"lora_scaling must be a finite number, not {lora_scaling}.")
    return float(lora_scaling)


def _natural_order(path: str) -> list[str]:
    """Layer 2 before layer 10."""
    return [part.zfill(9) if part.isdigit() else part for part in path.split(".")]
