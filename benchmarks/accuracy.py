"""What each format costs in accuracy, and what it takes on disk."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

import torch_lm_utils as tlu
from benchmarks.checkpoints import SMALL, SPARSE, checkpoint, prose_ids
from benchmarks.engines import Engine, Ours, Transformers, llama_cpp_variants, load_ours
from benchmarks.gguf_files import gguf_file
from benchmarks.report import OURS, PEER, Table, verdict
from benchmarks.settings import Format, Settings


def mean_kl(reference: torch.Tensor, logits: torch.Tensor) -> float:
    """KL(reference || logits) in nats, averaged over the rows of two `[n, vocab]` logits."""
    total = 0.0
    for expected, actual in zip(reference.split(64), logits.split(64), strict=True):
        p, q = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
        total += (p.exp() * (p - q)).sum().item()
    return total / len(reference)


def divergence(settings: Settings) -> Iterator[Table]:
    """KL against float32, on the prefill path and token by token."""
    note = (
        f"Mean KL against transformers in float32, over {settings.prose:,} tokens of `benchmarks/prose.txt`."
    )
    names = dict.fromkeys([SMALL, settings.model, SPARSE])
    rows = [row for name in names for row in divergence_rows(name, settings.formats, settings.prose)]
    yield Table("Accuracy", note, rows)


def divergence_rows(name: str, formats: Sequence[Format], tokens: int) -> Iterator[dict[str, str]]:
    """One model's rows of that table."""
    folder, ids = checkpoint(name), prose_ids(tokens, name)
    reference = Transformers(folder, torch.float32).feed(ids, all_logits=True)
    for form in formats:
        engine, peers = Ours(load_ours(folder, form)), llama_cpp_variants(folder, form.gguf, len(ids))
        for path, run in (("prefill", at_once), ("token by token", one_by_one)):
            ours = mean_kl(reference, run(engine, ids))
            theirs = min(mean_kl(reference, run(peer, ids)) for peer in peers)
            yield (
                {"model": name, "format": form.title, "path": path}
                | {OURS: f"{ours:.3g}", PEER: f"{theirs:.3g}", "ratio": f"{ours / theirs:.2f}x"}
                | (
                    verdict("under 1e-4", ours < 1e-4)
                    if form.gguf == "F16"
                    else verdict("at most 1.05x", ours <= 1.05 * theirs)
                )
            )


def file_sizes(settings: Settings) -> Iterator[Table]:
    """The size of a saved quantised model."""
    folder = checkpoint(settings.model)
    table = Table(
        "File size", f"MB for {settings.model}: our whole folder, and the GGUF with its vocabulary."
    )
    for form in settings.formats:
        if form.quantize:
            ours = saved_bytes(load_ours(folder, form))
            theirs = gguf_file(folder, form.gguf).stat().st_size
            table.rows.append(
                {"format": form.title}
                | {OURS: f"{ours / 1e6:.1f}", PEER: f"{theirs / 1e6:.1f}", "ratio": f"{ours / theirs:.3f}x"}
                | verdict("at most 1.02x", ours <= 1.02 * theirs)
            )
    if table.rows:
        yield table


def saved_bytes(model: tlu.Model) -> int:
    """The size of the folder that `Model.save` writes."""
    with tempfile.TemporaryDirectory() as scratch:
        model.save(saved := Path(scratch) / "model")
        return sum(path.stat().st_size for path in saved.iterdir())


def at_once(engine: Engine, ids: list[int]) -> torch.Tensor:
    engine.reset()
    return engine.feed(ids, all_logits=True)


def one_by_one(engine: Engine, ids: list[int]) -> torch.Tensor:
    engine.reset()
    return torch.stack([engine.feed([i]) for i in ids])
