"""How far our results are from those of transformers and PEFT, on a user's own files."""

import gc
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from torch_lm_utils.decoder.kv_cache import CacheOverflowError
from torch_lm_utils.diagnostics.difference import (
    LAYER_TOLERANCE,
    MAX_KL,
    Agreement,
    Difference,
    ids_to_compare,
    outputs_of,
)
from torch_lm_utils.diagnostics.exports import check_export
from torch_lm_utils.diagnostics.float_copy import save_as_floats, save_gguf_as_floats
from torch_lm_utils.diagnostics.litert_lm_export import EngineAgreement, check_litert_lm
from torch_lm_utils.diagnostics.reference import reference_outputs
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.lora import Adapter, load_adapter
from torch_lm_utils.models.weights import check_uncalibrated, layout_for
from torch_lm_utils.quant.layout import PLAIN_LAYOUTS
from torch_lm_utils.runtime.calibration import Calibration, check_calibration
from torch_lm_utils.runtime.exported import ExportedModel, find_file, is_export, is_for_litert_lm
from torch_lm_utils.runtime.loading import load_model
from torch_lm_utils.runtime.reading import is_mlx_checkpoint
from torch_lm_utils.storage.sources.model_source import ModelSource
from torch_lm_utils.storage.sources.source import Source
from torch_lm_utils.storage.system.paths import StrPath

# A float16 cache usually costs under 1e-5.
_MAX_CACHE_KL = 1e-3
# For products that round their activations: to 8 bits on the native kernels, or to 16 on a GPU.
_MAX_ROUNDING_KL = 0.02
# An int8 cache usually costs under 1e-3. This tells a model that it breaks.
_MAX_INT8_CACHE_KL = 0.02
_PEFT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_GGUF_REFERENCE = "transformers on what the gguf package decodes, so the config and names are not checked"
_DEQUANTIZED_REFERENCE = "transformers on the weights as we dequantise them, so their reading is not checked"


def check(
    source: StrPath,
    *,
    adapter: StrPath | None = None,
    adapter_options: Mapping[str, Any] | None = None,
    quantize: str | None = None,
    calibration: Calibration = None,
    cache_dtype: torch.dtype | None = None,
    text: str | None = None,
    max_kl: float | None = None,
    original: StrPath | None = None,
    **loading: Any,
) -> Agreement | EngineAgreement:
    """Run the same token ids here and in transformers. `loading` goes to `load_model`.

    With `quantize`, the stored weights must still agree exactly, and `max_kl` is for the quantised ones.
    The error of an int8 cache is always reported. It counts only if that is the `cache_dtype`.
    An export is compared with its `original` instead, which by default is the model that it was made from.
    """
    check_calibration(quantize, calibration)
    if calibration is None:
        check_uncalibrated(layout_for(quantize))
    if max_kl is not None and not max_kl >= 0:
        raise ValueError(f"max_kl must be 0 or more, not {max_kl}.")
    files, options = _source(source, loading), adapter_options or {}
    if is_for_litert_lm(files):
        if quantize or cache_dtype:
            option = "quantize" if quantize else "cache_dtype"
            raise UnsupportedError(f"{files} is an export, and runs as it was written. Leave {option} out.")
        config = find_file(files, "config.json")
        loaded = None if adapter is None else load_adapter(adapter, config=config, **options)
        return check_litert_lm(files, original, loaded, text, max_kl)
    model = load_model(source, quantize=quantize if is_export(files) else None, **loading)
    loaded = None if adapter is None else load_adapter(adapter, config=model.config.fields, **options)
    model.session(cache_dtype=cache_dtype)  # Refuses a cache that the model cannot have.
    if isinstance(model, ExportedModel):
        return check_export(model, files, original, loaded, text, max_kl)
    if original is not None:
        raise ValueError(f"original is only for an export, and {source} is none.")
    weights = model._engine.weights
    gguf_file, stored = files.gguf(), weights.formats()[0]
    if gguf_file is None and stored in PLAIN_LAYOUTS:
        advice = " and calibration=" if weights.is_calibrated else ", or the GGUF file that it was saved from"
        raise UnsupportedError(
            f"{source} is quantised, so transformers cannot read it. "
            f"Check the original with quantize={stored!r}{advice}."
        )
    ids = ids_to_compare(model, loaded, text)
    outputs = outputs_of(model, loaded, ids)

    facts: dict[str, object] = {"model": source, "backend": f"{model.backend} on {model.device}"}
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch, "model")
        if gguf_file:
            facts["compared with"] = _GGUF_REFERENCE
            save_gguf_as_floats(gguf_file, folder)
        elif weights.is_quantized or is_mlx_checkpoint(files, loading.get("weight_dir")):
            facts["compared with"] = _DEQUANTIZED_REFERENCE
            save_as_floats(model._engine.folded() if loaded is None else weights, folder)
        elif loaded is not None and model._engine.adapter is not None:
            # transformers would apply the folder's adapter as well.
            facts["compared with"] = "transformers on a copy of the weights, so their reading is not checked"
            save_as_floats(weights, folder)
        elif config_file := files.find("config.json"):
            folder = config_file.parent
        peft_folder = None
        if adapter is not None and loaded is not None:
            facts["adapter"] = adapter
            peft_folder = _peft_folder(_source(adapter, options), loaded)
            if peft_folder is None:
                facts["adapter"] = f"{adapter} (converted for PEFT, so how it was read is not checked)"
                peft_folder = Path(scratch, "adapter")
                loaded.save(peft_folder, "peft", model.config.fields)
        expected = reference_outputs(folder, peft_folder, ids, outputs.logits.shape[1])
        gc.collect()  # Windows keeps the files for as long as transformers' model maps them.

    limits = dict(MAX_KL)
    if weights.is_quantized and model.backend == "native":
        facts["note"] = "the integer kernels round activations; --backend torch must agree exactly"
        limits[None] = _MAX_ROUNDING_KL
    if model.device.type != "cpu":
        facts["note"] = "a GPU multiplies long steps in 16 bits; --device cpu must agree exactly"
        limits[None] = _MAX_ROUNDING_KL
    if max_kl is not None:
        limits[quantize] = max_kl
    differences = [Difference.of(stored, outputs, expected, limits[None])]

    def with_cache(dtype: torch.dtype) -> Difference | None:
        limit = max(_MAX_INT8_CACHE_KL if dtype == torch.int8 else _MAX_CACHE_KL, limits[None])
        try:
            outputs = outputs_of(model, loaded, ids, cache_dtype=dtype)
        except CacheOverflowError:
            return None
        return Difference.of(f"{stored}, {_name(dtype)} cache", outputs, expected, limit)

    default = model._engine.cache_dtype
    chosen = cache_dtype or default
    caches = {chosen: with_cache(chosen)}
    if default == torch.float32:
        facts["int8 cache"] = "refused for this model, whose keys need float32"
    elif chosen != torch.int8:
        caches[torch.int8] = with_cache(torch.int8)
    if quantize:
        quantized = load_model(source, quantize=quantize, calibration=calibration, **loading)
        outputs = outputs_of(quantized, loaded, ids)
        differences.append(Difference.of(quantize, outputs, expected, limits[quantize]))
    cache_name = f"the {'chosen' if cache_dtype else 'default'} {_name(chosen)} cache"
    return _verdict(facts | {"tokens": f"{len(ids):,}"}, differences, list(caches.values()), cache_name)


def _verdict(
    facts: dict[str, object], differences: list[Difference], caches: list[Difference | None], cache_name: str
) -> Agreement:
    """`differences` are those of the stored weights and of any quantised ones, on a float32 cache.

    `caches` are those of the stored weights on other caches, or None if they overflow one. The first counts.
    """
    weights_agree = all(difference.agrees for difference in differences)
    agrees = weights_agree and caches[0] is not None and caches[0].agrees
    if weights_agree and not agrees:
        fault = "loses precision in" if caches[0] else "overflows"
        facts["cause"] = f"this model {fault} {cache_name}; run it with --cache-dtype float32"
    reference = "transformers + PEFT" if "adapter" in facts else "transformers"
    if agrees and len(differences) > 1:
        reference += f", within the limit for {differences[1].weights}"
    runs = filter(None, [*differences, *caches])
    rows = [run.cells(LAYER_TOLERANCE, run.distances.amax(1), count()) for run in runs]
    return Agreement(agrees, reference, facts, differences, "layer", rows)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _source(source: StrPath, options: Mapping[str, Any]) -> ModelSource:
    return ModelSource(source, revision=options.get("revision"), subfolder=options.get("subfolder"))


def _peft_folder(files: Source, adapter: Adapter) -> Path | None:
    """The folder from which PEFT would load this very adapter, if there is one."""
    config = files.find("adapter_config.json")
    weights = next(filter(None, map(files.find, _PEFT_FILES)), None)
    usable = adapter.format == "peft" and not adapter.filtered_out and files.file in (None, config, weights)
    return config.parent if usable and config and weights else None
