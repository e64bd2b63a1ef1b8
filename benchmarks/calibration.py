"""What `calibration="auto"` gains in accuracy, and what it costs in time, size and speed."""

import shutil
import time
from collections.abc import Iterator
from functools import partial

import torch

import torch_lm_utils as tlu
from benchmarks.accuracy import at_once, mean_kl, saved_bytes
from benchmarks.checkpoints import MEDIUM, SMALL, SPARSE, checkpoint, held_out_texts, prose_ids
from benchmarks.engines import Ours, Transformers, interleaved_medians, rates_trial
from benchmarks.gguf_files import gguf_file, imatrix_file
from benchmarks.llama_cpp_peer import LlamaCpp
from benchmarks.report import Table, verdict
from benchmarks.settings import Settings
from torch_lm_utils.runtime.calibration import own_texts

_KL_TARGETS = {SMALL: ("Q4_0", 0.4), MEDIUM: ("Q4_0", 0.4), SPARSE: ("Q4_K_M", 1)}


def calibration(settings: Settings) -> Iterator[Table]:
    """Q4_0 with an imatrix is shown if llama.cpp's `llama-imatrix` and `llama-quantize` are on the path."""
    note = (
        f"Mean KL against transformers in float32, over {settings.prose:,} tokens of `benchmarks/prose.txt` "
        "and of Python's `json.decoder`. Calibration sees neither."
    )
    accuracy, costs = Table("Calibrated int4", note), Table("What calibration costs", "Beside plain int4.")
    for name in [SMALL] if settings.model == SMALL else _KL_TARGETS:
        start = time.perf_counter()
        model = tlu.load_model(checkpoint(name), quantize="int4", calibration="auto")
        seconds, plain = time.perf_counter() - start, tlu.load_model(checkpoint(name), quantize="int4")
        accuracy.rows += _divergence(name, plain, model, settings.prose)
        costs.rows += ({"model": name} | row for row in _costs(name, plain, model, seconds, settings))
    yield accuracy
    yield costs


def _divergence(name: str, plain: tlu.Model, model: tlu.Model, tokens: int) -> Iterator[dict[str, str]]:
    folder, (kind, target) = checkpoint(name), _KL_TARGETS[name]
    files = {kind: gguf_file(folder, kind)}
    if name != SPARSE and shutil.which("llama-imatrix"):
        files[f"{kind}, imatrix"] = imatrix_file(folder, kind, partial(_own_text, plain))
    engines = {"int4": [Ours(plain)], "calibrated": [Ours(model)]} | {
        title: [LlamaCpp(path, context=tokens, flash_attention=flash) for flash in (False, True)]
        for title, path in files.items()
    }
    oracle = Transformers(folder, torch.float32)
    for text, ids in held_out_texts(tokens, name).items():
        reference = at_once(oracle, ids)
        divergences = {
            title: min(mean_kl(reference, at_once(engine, ids)) for engine in variants)
            for title, variants in engines.items()
        }
        ratio = divergences["calibrated"] / divergences[kind]
        yield (
            {"model": name, "text": text, "against": kind}
            | {title.replace(kind, "llama.cpp"): f"{kl:.3g}" for title, kl in divergences.items()}
            | {"ratio": f"{ratio:.2f}x", **verdict(f"under {target:g}x", ratio < target)}
        )


def _own_text(model: tlu.Model) -> str:
    """The very text that we calibrate on."""
    return "\n".join(map(model.tokenizer.decode, own_texts(model._engine, 256)))


def _costs(
    name: str, plain: tlu.Model, model: tlu.Model, seconds: float, settings: Settings
) -> Iterator[dict[str, str]]:
    yield {"figure": "seconds to calibrate", "value": f"{seconds:.0f}"} | (
        verdict("under 300", seconds < 300) if name == MEDIUM else {}
    )
    kind, size = _KL_TARGETS[name][0], saved_bytes(model)
    limit = gguf_file(checkpoint(name), kind).stat().st_size if name == SPARSE else 1.02 * saved_bytes(plain)
    wanted = f"{kind}'s {limit / 1e6:.1f}" if name == SPARSE else f"2% more, {limit / 1e6:.1f}"
    yield {"figure": "MB", "value": f"{size / 1e6:.1f}", **verdict(f"at most {wanted}", size <= limit)}

    ids = prose_ids(settings.prefill + settings.decode, name)
    lengths = {"prefill": settings.prefill, "context": settings.short_prompt, "decode": settings.decode}
    trials = {subject: rates_trial(Ours(subject), ids, **lengths) for subject in (plain, model)}
    rates = interleaved_medians(trials, 2 * settings.repeats + 1)
    for phase in ("decode", "prefill"):
        ratio = rates[model][phase] / rates[plain][phase]
        yield {"figure": f"{phase} speed", "value": f"{ratio:.2f}x"} | (
            {} if name == SPARSE else verdict("at least 0.95x", ratio >= 0.95)
        )
