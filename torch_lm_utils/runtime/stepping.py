"""Bringing states level with their logs, several sequences to a step."""

import copy
from collections.abc import Collection, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from torch_lm_utils.decoder.backends.base import Segment, StepInputs, Taps, Wanted
from torch_lm_utils.decoder.snapshots import SPACING
from torch_lm_utils.runtime.hooks import hook_taps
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
        logits = run_step(segments, "logits" if ending else "nothing")
        if ending == len(logs):
            return logits
        found |= {log: logits[row] for row, log in enumerate(segments) if log.computed == len(log.tokens)}
    return torch.stack([found[log] for log in logs])


def next_slice(log: TokenLog) -> Tensor | None:
    """One step of `next_logits` for one log. The last gives the logits `[1, vocab]`."""
    _rewind(log, len(log.tokens) - 1)
    segment = log.next_segment()
    is_last = segment.tokens == len(log.tokens) - log.computed
    logits = run_step({log: segment}, "logits" if is_last else "nothing")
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
    hidden, end, found = run_step(segments, "hidden"), 0, []
    for log, own, segment in zip(logs, guesses, segments.values(), strict=True):
        end += segment.tokens
        first, *later = as_array(log.base.backend.head(segment.weights, hidden[end - len(own) - 1 : end]))
        ahead = dict(zip(enumerate(own, len(log.tokens)), later, strict=True))
        log.computed, log.ahead = len(log.tokens), ahead
        found.append(first)
    return found


def as_array(logits: Tensor) -> Floats:
    return logits.numpy() if logits.is_cpu else logits.cpu().numpy()


def hidden_outputs(log: TokenLog, start: int) -> Iterator[Tensor]:
    """The last layer's output `[n, hidden]` for the tokens from `start`, a step at a time."""
    for segment, skipped in _segments_from(log, start):
        yield run_step({log: segment}, "hidden")[skipped:]


def layer_outputs(
    log: TokenLog, start: int, layers: Collection[int]
) -> Iterator[tuple[range, dict[int, Tensor]]]:
    """For each step from `start`: its tokens' positions, and the output `[n, hidden]` of each of `layers`.

    The output of layer -1 is the input of layer 0.
    """
    for segment, skipped in _segments_from(log, start):
        first = log.computed + skipped
        outputs: dict[int, Tensor] = {}
        if -1 in layers:
            outputs[-1] = _as_rows(log, segment, log.inputs_of(segment))
        taps = {layer: partial(_copy_into, outputs, layer) for layer in layers if layer >= 0}
        run_step({log: segment}, "nothing", taps)
        yield range(first, log.computed), {layer: rows[skipped:] for layer, rows in outputs.items()}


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
            run_step({log: log.next_segment(most)}, "nothing")


def _segments_from(log: TokenLog, start: int) -> Iterator[tuple[Segment, int]]:
    """Each segment that goes past `start`, for the caller to step, and how many of its tokens precede it."""
    _rewind(log, start)
    while log.computed < len(log.tokens):
        segment, skipped = log.next_segment(), max(0, start - log.computed)
        if skipped < segment.tokens:
            yield segment, skipped
        else:
            run_step({log: segment}, "nothing")


def run_step(segments: dict[TokenLog, Segment], wanted: Wanted, taps: Taps | None = None) -> Tensor:
    """One `Backend.step` over each log's `next_segment`, with the logs' hooks before any other `taps`."""
    first, *others = segments
    backend = first.base.backend
    inputs = _joined_inputs(segments) if others else first.inputs_of(segments[first])
    if first.hooks or (others and any(log.hooks for log in others)):
        taps = hook_taps(segments, taps or {})
    output = backend.step([*segments.values()], inputs, first.chunks, wanted, taps)
    is_exact = len(inputs) <= backend.exact_tokens
    for log in segments:
        log.decoded_from = min(log.decoded_from, log.computed) if is_exact else log.state.position
        log.computed = log.state.position
    return output


def _joined_inputs(segments: dict[TokenLog, Segment]) -> StepInputs:
    parts = {log: log.inputs_of(segment) for log, segment in segments.items()}
    if not any(isinstance(part, Tensor) for part in parts.values()):
        return [token for part in parts.values() for token in part]
    return torch.cat([_as_rows(log, segments[log], part) for log, part in parts.items()])


def _as_rows(log: TokenLog, segment: Segment, inputs: StepInputs) -> Tensor:
    return inputs if isinstance(inputs, Tensor) else log.base.backend.embed(segment.weights, inputs)


def _copy_into(outputs: dict[int, Tensor], layer: int, rows: Tensor) -> None:
    outputs[layer] = rows.clone()
