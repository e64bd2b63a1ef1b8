"""Exported folders beside ExecuTorch's own Llama export."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

import torch_lm_utils as tlu
from benchmarks.accuracy import mean_kl, one_by_one, saved_bytes
from benchmarks.checkpoints import SMALL, checkpoint, prose_ids
from benchmarks.engines import Ours, Transformers, interleaved_medians, rates_trial
from benchmarks.executorch_peer import CACHE_LENGTH, TOKEN_BATCH, ExecuTorchLlama
from benchmarks.report import Table, verdict
from benchmarks.settings import Settings

_PEER, _JUDGED = "ExecuTorch's own, 8da4w", "ours for ExecuTorch"
_EXPORTS = {
    _JUDGED: {"runtime": "executorch"},
    "ours for ONNX Runtime": {"runtime": "onnx"},
}


def exports(settings: Settings) -> Iterator[Table]:
    """Speed, KL and size in int4."""
    folder, ids = checkpoint(SMALL), prose_ids(settings.prefill + settings.decode, SMALL)
    engines = {_PEER: ExecuTorchLlama(folder)}
    sizes = {_PEER: engines[_PEER].path.stat().st_size}
    shape = {"token_batches": (TOKEN_BATCH, 1), "cache_length": CACHE_LENGTH}
    with tempfile.TemporaryDirectory() as scratch:
        for name, options in _EXPORTS.items():
            tlu.load_model(folder).export(out := Path(scratch, name), quantize="int4", **shape, **options)
            engines[name] = Ours(tlu.load_model(out))
            sizes[name] = sum(path.stat().st_size for path in out.iterdir())
        reference = Transformers(folder, torch.float32).feed(ids, all_logits=True)
        kl = {name: mean_kl(reference, one_by_one(engine, ids)) for name, engine in engines.items()}
        lengths = {"prefill": settings.prefill, "context": settings.short_prompt, "decode": settings.decode}
        trials = {name: rates_trial(engine, ids, **lengths) for name, engine in engines.items()}
        rates = interleaved_medians(trials, settings.repeats)

    own_size = saved_bytes(tlu.load_model(folder, quantize="int4"))
    table = Table(
        "Exports",
        f"{SMALL} in int4, with a cache of {CACHE_LENGTH:,}. Tokens/s for a prompt of {settings.prefill} "
        f"and {settings.decode} tokens after {settings.short_prompt}, with Python's time. Mean KL against "
        f"float32 over {len(ids)} tokens. Our own int4 folder has {own_size / 1e6:.0f} MB.",
    )
    for name, own in rates.items():
        ratios = {phase: rate / rates[_PEER][phase] for phase, rate in own.items()}
        row = {"export": name} | {phase: f"{own[phase]:,.0f} ({ratios[phase]:.2f}x)" for phase in own}
        row |= {"KL": f"{kl[name]:.3f}", "MB": f"{sizes[name] / 1e6:.0f}"}
        if name == _JUDGED:
            met = min(ratios.values()) >= 0.9 and kl[name] <= kl[_PEER] and sizes[name] <= 1.4 * own_size
            row |= verdict("0.9x its speed, no more KL, 1.4x our folder", met)
        table.rows.append(row)
    yield table
