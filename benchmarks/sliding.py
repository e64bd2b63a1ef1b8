"""What a sliding window costs in perplexity, with and without its first tokens."""

import inspect
import json
from collections.abc import Iterator

import torch

import torch_lm_utils as tlu
from benchmarks.checkpoints import SMALL, checkpoint, prose_ids
from benchmarks.report import Table, verdict
from benchmarks.settings import Settings

# Truncation scores this many tokens in each pass, so they see at least the window and a little more.
_STRIDE = 8


def perplexity(settings: Settings) -> Iterator[Table]:
    """The same tokens, straight after the first window and again past the model's trained length."""
    model, ids, window = tlu.load_model(checkpoint(SMALL)), prose_ids(settings.prose), settings.prose // 4
    starts = range(window, len(ids), _STRIDE)
    passes = [model.session().score(ids[start - window + 1 : start + _STRIDE]) for start in starts]
    truncated = _perplexity(torch.cat([scores[window - 1 :] for scores in passes]))

    code, trained = model.tokenizer.encode(inspect.getsource(json.decoder)), model.config.max_length
    rows = []
    for before in ([], (code * (2 * trained // len(code) + 1))[: 2 * trained]):
        found = {}
        for kept in (0, 4):
            session = model.session(max_length=window, slide=True, keep_first=kept)
            session.feed(before + ids[:window])
            found[kept] = _perplexity(session.score(ids[window:]))
        rows.append(
            {"from position": f"{len(before) + window:,}", "truncation": f"{truncated:.1f}"}
            | {f"keep_first={kept}": f"{value:.1f}" for kept, value in found.items()}
            | verdict("within 5% of truncation", found[4] <= 1.05 * truncated)
        )
    note = (
        f"Perplexity of {SMALL} on {len(ids) - window} tokens of `benchmarks/prose.txt`, with a window of "
        f"{window}. Truncation computes the last {window} tokens afresh for every {_STRIDE}. The model was "
        f"trained on {trained:,} positions; to pass those, source code is fed first."
    )
    yield Table("Sliding windows", note, rows)


def _perplexity(scores: torch.Tensor) -> float:
    return scores.mean().neg().exp().item()
