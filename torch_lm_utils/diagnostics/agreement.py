"""How far our results are from those of transformers and PEFT, on a user's own files."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import torch

from torch_lm_utils.decoder.kv_cache import CacheOverflowError
from torch_lm_utils.diagnostics.float_copy import save_as_floats, save_gguf_as_floats
from torch_lm_utils.diagnostics.reference import Outputs, reference_outputs
from torch_lm_utils.display import Summarized, Summary
from torch_lm_utils.errors import UnsupportedError
from torch_lm_utils.lora import Adapter, load_adapter
from torch_lm_utils.runtime.calibration import Calibration, check_calibration
from torch_lm_utils.runtime.loading import load_model
from torch_lm_utils.runtime.model import Model
from torch_lm_utils.runtime.reading import is_mlx_checkpoint
from torch_lm_utils.storage.model_source import ModelSource
from torch_lm_utils.storage.source import Source, StrPath

Files = TypeVar("Files", bound=Source)

# Float32 rounding alone gives under 1e-8. The quantised limits tell a broken model from a merely lossy one.
_MAX_KL = {None: 1e-6, "int8": 0.02, "int4": 0.5}
# A float16 cache usually costs under 1e-5. Large keys, such as Qwen2.5's, lose more in it.
_MAX_CACHE_KL = 1e-3
# For weights that came quantised, on kernels that round their activations to 8 bits.
_MAX_ROUNDING_KL = 0.02
_LAYER_TOLERANCE = 1e-3
_MAX_TOKENS = 1024
_RANDOM_TOKENS = 128
_DECODED_TOKENS = 16
_PEFT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_GGUF_REFERENCE = "transformers on what the gguf package decodes, so the config and names are not checked"
_DEQUANTIZED_REFERENCE = "transformers on the weights as we dequantise them, so their reading is not checked"
_TEXT = (
    "The ferry left the harbour at 6:45, a little before sunrise, with eleven passengers and a crate of "
    "oranges on board. For the first hour the sea was calm, and most people slept. Then the wind turned to "
    "the north, and the captain, who had made the crossing more than four thousand times, slowed the engines "
    'and asked for a cup of coffee. "We will be late," she said, "but we will be dry." A boy near the window '
    "counted the waves, and wrote each hundred in a notebook. His grandfather explained that tides are "
    "caused by the pull of the moon, and that they come about fifty minutes later every day. By noon the "
    "island was in sight: a church, a lighthouse, and a row of white houses along the quay."
)


@dataclass(frozen=True)
class Difference:
    """One of our runs, against the reference."""

    weights: str
    kl: float
    """The mean KL divergence of the next token's distribution, in nats."""
    max_kl: float
    top1: float
    """The share of positions that have the same likeliest token."""
    logit_error: float
    layer_errors: list[float]
    """For each layer, the largest distance of a token's output, relative to its length."""

    @property
    def agrees(self) -> bool:
        return self.kl <= self.max_kl

    @property
    def first_layer(self) -> int | None:
        """The first layer whose output differs by more than rounding. NaN differs."""
        return next((i for i, error in enumerate(self.layer_errors) if not error <= _LAYER_TOLERANCE), None)


@dataclass(frozen=True, repr=False)
class Agreement(Summarized):
    facts: Mapping[str, object]
    differences: list[Difference]
    """With the weights as they are stored, and then quantised if that was asked for, on a float32 cache."""
    default_cache: Difference | None
    """The stored weights on the default float16 cache, or None if their keys or values overflow it."""

    @property
    def agrees(self) -> bool:
        return self._weights_agree and self.default_cache is not None and self.default_cache.agrees

    @property
    def _weights_agree(self) -> bool:
        return all(difference.agrees for difference in self.differences)

    def _summary(self) -> Summary:
        columns = ("weights", "mean KL", "limit", "top-1", "max logit error", "first layer that differs")
        rows = [
            (
                each.weights,
                f"{each.kl:.1e}",
                f"{each.max_kl:.1e}",
                f"{each.top1:.1%}",
                f"{each.logit_error:.1e}",
                "none" if (i := each.first_layer) is None else f"{i} (by {each.layer_errors[i]:.1%})",
            )
            for each in filter(None, [*self.differences, self.default_cache])
        ]
        verdict = "Agrees with" if self.agrees else "DIFFERS from"
        peft = " + PEFT" if "adapter" in self.facts else ""
        lossy = "".join(
            f", within the limit for {each.weights}" for each in self.differences[1:] if self.agrees
        )
        facts = dict(self.facts)
        if self._weights_agree and not self.agrees:
            fault = "loses precision in" if self.default_cache else "overflows"
            facts["cause"] = (
                f"this model {fault} the default float16 cache; run it with --cache-dtype float32"
            )
        return Summary(f"{verdict} transformers{peft}{lossy}", facts, columns, rows)


def check(
    source: StrPath,
    *,
    adapter: StrPath | None = None,
    adapter_options: Mapping[str, Any] | None = None,
    quantize: str | None = None,
    calibration: Calibration = None,
    text: str | None = None,
    max_kl: float | None = None,
    **loading: Any,
) -> Agreement:
    """Run the same token ids here and in transformers. `loading` goes to `load_model`.

    With `quantize`, the stored weights must still agree exactly, and `max_kl` is for the quantised ones.
    """
    check_calibration(quantize, calibration)
    if max_kl is not None and not max_kl >= 0:
        raise ValueError(f"max_kl must be 0 or more, not {max_kl}.")
    model, options = load_model(source, **loading), adapter_options or {}
    files, weights = _source(ModelSource, source, loading), model._base.weights
    gguf_file, stored = files.gguf(), weights.formats()[0]
    if gguf_file is None and stored in ("int8", "int4"):
        raise UnsupportedError(
            f"{source} is quantised, so transformers cannot read it. "
            f"Check the original with quantize={stored!r}, or the GGUF file that it was saved from."
        )
    ours = None if adapter is None else load_adapter(adapter, config=model.config.fields, **options)
    ids = _token_ids(model, ours, text)
    found = _outputs(model, ours, ids)

    facts: dict[str, object] = {"model": source, "backend": f"{model.backend} on {model.device}"}
    with TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        if gguf_file:
            facts["compared with"] = _GGUF_REFERENCE
            save_gguf_as_floats(gguf_file, folder)
        elif weights.is_quantized or is_mlx_checkpoint(files, loading.get("weight_dir")):
            facts["compared with"] = _DEQUANTIZED_REFERENCE
            save_as_floats(weights, folder)
        elif config := files.find("config.json"):
            folder = config.parent
        peft_folder = None
        if adapter is not None and ours is not None:
            facts["adapter"], peft_folder = adapter, _peft_folder(_source(Source, adapter, options), ours)
            if peft_folder is None:
                facts["adapter"] = f"{adapter} (converted for PEFT, so how it was read is not checked)"
                ours.save(peft_folder := Path(scratch, "adapter"), "peft", model.config.fields)
        expected = reference_outputs(folder, peft_folder, ids, found.logits.shape[1])

    limits = dict(_MAX_KL)
    if weights.is_quantized and model.backend == "native":
        facts["note"] = "the integer kernels round activations; --backend torch must agree exactly"
        limits[None] = _MAX_ROUNDING_KL
    if max_kl is not None:
        limits[quantize] = max_kl
    differences = [_difference(stored, found, expected, limits[None])]
    try:
        found = _outputs(model, ours, ids, torch.float16)
        default_cache = _difference(
            f"{stored}, float16 cache", found, expected, max(_MAX_CACHE_KL, limits[None])
        )
    except CacheOverflowError:
        default_cache = None
    if quantize:
        found = _outputs(load_model(source, quantize=quantize, calibration=calibration, **loading), ours, ids)
        differences.append(_difference(quantize, found, expected, limits[quantize]))
    return Agreement(facts | {"tokens": f"{len(ids):,}"}, differences, default_cache)


def _source(kind: type[Files], source: StrPath, options: Mapping[str, Any]) -> Files:
    return kind(source, revision=options.get("revision"), subfolder=options.get("subfolder"))


def _peft_folder(files: Source, adapter: Adapter) -> Path | None:
    """The folder from which PEFT would load this very adapter, if there is one."""
    config = files.find("adapter_config.json")
    weights = next(filter(None, map(files.find, _PEFT_FILES)), None)
    usable = adapter.format == "peft" and not adapter.filtered_out and files.file in (None, config, weights)
    return config.parent if usable and config and weights else None


def _token_ids(model: Model, adapter: Adapter | None, text: str | None) -> list[int]:
    session = model.session(adapter=adapter)
    if text is None and not session._log.binding.assets.has_tokenizer:
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(model.config.vocab_size, (_RANDOM_TOKENS,), generator=generator).tolist()
    elif text == "":
        raise ValueError("The text to compare on is empty.")
    else:
        ids = session.tokenizer.encode(text or _TEXT)
    return ids[: min(_MAX_TOKENS, model.config.max_length)]


def _outputs(
    model: Model, adapter: Adapter | None, ids: list[int], cache_dtype: torch.dtype = torch.float32
) -> Outputs:
    """Prefill and decode have kernels of their own, so the last tokens go one at a time."""
    session, split = (
        model.session(adapter=adapter, cache_dtype=cache_dtype),
        max(1, len(ids) - _DECODED_TOKENS),
    )
    steps = [session.hidden_states(step) for step in [ids[:split], *([token] for token in ids[split:])]]
    logits = [model.head(step[-1], adapter=adapter) for step in steps]
    return Outputs(torch.cat(steps, dim=1).cpu(), torch.cat(logits).cpu())


def _difference(weights: str, found: Outputs, expected: Outputs, max_kl: float) -> Difference:
    kl = 0.0
    for ours, theirs in zip(found.logits, expected.logits, strict=True):
        # In float32, the rounding of this sum would be larger than the divergence.
        log_q, log_p = ours.double().log_softmax(0), theirs.double().log_softmax(0)
        kl += float((log_p.exp() * (log_p - log_q)).sum())
    lengths = expected.hidden.norm(dim=-1).clamp_min(torch.finfo(torch.float32).tiny)
    return Difference(
        weights,
        kl / len(found.logits),
        max_kl,
        top1=float((found.logits.argmax(1) == expected.logits.argmax(1)).float().mean()),
        logit_error=float((found.logits - expected.logits).abs().max()),
        layer_errors=((found.hidden - expected.hidden).norm(dim=-1) / lengths).amax(1).tolist(),
    )
