"""How a round is cut into steps, so that each request gets the bits that it would get alone."""

from collections.abc import Sequence

from torch_lm_utils.generation.request import Request


def plan_round(requests: Sequence[Request]) -> tuple[list[list[Request]], list[Request]]:
    """Batches that each share a decode step, and the requests that need a prefill, the shortest last.

    A decode step has up to `Backend.exact_tokens`, and a slice of a prompt is a step of its own.
    """
    prefills, batches = [], []
    last_batch: dict[int, tuple[list[Request], int]] = {}  # With its tokens, by the size of its vocabulary.
    for request in requests:
        if request.needs_prefill():
            prefills.append(request)
            continue
        sequence = request.sequence
        uncached, exact_tokens = sequence.uncached(), sequence.backend.exact_tokens
        batch, tokens = last_batch.get(sequence.weights.vocab_size, (None, 0))
        # A backend whose rounding always depends on the step has nothing to gain from short ones.
        if batch is None or 1 < exact_tokens < tokens + uncached:
            batch, tokens = [], 0
            batches.append(batch)
        batch.append(request)
        last_batch[sequence.weights.vocab_size] = batch, tokens + uncached
    return batches, sorted(prefills, key=Request.uncached)[::-1]
