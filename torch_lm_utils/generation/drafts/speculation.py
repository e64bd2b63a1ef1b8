"""The decode step that also checks guesses, and the rounds that then need no step."""

from collections.abc import Sequence
from time import perf_counter

from torch_lm_utils.generation.drafts.draft import make_guesses
from torch_lm_utils.generation.request import Request
from torch_lm_utils.sequence.stepping import as_array, run_model


def speculate(requests: list[Request]) -> list[Request]:
    """Give this round's token to the requests whose guesses allow it, and return the others."""
    remaining = [request for request in requests if not _accept_guess(request)]
    if len(remaining) < len(requests):  # Guesses save a step only if all that decode share it.
        return remaining
    batch = [request for request in requests if not request.needs_prefill()]
    if len({request.sequence.weights.vocab_size for request in batch}) != 1:
        return requests
    started, guesses = perf_counter(), []
    try:
        guesses = make_guesses([request.draft for request in batch])
        if not guesses:
            return requests
        slices = [request.uncached_slice(tokens) for request, tokens in zip(batch, guesses, strict=True)]
        hidden = run_model(slices, "hidden")
    except Exception as error:
        if guesses or len(batch) > 1:  # It may be a wrong guess's fault. A plain step will tell.
            return requests
        batch[0].fail(error)
        return _without(requests, batch)

    sizes = [part.segment.tokens for part in slices]
    for request, part, rows in zip(batch, slices, hidden.split(sizes), strict=True):
        logits = as_array(request.sequence.backend.head(part.segment.weights, rows[-len(part.guesses) - 1 :]))
        request.sequence.cursor.keep_guesses(part.guesses, logits[1:])  # For `_accept_guess`.
        request.stats.guesses += len(part.guesses)
        with request.attempt(started):
            request.advance(logits[0])
    return _without(requests, batch)


def _accept_guess(request: Request) -> bool:
    """If an earlier step guessed its last token, choose the next with no step. Gives whether one did."""
    tokens, cursor = request.sequence.log.tokens, request.sequence.cursor
    logits = cursor.accept_guess(len(tokens) - 1, tokens[-1]) if request.is_decoding else None
    if logits is not None:
        request.stats.kept_guesses += 1
        with request.attempt(perf_counter()):
            request.advance(logits)
    return logits is not None


def _without(requests: Sequence[Request], batch: Sequence[Request]) -> list[Request]:
    return [request for request in requests if request not in batch]
