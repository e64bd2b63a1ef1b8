"""Bringing states level with their logs, several sequences to a step."""

import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torch_lm_utils.decoder.backends.base import Segment, StepInputs, Wanted
from torch_lm_utils.decoder.snapshots import SPACING
from torch_lm_utils.runtime.log import TOKEN_BATCH, TokenLog
from torch_lm_utils.runtime.sampling import Floats

_HEAD_ROWS = 128


def next_logits(logs: Sequence[TokenLog]) -> Tensor:
    """The logits `[len(logs), vocab]` after each log's last token.

    A step takes whole token batches, up to 512 rows or the one batch, which bounds its working memory. This
    runs for each token from cold caches, so it has loops where comprehensions, which are calls, would do.
    """
    for log in logs:
        _rewind(log, len(log.tokens) - 1)
    found: dict[TokenLog, Tensor] = {}
    while len(found) < len(logs):
        segments: dict[TokenLog, Segment] = {}
        rows = ending = 0
        for log in logs:
            missing = len(log.tokens) - log.computed
            if missing and (not rows or rows + min(missing, log.token_batch) <= TOKEN_BATCH):
                segment = segments[log] = log.next_segment()
                rows += segment.tokens
                ending += segment.tokens == missing
        logits = _step(segments, "logits" if ending else "nothing")
        if ending == len(logs):
            return logits
        found |= {log: logits[row] for row, log in enumerate(segments) if log.computed == len(log.tokens)}
    return torch.stack([found[log] for log in logs])


def next_slice(log: TokenLog) -> Tensor | None:
    """One step of `next_logits` for one log. The last gives the logits `[1, vocab]`."""
    _rewind(log, len(log.tokens) - 1)
    segment = log.next_segment()
    is_last = segment.tokens == len(log.tokens) - log.computed
    logits = _step({log: segment}, "logits" if is_last else "nothing")
    return logits if is_last else None


def look_ahead(logs: Sequence[TokenLog], guesses: Sequence[list[int]]) -> list[Floats]:
    """`next_logits` in one step, which also takes each log's guesses and leaves their logits in its `ahead`.

    The guesses never enter a log, so they are stale entries of its state unless they come true.
    """
    segments = {}
    for log, own in zip(logs, guesses, strict=True):
        log.rewind_state(len(log.tokens) - 1)
        trial = copy.copy(log)
        trial.tokens = log.tokens + own
        trial.token_batch = len(trial.tokens)
        segments[trial] = trial.next_segment()
    hidden, end, found = _step(segments, "hidden"), 0, []
    for log, own, segment in zip(logs, guesses, segments.values(), strict=True):
        end += segment.tokens
        first, *later = as_array(log.base.backend.head(segment.weights, hidden[end - len(own) - 1 : end]))
        ahead = dict(zip(enumerate(own, len(log.tokens)), later, strict=True))
        log.computed, log.ahead = len(log.tokens), ahead
        found.append(first)
    return found


def as_array(logits: Tensor) -> Floats:
    return logits.numpy() if logits.is_cpu else logits.cpu().numpy()


def hidden_outputs(log: TokenLog, start: int, *, every_layer: bool = False) -> Iterator[Tensor]:
    """The last layer's output `[n, hidden]` for the tokens from `start`, a step at a time.

    With `every_layer`, each layer's: `[layers, n, hidden]`.
    """
    _rewind(log, start)
    while log.computed < len(log.tokens):
        segment, skipped = log.next_segment(), max(0, start - log.computed)
        if skipped >= segment.tokens:
            _step({log: segment}, "nothing")
        elif every_layer:
            trace: list[Tensor] = []
            _step({log: segment}, "hidden", trace)
            yield torch.stack(trace)[:, skipped:]
        else:
            yield _step({log: segment}, "hidden")[skipped:]


def logit_rows(log: TokenLog, hidden: Tensor) -> Iterator[Tensor]:
    """The logits for some of `hidden_outputs`, a few rows at a time, since all of them can be huge."""
    for rows in hidden.split(_HEAD_ROWS):
        yield log.base.backend.head(log.binding.weights, rows)


def settle(log: TokenLog) -> None:
    """Bring the state level with the log."""
    for _ in hidden_outputs(log, len(log.tokens)):
        pass


def _rewind(log: TokenLog, position: int) -> None:
    """`rewind_state`, after which a short run of decoded tokens that it lost is computed again to the bit.

    Where recurrent layers have snapshots depends on which guesses were made, and the text must not.
    """
    right, exact = min(log.computed, position), log.base.backend.exact_tokens
    log.rewind_state(position)
    start = max(log.computed, log.decoded_from)
    if 0 < right - start <= 2 * SPACING and len(log.tokens) - log.computed > exact > 1:
        while log.computed < right:
            most = start - log.computed if log.computed < start else min(right - log.computed, exact)
            _step({log: log.next_segment(most)}, "nothing")


def _step(segments: dict[TokenLog, Segment], wanted: Wanted, trace: list[Tensor] | None = None) -> Tensor:
    first, *others = segments
    backend = first.base.backend
    inputs = _joined_inputs(segments) if others else first.inputs_of(segments[first])
    chunks = first.chunks if trace is None else [range(index, index + 1) for index in first.state.layers]
    output = backend.step([*segments.values()], inputs, chunks, wanted, trace)
    is_exact = len(inputs) <= backend.exact_tokens
    for log in segments:
        log.decoded_from = min(log.decoded_from, log.computed) if is_exact else log.state.position
        log.computed = log.state.position
    return output


def _joined_inputs(segments: dict[TokenLog, Segment]) -> StepInputs:
    parts = {log: log.inputs_of(segment) for log, segment in segments.items()}
    if not any(isinstance(part, Tensor) for part in parts.values()):
        return [token for part in parts.values() for token in part]
    return torch.cat(
        [
            part if isinstance(part, Tensor) else log.base.backend.embed(segments[log].weights, part)
            for log, part in parts.items()
        ]
    )
