"""The loop. Each round is one forward pass over what the requests' caches lack, and a token for each."""

from collections.abc import Sequence
from contextlib import closing
from time import perf_counter

from torch_lm_utils.generation.drafts.speculation import speculate
from torch_lm_utils.generation.request import Request
from torch_lm_utils.generation.rounds.batching import batches
from torch_lm_utils.generation.rounds.queue import Condition, RequestQueue
from torch_lm_utils.generation.rounds.waiters import Waiters
from torch_lm_utils.sequence.settings import TOKEN_BATCH
from torch_lm_utils.sequence.stepping import for_sampling, run_model


class Scheduler:
    """A lone generation has its own, and a `Batch` shares one. It runs only while someone waits for text."""

    def __init__(self, *, is_shared: bool = False) -> None:
        self.queue = RequestQueue(is_shared)
        self.waiters = Waiters()  # Only for asyncio.

    def run_until(self, is_met: Condition) -> None:
        with closing(self.queue.rounds(is_met)) as rounds:
            for requests in rounds:  # Those that are admitted and have not ended.
                decoding: list[Request] = []
                waiting: list[Request] = []
                for request in speculate(requests):  # Without a draft, that is all of them.
                    (waiting if request.needs_prefill() else decoding).append(request)
                for batch in batches(decoding, prefill(waiting)):  # Usually one batch, of both lists.
                    step(batch)


def prefill(requests: Sequence[Request]) -> list[Request]:
    """Chunked prefill, shortest prompt first. Gives the requests that have only their last slice left.

    That slice runs in this round's `step`. A prompt of up to 512 tokens has no other.
    """
    ready, budget = [], TOKEN_BATCH
    for request in sorted(requests, key=Request.uncached):
        if budget <= 0:
            break
        with request.attempt(perf_counter()):
            part = request.prompt_slice()
            budget -= part.segment.tokens
            if request.prompt_logprobs is not None and not request.is_decoding:
                request.run_scored_slice(part)  # For the server's `echo`.
            elif part.is_last:
                ready.append(request)  # `step` runs this slice.
            else:
                run_model([part], "nothing")
    return ready


def step(batch: Sequence[Request]) -> None:
    """One forward pass over the end of each prompt, or each last token. Then every request samples."""
    started = perf_counter()
    try:
        logits = for_sampling(run_model([request.uncached_slice() for request in batch], "logits"))
    except Exception as error:
        _fail_or_retry_alone(batch, error)
        return
    for request, row in zip(batch, logits, strict=True):
        with request.attempt(started):
            request.advance(row)


def _fail_or_retry_alone(batch: Sequence[Request], error: Exception) -> None:
    """A shared pass does not say whose fault an error was."""
    if len(batch) == 1:
        batch[0].fail(error)
    else:
        for request in batch:
            step([request])
