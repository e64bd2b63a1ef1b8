"""`load_adapter`: each tensor in the file is applied, filtered out on request, or named in an error."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike

from torch import Tensor, nn

from torch_lm_utils.display import Summary, listing
from torch_lm_utils.errors import AdapterError
from torch_lm_utils.lora.adapter import Adapter, PrivateUpdates
from torch_lm_utils.lora.base_facts import BaseFacts
from torch_lm_utils.lora.detection import read_source, read_tensors
from torch_lm_utils.lora.formats import peft_model
from torch_lm_utils.lora.formats.tflite import NoWeightsError
from torch_lm_utils.lora.module_paths import Layers, select
from torch_lm_utils.lora.raw_adapter import RawAdapter
from torch_lm_utils.lora.update import Update
from torch_lm_utils.models.readers.names import in_layer_order
from torch_lm_utils.storage.overwriting import stamps
from torch_lm_utils.storage.patterns import Patterns
from torch_lm_utils.storage.sources.source import Source
from torch_lm_utils.storage.system.paths import StrPath

_NO_SCALE = "does not say how strong the adapter is, and no adapter_config.json does"


def load_adapter(
    source: StrPath | Mapping[str, Tensor] | nn.Module,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    layers: Layers = None,
    lora_scaling: float | None = None,
    config: object = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Adapter:
    """Load a LoRA adapter from PEFT, mlx-lm, torchtune, llama.cpp (GGUF) or LiteRT.

    The format is recognised from the contents. Every tensor is applied, removed by a filter, or named in an
    error. The tensors are copied, so a training run may overwrite the file, or train on, afterwards.

    Args:
        source: A folder, a file, a hub id, a state dict, or a PEFT model, which gives its active adapter.
        include: A regular expression, or several. Only the modules whose paths have a match are kept.
        exclude: The same, for the modules to leave out. It wins over `include`.
        layers: The number of the layer to keep, or several. This also drops the embedding and the head.
        lora_scaling: The alpha / rank that it was trained with, for a source that stores no scale, or a
            scale of 0. To change any other stored scale, use `Adapter.scaled`.
        config: The base model's config, for formats that lack its head or expert counts: a folder, hub id,
            GGUF file, dict, transformers config or `model.config`. Absent fields get the family's defaults,
            and it need not be a model that `load_model` runs. `Adapter.save` uses it too.
        revision: A branch, tag or commit on the hub.
        subfolder: The adapter's folder inside `source`.

    Returns:
        The `Adapter`, for the `adapter=` of a `Model`'s methods, or for `attach` and `merge`.

    Raises:
        AdapterError: A tensor cannot be applied, a filter matches nothing, `lora_scaling` or `config` is
            needed, or `lora_scaling` is given for a file with its own scale.
        FileNotFoundError: The source or `config` is missing, or the source holds no adapter's weights.
        FormatError: A file is damaged or past a limit.
        UnsupportedError: The adapter only looks like LoRA, as PiSSA does, or its format's extra is missing.
    """
    if isinstance(source, Adapter) or not isinstance(source, str | PathLike | Mapping | nn.Module):
        raise TypeError(
            f"source must be a path, a hub id or a state dict, or a PEFT model, not {type(source).__name__}."
        )
    base = BaseFacts.read(config)
    if isinstance(source, Mapping):
        raw = read_tensors(source, "The state dict", None, base)
    elif isinstance(source, nn.Module):
        raw, base = peft_model.read(source, base)
    else:
        raw, base = read_source(Source(source, revision=revision, subfolder=subfolder), base)
    names = dict.fromkeys([*sorted(raw.modules, key=in_layer_order), *raw.strays])
    selected = select(names, include, exclude, layers)
    if strays := [f"{name}: {raw.strays[name]}" for name in selected if name in raw.strays]:
        lines = listing(strays, "\n  ", limit=12)
        raise AdapterError(
            f"{raw.origin} has tensors that cannot be applied:\n  {lines}\nTo do without them, pass exclude=."
        )
    updates = PrivateUpdates(_scaled(raw, {path: raw.update(path) for path in selected}, lora_scaling))
    for message in raw.warnings:
        warnings.warn(message, stacklevel=2)
    removed = tuple(name for name in names if name not in updates)
    return Adapter(
        updates, raw.format, removed, raw.tokenizer_files, base, raw.peft_fields, stamps(raw.origin)
    )


def describe_adapter(source: Source) -> Summary:
    """What an adapter's file holds, even where `load_adapter` would need to be told more."""
    try:
        raw, _ = read_source(source, BaseFacts())
    except NoWeightsError as error:
        return error.summary
    paths = sorted(raw.modules, key=in_layer_order)
    updates = {path: raw.update(path, reorder=False) for path in paths}
    summary = Adapter(updates, raw.format, (), raw.tokenizer_files)._summary()
    facts = {"source": source, **summary.facts}
    if raw.scale is None:
        facts["scales"] = "unknown: the file has none, so load it with lora_scaling (alpha / rank)"
    if raw.strays:
        facts["cannot be applied"] = listing([f"{name} ({why})" for name, why in raw.strays.items()])
    return replace(summary, facts=facts)


def _scaled(raw: RawAdapter, updates: dict[str, Update], lora_scaling: float | None) -> dict[str, Update]:
    """`updates` with the file's scales, or else with `lora_scaling`. Scales that are all 0 count as none."""
    is_off = {update.scale for update in updates.values() if update.rank} == {0}
    has_scale = raw.scale is not None and not is_off
    if lora_scaling is None:
        if has_scale:
            return updates
        problem = "has an alpha or scale of 0, so it would do nothing" if is_off else _NO_SCALE
        raise AdapterError(
            f"{raw.origin} {problem}. Pass lora_scaling=, which is the alpha / rank that it was trained with."
        )
    if has_scale and not raw.scale_is_default:
        raise AdapterError(
            f"{raw.origin} has its own scale, so lora_scaling= is refused. "
            "To change the strength, use adapter.scaled(...)."
        )
    if not math.isfinite(lora_scaling):
        raise ValueError(f"lora_scaling must be a finite number, not {lora_scaling}.")
    scale = float(lora_scaling)
    return {path: replace(update, scale=scale) if update.rank else update for path, update in updates.items()}
