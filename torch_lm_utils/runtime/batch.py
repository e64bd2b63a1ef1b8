"""Bringing states level with their logs, several sequences to a step."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torch_lm_utils.decoder.backends.base import Segment, StepInputs, Wanted
from torch_lm_utils.runtime.log import TOKEN_BATCH, TokenLog


def next_logits(logs: Sequence[TokenLog]) -> Tensor:
    """The logits `[len(logs), vocab]` after each log's last token.

    A step takes whole token batches, up to 512 rows or the one batch, which bounds its working memory. This
    runs for each token from cold caches, so it has loops where comprehensions, which are calls, would do.
    """
    for log in logs:
        log.rewind_state(len(log.tokens) - 1)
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


def hidden_outputs(log: TokenLog, start: int, *, every_layer: bool = False) -> Iterator[Tensor]:
    """The last layer's output `[n, hidden]` for the tokens from `start`, a step at a time.

    With `every_layer`, each layer's: `[layers, n, hidden]`.
    """
    log.rewind_state(start)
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


def settle(log: TokenLog) -> None:
    """Bring the state level with the log."""
    for _ in hidden_outputs(log, len(log.tokens)):
        pass


def _step(segments: dict[TokenLog, Segment], wanted: Wanted, trace: list[Tensor] | None = None) -> Tensor:
    first, *others = segments
    backend = first.base.backend
    inputs = _joined_inputs(segments) if others else first.inputs_of(segments[first])
    chunks = first.chunks if trace is None else [range(index, index + 1) for index in first.state.layers]
    output = backend.step([*segments.values()], inputs, chunks, wanted, trace)
    for log in segments:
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
