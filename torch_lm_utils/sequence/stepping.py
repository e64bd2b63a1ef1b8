"""Bringing caches level with their logs, several sequences to a step."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torch_lm_utils.decoder.backends.base import StepInputs, Taps, Wanted
from torch_lm_utils.decoder.snapshots import SPACING
from torch_lm_utils.sampling.processors import Floats
from torch_lm_utils.sequence.hooks import with_hooks
from torch_lm_utils.sequence.sequence import Slice, TokenSequence
from torch_lm_utils.sequence.settings import TOKEN_BATCH

_HEAD_ROWS = 128


def run_model(slices: Sequence[Slice], wanted: Wanted, taps: Taps | None = None) -> Tensor:
    """One forward pass over the slices, which extends their caches. Their hooks come before other `taps`."""
    first = slices[0].sequence
    inputs = slices[0].inputs if len(slices) == 1 else _joined_inputs(slices)
    segments, has_hooks = [], False
    for part in slices:
        segments.append(part.segment)
        has_hooks |= bool(part.sequence.log.hooks)
    if has_hooks:
        taps = with_hooks(slices, taps or {})
    output = first.backend.step(segments, inputs, first.settings.chunks, wanted, taps)
    for part in slices:
        is_exact = part.segment.tokens <= first.backend.exact_tokens
        part.sequence.cursor.advance(len(part.guesses), is_exact=is_exact)
    return output


def seek(sequence: TokenSequence, position: int) -> None:
    """`rewind`, after which a short run of decoded tokens that it lost is computed again to the bit.

    Where recurrent layers have snapshots depends on which guesses were made, and the text must not.
    """
    exact_tokens, was_right = sequence.backend.exact_tokens, min(sequence.cursor.position, position)
    sequence.rewind(position)
    cursor = sequence.cursor
    exact_from = max(cursor.position, cursor.exact_from)
    is_long_step = 1 < exact_tokens < sequence.length - cursor.position
    if is_long_step and 0 < was_right - exact_from <= 2 * SPACING:
        for end, most in ((exact_from, sequence.settings.token_batch), (was_right, exact_tokens)):
            while cursor.position < end:
                run_model([sequence.next_slice(min(most, end - cursor.position))], "nothing")


def next_logits(sequences: Sequence[TokenSequence]) -> Tensor:
    """The logits `[len(sequences), vocab]` after each one's last token."""
    for sequence in sequences:
        seek(sequence, sequence.length - 1)
    rows: dict[TokenSequence, Tensor] = {}
    while len(rows) < len(sequences):
        slices = _next_slices(sequences)
        endings = [part.is_last for part in slices]
        logits = run_model(slices, "logits" if any(endings) else "nothing")
        if sum(endings) == len(sequences):
            return logits
        rows |= {part.sequence: logits[i] for i, part in enumerate(slices) if part.is_last}
    return torch.stack([rows[sequence] for sequence in sequences])


def slices_from(sequence: TokenSequence, start: int) -> Iterator[tuple[Slice, int]]:
    """Each slice that goes past `start`, for the caller to run, and how many of its tokens precede that."""
    seek(sequence, start)
    while sequence.cursor.position < sequence.length:
        part, skipped = sequence.next_slice(), max(0, start - sequence.cursor.position)
        if skipped < part.segment.tokens:
            yield part, skipped
        else:
            run_model([part], "nothing")


def logits_from(sequence: TokenSequence, start: int) -> Iterator[Tensor]:
    """The logits `[n, vocab]` after each token from `start` on, a few at a time."""
    for part, skipped in slices_from(sequence, start):
        yield from head_in_parts(sequence, run_model([part], "hidden")[skipped:])


def head_in_parts(sequence: TokenSequence, hidden: Tensor) -> Iterator[Tensor]:
    """The logits for the last layer's output, a few rows at a time, since all of them can be huge."""
    for rows in hidden.split(_HEAD_ROWS):
        yield sequence.backend.head(sequence.weights, rows)


def catch_up(sequence: TokenSequence) -> None:
    """Bring the cache level with the log."""
    for _ in slices_from(sequence, sequence.length):
        pass


def embeddings_of(part: Slice) -> Tensor:
    if isinstance(part.inputs, Tensor):
        return part.inputs
    return part.sequence.backend.embed(part.segment.weights, part.inputs)


def as_array(logits: Tensor) -> Floats:
    return logits.numpy() if logits.is_cpu else logits.cpu().numpy()


def for_sampling(logits: Tensor) -> Floats | Tensor:
    """An array on the CPU, where numpy costs least. On a GPU they stay there."""
    return logits.numpy() if logits.is_cpu else logits


def _next_slices(sequences: Sequence[TokenSequence]) -> list[Slice]:
    """Whole token batches, up to 512 tokens or the one batch, which bounds a step's working memory."""
    slices: list[Slice] = []
    tokens = 0
    for sequence in sequences:
        wanted = min(sequence.length - sequence.cursor.position, sequence.settings.token_batch)
        if wanted and (not slices or tokens + wanted <= TOKEN_BATCH):
            slices.append(sequence.next_slice())
            tokens += slices[-1].segment.tokens
    return slices


def _joined_inputs(slices: Sequence[Slice]) -> StepInputs:
    if any(isinstance(part.inputs, Tensor) for part in slices):
        return torch.cat([embeddings_of(part) for part in slices])
    return [token for part in slices for token in part.inputs]
