"""Speed against accuracy: our formats and llama.cpp's, from 16 bits down to 3, in one interleaved run."""

import ast
import inspect
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import torch_lm_utils as tlu
from benchmarks.accuracy import at_once, mean_kl, saved_bytes
from benchmarks.checkpoints import CACHE, cache_key, checkpoint, held_out_texts, prose_ids
from benchmarks.engines import (
    Engine,
    Ours,
    Transformers,
    interleaved_medians,
    llama_cpp_variants,
    rates_trial,
)
from benchmarks.gguf_files import gguf_file
from benchmarks.report import OURS, PEER, Point, Table, verdict
from benchmarks.settings import FORMATS, Settings
from benchmarks.throughput import PASSING_DECODE_SHARE
from torch_lm_utils.diagnostics.limits import Limits, measure_limits, step_cost
from torch_lm_utils.quant import calibration as rounding
from torch_lm_utils.quant import quantizer, rotation
from torch_lm_utils.runtime import calibration

GGUF_KINDS = ("F16", "Q8_0", "Q6_K", "Q5_0", "Q4_K_M", "Q4_0", "Q3_K_M")
_BITS = {"16-bit": 16, "int8": 8, "int6*": 6, "int5*": 5, "int4": 4, "int4*": 4, "int3*": 3}
"""Our formats. A star marks a calibrated one."""
_PEERS = {"int6*": "Q8_0", "int4*": "Q5_0", "int3*": "Q4_0"}
_AT_MOST = {
    "int6*": {"KL, prose": 1, "KL, code": 1},
    "int4*": {"KL, prose": 1, "KL, code": 1},
    "int3*": {"KL, prose": 1.3, "KL, code": 1.3, "MB": 0.75},
}
_AT_LEAST = {
    "int6*": {"decode": 2, "prefill": 3},
    "int4*": {"decode": 2, "prefill": 3},
    "int3*": {"decode": 2},
}
_SHARE = "of the memory limit"
_STYLES = {
    "MB": ".1f",
    "KL, prose": ".3g",
    "KL, code": ".3g",
    "decode": ",.1f",
    "prefill": ",.0f",
    _SHARE: ".0%",
}

Figures = dict[str, dict[str, float]]
"""By format, and then by the names of `_STYLES`."""


def speed_against_accuracy(settings: Settings) -> Iterator[Table]:
    """The figures and their chart, and then the targets."""
    folder = checkpoint(settings.model)
    models = {name: _load(settings.model, name) for name in _BITS}
    context = max(settings.prose, settings.prefill, settings.short_prompt + settings.decode)
    engines: dict[str, Sequence[Engine]] = {name: [Ours(model)] for name, model in models.items()}
    engines |= {kind: llama_cpp_variants(folder, kind, context) for kind in GGUF_KINDS}

    figures: Figures = {name: {"MB": saved_bytes(model) / 1e6} for name, model in models.items()}
    figures |= {kind: {"MB": gguf_file(folder, kind).stat().st_size / 1e6} for kind in GGUF_KINDS}
    _add_divergences(figures, engines, settings)
    limits = _add_rates(figures, engines, settings)
    for name, model in models.items():
        cost = step_cost(model, 1, settings.short_prompt + settings.decode // 2)
        figures[name][_SHARE] = figures[name]["decode"] * cost.bytes / limits.bytes_per_second

    note = (
        f"Tokens/s: prefill of {settings.prefill:,} tokens, and decode of {settings.decode} after "
        f"{settings.short_prompt}. Mean KL against transformers in float32, over {settings.prose:,} tokens "
        "of `benchmarks/prose.txt` and of Python's `json.decoder`. A star marks a format with "
        f'`calibration="auto"`. Memory was read at {limits.bytes_per_second / 1e9:.1f} GB/s in this run.'
    )
    table = Table(f"{settings.model} on {torch.get_num_threads()} threads: speed against accuracy", note)
    for name, values in figures.items():
        engine = OURS if name in models else PEER
        cells = {figure: format(value, _STYLES[figure]) for figure, value in values.items()}
        table.rows.append({"engine": engine, "format": name} | cells)
        table.points.append(Point(engine, name, values["KL, prose"], values["decode"], values["prefill"]))
    yield table
    yield Table("Each width against llama.cpp", "From the figures above.", list(_against_peers(figures)))
    yield Table("Each width against the wider ones", "Decode, in tokens/s.", list(_against_wider(figures)))


def _load(model: str, name: str) -> tlu.Model:
    """A calibrated folder is mapped, as it is for a user."""
    if name.endswith("*"):
        return tlu.load_model(_calibrated_folder(model, name.removesuffix("*")), backend="native")
    return tlu.load_model(checkpoint(model), quantize=FORMATS[name].quantize, backend="native")


def _calibrated_folder(name: str, kind: str) -> Path:
    """A model saved with `quantize=kind, calibration="auto"`. It is cached until that code changes."""
    folder = CACHE / f"{cache_key(checkpoint(name), _calibration_code())}-calibrated-{kind}"
    if not folder.exists():
        tlu.load_model(checkpoint(name), quantize=kind, calibration="auto").save(folder)
    return folder


def _calibration_code() -> str:
    """Without imports, comments and layout, which change no result."""
    trees = [ast.parse(inspect.getsource(module)) for module in (calibration, rounding, quantizer, rotation)]
    nodes = [node for tree in trees for node in tree.body]
    return "".join(ast.unparse(node) for node in nodes if not isinstance(node, ast.Import | ast.ImportFrom))


def _add_divergences(figures: Figures, engines: Mapping[str, Sequence[Engine]], settings: Settings) -> None:
    oracle = Transformers(checkpoint(settings.model), torch.float32)
    for text, ids in held_out_texts(settings.prose, settings.model).items():
        reference = at_once(oracle, ids)
        for name, variants in engines.items():
            figures[name][f"KL, {text}"] = min(
                mean_kl(reference, at_once(engine, ids)) for engine in variants
            )


def _add_rates(figures: Figures, engines: Mapping[str, Sequence[Engine]], settings: Settings) -> Limits:
    """Gives the machine's limits in the same run."""
    ids = prose_ids(settings.prefill + settings.decode, settings.model)
    lengths = {"prefill": settings.prefill, "context": settings.short_prompt, "decode": settings.decode}
    trials: dict[Any, Any] = {"limits": lambda: measure_limits()._asdict()}
    for variants in engines.values():
        trials |= {engine: rates_trial(engine, ids, **lengths) for engine in variants}
    medians = interleaved_medians(trials, settings.repeats)
    for name, variants in engines.items():
        for phase in ("decode", "prefill"):
            figures[name][phase] = max(medians[engine][phase] for engine in variants)
    return Limits(**medians["limits"])


def _against_peers(figures: Figures) -> Iterator[dict[str, str]]:
    plain = {name: {"decode": f.decode_target, "prefill": f.prefill_target} for name, f in FORMATS.items()}
    peers = _PEERS | {name: form.gguf for name, form in FORMATS.items()}
    for name, floors in (_AT_LEAST | plain).items():
        ours, theirs, ceilings = figures[name], figures[peers[name]], _AT_MOST.get(name, {})
        for figure, target in (ceilings | floors).items():
            ratio = ours[figure] / theirs[figure]
            if figure in ceilings:
                wanted, met = f"at most {target:g}x", ratio <= target
            elif figure == "decode":
                wanted = f"{target:g}x, or ahead at {PASSING_DECODE_SHARE:.0%} of the limit"
                met = ratio >= target or (ratio > 1 and ours[_SHARE] >= PASSING_DECODE_SHARE)
            else:
                wanted, met = f"{target:g}x", ratio >= target
            yield (
                {"format": f"{name}, against {peers[name]}", "figure": figure}
                | {OURS: format(ours[figure], _STYLES[figure]), PEER: format(theirs[figure], _STYLES[figure])}
                | {"ratio": f"{ratio:.2f}x", **verdict(wanted, met)}
            )


def _against_wider(figures: Figures) -> Iterator[dict[str, str]]:
    rates = {name: figures[name]["decode"] for name in _BITS}
    for name, bits in _BITS.items():
        wider = [other for other in _BITS if _BITS[other] > bits]
        if wider:
            fastest = max(wider, key=rates.__getitem__)
            yield (
                {"format": name, "decode": f"{rates[name]:,.1f}"}
                | {"the fastest wider one": f"{fastest}, {rates[fastest]:,.1f}"}
                | verdict("no slower", rates[name] >= rates[fastest])
            )
