"""How far an exported folder is from the model that it was made from, program by program."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_lm_utils.diagnostics.difference import (
    LAYER_TOLERANCE,
    Agreement,
    Difference,
    Outputs,
    ids_to_compare,
    outputs_of,
)
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.lora import Adapter
from torch_lm_utils.models.config.fields import Fields
from torch_lm_utils.runtime.exported import ExportedModel, is_export
from torch_lm_utils.runtime.loading import load_model
from torch_lm_utils.runtime.model import Model
from torch_lm_utils.runtime.origin import ORIGIN, read_origin
from torch_lm_utils.storage.sources.model_source import ModelSource
from torch_lm_utils.storage.sources.source import Source
from torch_lm_utils.storage.system.paths import StrPath

# The most KL, and the most that a program's output may be off on average. They are wider than for our own
# kernels, as XNNPACK rounds all of a token's activations with one scale.
_LIMITS = {"int4": (0.75, 0.5), "int8": (0.2, 0.25), "float32": (1e-6, LAYER_TOLERANCE)}


def check_export(
    model: ExportedModel,
    files: Source,
    source: StrPath | None,
    adapter: Adapter | None,
    text: str | None,
    max_kl: float | None,
) -> Agreement:
    """Against the original at `source`. `adapter` is the one that was built in, or else one for both."""
    original, swapped_in = load_original(files, source, adapter)
    config = model.config
    if original.config.layers != config.layers or original.config.hidden_size != config.hidden_size:
        raise UnsupportedError(f"{files} cannot be an export of {original._name}, whose layers differ.")

    chunks = model._engine.backend.plan.chunks
    ids = ids_to_compare(model, swapped_in, text)
    outputs, expected = _outputs(model, swapped_in, ids, chunks), _outputs(original, adapter, ids, chunks)
    if outputs.logits.shape != expected.logits.shape:
        raise UnsupportedError(f"{files} cannot be an export of {original._name}, whose vocabulary differs.")
    formats = str(model._engine.description.values.get("weights"))
    limit, tolerance = limits_for(formats)
    difference = Difference.of(formats, outputs, expected, limit if max_kl is None else max_kl)
    names = ["embedding", *(f"chunk_{i}, layers {chunk[0]}-{chunk[-1]}" for i, chunk in enumerate(chunks))]
    row = difference.cells(tolerance, difference.distances.mean(1), names)
    facts = {
        "export": model._name,
        "runtime": model.backend,
        "original": original._name,
        "tokens": f"{len(ids):,}",
    }
    return Agreement(difference.agrees, "the original", facts, [difference], "chunk", [row])


def limits_for(formats: str) -> tuple[float, float]:
    return _LIMITS[next((kind for kind in _LIMITS if kind in formats), "float32")]


def load_original(
    files: Source, source: StrPath | None, adapter: Adapter | None
) -> tuple[Model, Adapter | None]:
    """The model to compare with, and `adapter` unless the export has it built in."""
    origin = Fields(read_origin(files), ORIGIN)
    built_in = origin.values.get("has_adapter")
    if built_in and adapter is None and source is None:
        raise ValueError(f"{files} has an adapter built in. Give the same one as --adapter.")
    if source is not None and is_export(ModelSource(source)):
        raise ValueError(f"{source} is an export too. Give the model that it was made from as --original.")
    original = _original(files, origin) if source is None else load_model(source, backend="torch")
    return original, None if built_in else adapter


def _original(files: Source, origin: Fields) -> Model:
    where: dict[str, Any] = {
        name: origin.values.get(name) for name in ("source", "revision", "subfolder", "weight_dir")
    }
    for name, value in where.items():
        if not isinstance(value, str | None):
            raise origin.invalid(name, "text")
    advice = "Give that model as --original."
    if not (source := where.pop("source")):
        raise ValueError(f"{files} does not say which model it was exported from. {advice}")
    try:
        return load_model(source, backend="torch", **where)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{files} was exported from {source}, which is gone. {advice}") from error


def _outputs(model: Model, adapter: Adapter | None, ids: list[int], chunks: Sequence[range]) -> Outputs:
    """With the embedding and each chunk in the place of the layers."""
    hidden, logits = outputs_of(model, adapter, ids, [layers[-1] for layers in chunks])
    return Outputs(torch.cat([model.embed(ids, adapter=adapter)[None], hidden]), logits)
